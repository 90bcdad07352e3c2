"""How much memory this process may still take."""

import contextlib
import os
import re
from pathlib import Path

import psutil
from pydantic import ByteSize, TypeAdapter

from llamakv.errors import ModelError

# For cgroup v2 and v1: the folder, the limit's file, and the statistic that cannot be evicted.
_CGROUPS = (
    (Path("/sys/fs/cgroup"), "memory.max", "anon"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "total_rss"),
)


def free_memory() -> int:
    """In a container, less what all of its processes hold. `LLAMAKV_FREE_RAM` overrides it."""
    if given := os.environ.get("LLAMAKV_FREE_RAM"):
        try:
            return TypeAdapter(ByteSize).validate_python(given)
        except ValueError:
            raise ModelError(f"LLAMAKV_FREE_RAM is {given!r:.40}. Give a size like 16GB.") from None
    free = psutil.virtual_memory().available
    for folder, limit, held in _CGROUPS:
        with contextlib.suppress(OSError, ValueError):  # No such cgroup, or "max".
            room = int((folder / limit).read_text())
            found = re.search(rf"^{held} (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE)
            free = min(free, room - int(found[1] if found else 0))
    return max(free, 0)
