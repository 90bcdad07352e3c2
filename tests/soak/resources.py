"""What the process holds, and whether that grows."""

import ctypes
import gc
import sys
from dataclasses import dataclass

import psutil

from llamakv.core.threads import Executor
from tests.soak.scene import expect


@dataclass(frozen=True)
class Held:
    megabytes: int
    python_blocks: int
    threads: int
    handles: int

    @classmethod
    def now(cls, stored):
        """Memory is without mapped files and the `stored` bytes, which both come and go."""
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # glibc keeps freed pages in each thread's arena.
        process = psutil.Process()
        memory = process.memory_info()
        resident = (memory.rss - getattr(memory, "shared", 0) - stored) >> 20
        # A lane starts its few threads as jobs come, which would look like growth.
        lanes = (lane for lane in gc.get_objects() if type(lane) is Executor)
        threads = process.num_threads() + sum(lane._most - len(lane._threads) for lane in lanes)
        return cls(resident, sys.getallocatedblocks(), threads, process.num_fds())


# Allocators keep some freed memory, and bounded pools of threads and connections fill late.
_SLACK = Held(megabytes=16, python_blocks=10_000, threads=4, handles=6)


def check_flat(samples):
    """The last two samples may not both be above all of the first half, by more than the slack."""
    early, late = samples[: len(samples) // 2], samples[-2:]
    for name, slack in vars(_SLACK).items():
        before, after = ([getattr(held, name) for held in part] for part in (early, late))
        values = [getattr(held, name) for held in samples]
        expect(min(after) <= max(before) + slack, f"The count of {name} is flat", values)
