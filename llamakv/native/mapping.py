"""Find and change this process's mappings. Only Linux lists them."""

import ctypes
import functools
import mmap
import os
import sys
from ctypes import c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_MAP_FIXED = 0x10
_MREMAP_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_MADV_POPULATE_WRITE = 23


@dataclass(frozen=True, slots=True)
class Mapping:
    start: int
    size: int
    offset: int
    file: tuple[bytes, bytes]
    """Its device and inode, which on Btrfs and overlayfs are not those of `stat`."""


def mappings_of(descriptor: int) -> list[Mapping]:
    """Only read-only, shared ones: they hold nothing that is not in the file. Raises OSError."""
    if sys.platform != "linux":
        return []
    # A page of our own shows how the list names this file.
    marker = _map(None, mmap.PAGESIZE, mmap.MAP_SHARED, descriptor, 0)
    try:
        found = _shared_mappings()
    finally:
        _unmap(marker, mmap.PAGESIZE)
    files = {each.file for each in found if each.start == marker}
    return [each for each in found if each.file in files and each.start != marker]


def release_pages(mappings: list[Mapping]) -> None:
    """Take their pages out of this process. Any that is read again comes back by itself."""
    if sys.platform != "linux":
        return
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)  # glibc keeps what parsing the file's header took.
    for each in mappings:
        _madvise(each.start, each.size, mmap.MADV_DONTNEED)


def make_private(mapping: Mapping, descriptor: int, offset: int, size: int) -> None:
    """Put a copy behind the pages that hold these bytes of the file. A thread may be reading them.

    The system cannot evict it as it does a file's pages. Raises OSError.
    """
    if sys.platform != "linux":
        return
    first = max(offset - offset % mmap.PAGESIZE, mapping.offset)
    end = min(offset + size, mapping.offset + mapping.size)
    if end <= max(first, offset):
        return
    length = end - first + -end % mmap.PAGESIZE
    flags, access = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, mmap.PROT_READ | mmap.PROT_WRITE
    copy = _map(None, length, flags, -1, 0, access)
    target = mapping.start + first - mapping.offset
    move = _libc("mremap", c_void_p, c_void_p, c_size_t, c_size_t, c_int, c_void_p)
    try:
        pages = (ctypes.c_char * length).from_address(copy)
        if os.preadv(descriptor, [pages], first) < end - first:
            raise OSError("The file has shrunk.")
        if move(copy, length, length, _MREMAP_TO_ADDRESS, target) != target:
            raise OSError(ctypes.get_errno(), "mremap failed")
    except OSError:
        _unmap(copy, length)
        raise


def discard(start: int, size: int) -> bool:
    """Hand whole pages of the heap back, to be read as zeros. False if they are locked."""
    if sys.platform != "linux":
        return False
    return not _madvise(start, size, mmap.MADV_DONTNEED)


def populate(start: int, size: int) -> None:
    """Make these bytes of the heap resident, unchanged. Before Linux 5.14 it does nothing."""
    if sys.platform != "linux":
        return
    head = start % mmap.PAGESIZE
    _madvise(start - head, size + head, _MADV_POPULATE_WRITE)


def resident_bytes(start: int, size: int) -> int:
    """Of whole pages."""
    pages = ctypes.create_string_buffer(size // mmap.PAGESIZE)
    _libc("mincore", c_int, c_void_p, c_size_t, c_void_p)(start, size, pages)
    return size - pages.raw.count(0) * mmap.PAGESIZE


def remap(mappings: list[Mapping], descriptor: int | None) -> None:
    """Put another file behind the same addresses, or zeros. A thread may be reading them."""
    if sys.platform != "linux":
        return
    for each in mappings:
        if descriptor is None:
            _map(each.start, each.size, _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        else:
            _map(each.start, each.size, _MAP_FIXED | mmap.MAP_SHARED, descriptor, each.offset)


def _shared_mappings() -> list[Mapping]:
    found = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, access, offset, device, inode = line.split()[:5]
        if access == b"r--s":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            found.append(Mapping(start, end - start, int(offset, 16), (device, inode)))
    return found


def _map(
    address: int | None,
    size: int,
    flags: int,
    descriptor: int,
    offset: int,
    access: int | None = None,
) -> int:
    if sys.platform != "linux":
        raise NotImplementedError
    call = _libc("mmap", c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
    start: int = call(address, size, access or mmap.PROT_READ, flags, descriptor, offset)
    if start == c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), "mmap failed")
    return start


def _unmap(start: int, size: int) -> None:
    _libc("munmap", c_int, c_void_p, c_size_t)(start, size)


def _madvise(start: int, size: int, advice: int) -> int:
    return int(_libc("madvise", c_int, c_void_p, c_size_t, c_int)(start, size, advice))


@functools.cache
def _libc(name: str, result: type, *arguments: type) -> Any:
    if sys.platform != "linux":
        raise NotImplementedError
    return ctypes.CFUNCTYPE(result, *arguments, use_errno=True)((name, ctypes.CDLL(None)))
