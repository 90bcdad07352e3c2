"""Count the cores that this process can keep busy."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from llamakv.host.cgroups import folders, read


def usable_cores() -> int:
    """Physical cores within the affinity mask and the cgroup quota; at least one.

    ggml's threads spin at a barrier after every operation, so one thread too many, or one on a
    slow core, holds up all the others.
    """
    if sys.platform == "linux":
        cores = linux_cores(os.sched_getaffinity(0), Path("/"))
    else:
        import psutil

        cores = _performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1
        if sys.platform == "win32":
            cores = min(cores, len(psutil.Process().cpu_affinity()))
    return cores


@contextlib.contextmanager
def keeping_affinity() -> Iterator[None]:
    """Afterwards this thread may run wherever it could before."""
    if sys.platform != "linux":
        yield
        return
    allowed = os.sched_getaffinity(0)
    try:
        yield
    finally:
        if os.sched_getaffinity(0) != allowed:
            os.sched_setaffinity(0, allowed)


class CoreUse(NamedTuple):
    """By all the threads of this process."""

    seconds: float = 0.0
    preemptions: int = 0
    """How often one has had its core taken."""

    def since(self, before: "CoreUse") -> "CoreUse":
        return CoreUse(self.seconds - before.seconds, self.preemptions - before.preemptions)


def core_use() -> CoreUse:
    """So far. Windows does not count preemptions, and gets zeros."""
    if sys.platform == "win32":
        return CoreUse()
    import resource

    used = resource.getrusage(resource.RUSAGE_SELF)
    return CoreUse(used.ru_utime + used.ru_stime, used.ru_nivcsw)


def idle_seconds() -> float:
    """Of all the machine's CPUs so far, even those that this process may not use. 0 off Linux.

    Python's own reads give up the GIL, and beside a busy thread that costs 5 ms each time.
    """
    if sys.platform != "linux":
        return 0.0
    libc, line = _libc_with_gil(), ctypes.create_string_buffer(64)
    if (descriptor := libc.open(b"/proc/uptime", os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return 0.0
    libc.read(descriptor, line, ctypes.c_size_t(len(line)))
    libc.close(descriptor)
    return float(line.value.partition(b" ")[2] or 0)


@functools.cache
def _libc_with_gil() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


def linux_cores(allowed: set[int], root: Path) -> int:
    """The usable cores among the `allowed` logical CPUs, by `/sys` and `/proc` under `root`."""
    cpus = root / "sys/devices/system/cpu"
    cores = {read(cpus / f"cpu{n}/topology/thread_siblings_list") or str(n) for n in allowed}
    return max(1, min([len(cores), *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    """The whole cores granted by this process's cgroup and by each of its ancestors."""
    for folder in folders("cpu", root):
        limit = read(folder / "cpu.max").split() or [
            read(folder / "cpu.cfs_quota_us"),
            read(folder / "cpu.cfs_period_us"),
        ]
        if len(limit) == 2 and all(part.isdigit() for part in limit):
            yield int(limit[0]) // max(int(limit[1]), 1)


def _performance_cores() -> int:
    """The fast cores of Apple silicon, or 0 on other machines."""
    count = ctypes.c_int32(0)
    if sys.platform == "darwin":
        size = ctypes.c_size_t(ctypes.sizeof(count))
        ctypes.CDLL(None).sysctlbyname(
            b"hw.perflevel0.physicalcpu",
            ctypes.byref(count),
            ctypes.byref(size),
            None,
            ctypes.c_size_t(0),
        )
    return count.value
