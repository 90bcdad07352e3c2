"""Make the pool's next cells and recurrent states resident before a step needs them.

The first write to a page costs a fault, which takes up to 20 µs in a virtual machine. A hybrid's
turn writes two new states, and would spend longer on their faults than on its tokens.
"""

import re
from collections.abc import Iterator
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, field

from llamakv.native import mapping
from llamakv.native.library import ggml_function

_SPARE_CELLS = 256
_PIECE_BYTES = 256 << 10
_CELLS = re.compile(rb"cache_[kv]_l\d+")
_KEYS = re.compile(rb"cache_k_l\d+")
_STATES = re.compile(rb"cache_(ple_)?[rs]_l\d+")

_name = ggml_function("ggml_get_name", c_char_p, c_void_p)
_data = ggml_function("ggml_get_data", c_void_p, c_void_p)
_bytes = ggml_function("ggml_nbytes", c_size_t, c_void_p)
_rows = ggml_function("ggml_nrows", c_int64, c_void_p)


@dataclass(slots=True)
class _Tensor:
    start: int
    size: int
    row_bytes: int
    resident: int = 0
    """How many of its first bytes have been made resident."""


@dataclass(slots=True)
class Headroom:
    """The tensors of a pool in RAM. Each has a row for a cell or a state, and fills from the first.

    Without flash attention the values are transposed, and are left alone.
    """

    transposed_values: bool
    _cells: list[_Tensor] = field(default_factory=list)
    _states: list[_Tensor] = field(default_factory=list)

    def note(self, tensor: int) -> bool:
        """Look at a ggml tensor that has just got its address. False if it is not the pool's."""
        name = _name(tensor)
        is_cells = (_KEYS if self.transposed_values else _CELLS).fullmatch(name)
        if (is_cells or _STATES.fullmatch(name)) and (size := _bytes(tensor)):
            found = _Tensor(_data(tensor), size, size // _rows(tensor))
            (self._cells if is_cells else self._states).append(found)
        return bool(name.startswith(b"cache_"))

    def extend(self, used_cells: int, states: int) -> Iterator[None]:
        """Yields after each piece of about a millisecond, so that the caller may stop."""
        for tensors, rows in ((self._cells, used_cells + _SPARE_CELLS), (self._states, states)):
            for tensor in tensors:
                end = min(rows * tensor.row_bytes, tensor.size)
                while (size := min(end - tensor.resident, _PIECE_BYTES)) > 0:
                    mapping.populate(tensor.start + tensor.resident, size)
                    tensor.resident += size
                    yield

    def forget(self) -> None:
        """The pool's pages have been handed back."""
        for tensor in (*self._cells, *self._states):
            tensor.resident = 0
