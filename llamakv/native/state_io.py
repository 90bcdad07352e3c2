"""llama.cpp's calls that save and load one sequence."""

import ctypes
from ctypes import c_int32, c_size_t, c_ssize_t, c_uint32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.native.library import collect_errors, lib, quick

_ARGUMENTS = (c_void_p, c_void_p, c_size_t, c_int32, c_uint32)
_size = quick("llama_state_seq_get_size_ext", c_size_t, c_void_p, c_int32, c_uint32)
_get = ctypes.CFUNCTYPE(c_size_t, *_ARGUMENTS)(("llama_state_seq_get_data_ext", lib._lib))
_set = ctypes.CFUNCTYPE(c_size_t, *_ARGUMENTS)(("llama_state_seq_set_data_ext", lib._lib))
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)

WHOLE = 0
PARTIAL: int = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
"""Only recurrent state, and the cells of sliding-window layers."""


class StateIo:
    """One context's sequences as bytes. Each method raises ValueError if llama.cpp fails."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def save(self, sequence_id: int, flags: int) -> bytes:
        size = _size(self._context, sequence_id, flags)
        state: bytes = _new_bytes(None, size)  # Filled in place, before anyone has seen it.
        self._fill(state, size, sequence_id, flags)
        return state

    def copy(self, sequence_id: int) -> NDArray[np.uint8]:
        """The whole state, for editing."""
        state = np.empty(_size(self._context, sequence_id, WHOLE), np.uint8)
        self._fill(state.ctypes.data, len(state), sequence_id, WHOLE)
        return state

    def load(self, sequence_id: int, state: memoryview, flags: int) -> None:
        """It replaces what the sequence has of the parts that are in `state`."""
        address = np.frombuffer(state, np.uint8).ctypes.data
        with collect_errors(quietly=True) as errors:
            read = _set(self._context, address, len(state), sequence_id, flags)
        if not read or read != len(state):
            raise ValueError(f"llama.cpp cannot read it ({errors[0] if errors else 'wrong size'})")

    def _fill(self, target: bytes | int, size: int, sequence_id: int, flags: int) -> None:
        if not size or _get(self._context, target, size, sequence_id, flags) != size:
            raise ValueError("llama.cpp could not save a sequence")
