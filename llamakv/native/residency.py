"""Keep the cells that hold nothing out of RAM.

llama.cpp fills a new KV buffer with zeros, which makes all of it resident and takes about a second
for each gigabyte. Linux gives zeros for free to whoever reads a page that was handed back. So while
a context is made, the CPU's new buffers get a `clear` that hands their pages back. Their layout is
in ggml-backend-impl.h. They also show their tensors to the `Headroom`.
"""

import contextlib
import ctypes
import mmap
import sys
import threading
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_uint8, c_void_p
from typing import Any

from llamakv.host.memory import promises
from llamakv.native import mapping
from llamakv.native.headroom import Headroom
from llamakv.native.library import ggml_function

_Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Clear = ctypes.CFUNCTYPE(None, c_void_p, c_uint8)
_InitTensor = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)
_SUCCESS = 0
_SMALLEST_BUFFER = 1 << 20


class _BufferType(ctypes.Structure):
    _fields_ = (("get_name", c_void_p), ("alloc_buffer", c_void_p))


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("first_functions", c_void_p * 2),
        ("init_tensor", c_void_p),
        ("earlier_functions", c_void_p * 6),
        ("clear", c_void_p),
        ("later_functions", c_void_p * 4),
        ("buffer_type", c_void_p),
        ("context", c_void_p),
        ("size", c_size_t),
    )


class Reservation:
    """A context's buffers in RAM. Until `close`, their untouched pages do not count as free."""

    def __init__(self, headroom: Headroom) -> None:
        self._headroom = headroom
        self._spans: set[tuple[int, int]] = set()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Takes in the buffers that this thread allocates and clears meanwhile."""
        if sys.platform != "linux":
            yield
            return
        with _lock:
            _thread.reservation = self
            _cpu.alloc_buffer = _address(_allocate_callback)
            try:
                yield
            finally:
                _cpu.alloc_buffer = _address(_ggml_allocate)
                _thread.reservation = None

    @property
    def has_buffers(self) -> bool:
        return bool(self._spans)

    def keep(self) -> None:
        """Once the context exists."""
        promises.add(self)

    def untouched_bytes(self) -> int:
        return sum(size - mapping.resident_bytes(start, size) for start, size in self._spans)

    def close(self) -> None:
        promises.discard(self)


class _Thread(threading.local):
    reservation: Reservation | None = None


def _allocate(buffer_type: int, size: int) -> int | None:
    address: int | None = _ggml_allocate(buffer_type, size)
    if address and size >= _SMALLEST_BUFFER and _thread.reservation is not None:
        buffer = _Buffer.from_address(address)
        if (buffer.buffer_type, buffer.size) == (buffer_type, size):
            buffer.clear = _address(_clear_callback)
            buffer.init_tensor = buffer.init_tensor or _address(_init_tensor_callback)
    return address


def _init_tensor(buffer: int, tensor: int) -> int:
    """It removes itself at the first tensor of a graph, so that no step calls it for each node."""
    if _thread.reservation is None or not _thread.reservation._headroom.note(tensor):
        _Buffer.from_address(buffer).init_tensor = None
    return _SUCCESS


def _clear(buffer: int, value: int) -> None:
    start, size = _base(buffer), _Buffer.from_address(buffer).size
    head = -start % mmap.PAGESIZE
    pages = (size - head) // mmap.PAGESIZE * mmap.PAGESIZE
    if value or not mapping.discard(start + head, pages):
        ctypes.memset(start, value, size)
        return
    ctypes.memset(start, 0, head)
    ctypes.memset(start + head + pages, 0, size - head - pages)
    if _thread.reservation is not None:
        _thread.reservation._spans.add((start + head, pages))


def _address(function: Any) -> int | None:
    return ctypes.cast(function, c_void_p).value


_allocate_callback, _clear_callback = _Allocate(_allocate), _Clear(_clear)
_init_tensor_callback = _InitTensor(_init_tensor)
_lock = threading.Lock()
_thread = _Thread()
_base = ggml_function("ggml_backend_buffer_get_base", c_void_p, c_void_p)
_cpu = _BufferType.from_address(ggml_function("ggml_backend_cpu_buffer_type", c_void_p)())
_ggml_allocate = _Allocate(_cpu.alloc_buffer)
