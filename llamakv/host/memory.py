"""How much memory this process may still take."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import psutil
from pydantic import ByteSize, TypeAdapter

from llamakv.core.errors import ModelError
from llamakv.host.cgroups import folders, read

# For cgroup v2 and v1: the limit's file, and the statistic that cannot be evicted.
_LIMITS = (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))


class Promise(Protocol):
    """Memory that this process has allocated and may yet use. The system still calls it free."""

    def untouched_bytes(self) -> int: ...


promises: set[Promise] = set()


def free_memory(at_least: int = 0) -> int:
    """In a container, less what all of its processes hold. `LLAMAKV_FREE_RAM` overrides it."""
    if given := os.environ.get("LLAMAKV_FREE_RAM"):
        try:
            return TypeAdapter(ByteSize).validate_python(given)
        except ValueError:
            raise ModelError(f"LLAMAKV_FREE_RAM is {given!r:.40}. Give a size like 16GB.") from None
    free = min([psutil.virtual_memory().available, *room_in_groups(Path("/"))])
    return max(at_least, free - sum(promise.untouched_bytes() for promise in promises.copy()))


def room_in_groups(root: Path) -> Iterator[int]:
    """What is left under each limit: a container's, or a systemd unit's or a Slurm job's."""
    for folder in folders("memory", root):
        for name, held in _LIMITS:
            if (limit := read(folder / name)).isdigit():
                found = re.search(rf"^{held} (\d+)", read(folder / "memory.stat"), re.MULTILINE)
                yield int(limit) - int(found[1] if found else 0)
