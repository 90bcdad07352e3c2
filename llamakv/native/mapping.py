"""Let go of a mapped model file's pages once the kernels have their own copy of the weights."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path


def release_pages(files: Iterable[Path]) -> None:
    """Take the files' pages out of this process. Any that is read again comes back by itself."""
    if sys.platform != "linux":
        return
    names = tuple(b" " + bytes(file.resolve()) for file in files)
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # glibc keeps what parsing the file's header took.
        libc.malloc_trim(0)
    madvise = libc.madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    try:
        mappings = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return
    for line in mappings:
        # Only read-only, shared mappings: they hold nothing that is not in the file.
        if line.endswith(names) and line.split()[1] == b"r--s":
            start, end = (int(address, 16) for address in line.split()[0].split(b"-"))
            madvise(start, end - start, mmap.MADV_DONTNEED)
