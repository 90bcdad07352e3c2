"""How much memory this process may still take."""

from pathlib import Path

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for file in _CGROUP_LIMITS:
        try:
            limit = int(Path(file).read_text())
        except (OSError, ValueError):  # No such cgroup, or "max".
            continue
        memory = psutil.Process().memory_info()
        free = min(free, limit - (memory.rss - memory.shared))
    return max(free, 0)
