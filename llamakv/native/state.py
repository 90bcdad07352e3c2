"""Move a sequence's cells and recurrent state to bytes and back, through a scratch sequence."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import c_int32, c_size_t, c_ssize_t, c_uint32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.native.library import collect_errors, lib, quick
from llamakv.native.sequences import Sequences

_ARGUMENTS = (c_void_p, c_void_p, c_size_t, c_int32, c_uint32)
_size = quick("llama_state_seq_get_size_ext", c_size_t, c_void_p, c_int32, c_uint32)
_get = ctypes.CFUNCTYPE(c_size_t, *_ARGUMENTS)(("llama_state_seq_get_data_ext", lib._lib))
_set = ctypes.CFUNCTYPE(c_size_t, *_ARGUMENTS)(("llama_state_seq_set_data_ext", lib._lib))
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_WHOLE, _RECURRENT = 0, lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class States:
    """Implements `llamakv.cache.memory.States`."""

    def __init__(self, context: Any, sequences: Sequences, *, recurrent: bool) -> None:
        self._context, self._sequences, self._scratch = context, sequences, sequences.scratch
        self._no_checkpoint = self._save(_RECURRENT) if recurrent else None

    def limit(self, start: int, end: int) -> int:
        # llama.cpp leaves out the cells that the last one saved cannot see.
        window = self._sequences.window
        return min(end, (start // window + 1) * window) if window else end

    def save_cells(self, sequence_id: int, start: int, end: int) -> bytes:
        with self._cells(sequence_id, start, end):
            return self._save(_WHOLE)

    def copy_cells(self, sequence_id: int, start: int, end: int) -> NDArray[np.uint8]:
        """Like `save_cells`, for editing."""
        with self._cells(sequence_id, start, end):
            state = np.empty(_size(self._context, self._scratch, _WHOLE), np.uint8)
            self._fill(state.ctypes.data, len(state), _WHOLE)
            return state

    def save_checkpoint(self, sequence_id: int) -> bytes:
        end = self._sequences.length(sequence_id)
        with self._sequences.lent(sequence_id, end, end + 1):
            return self._save(_WHOLE)

    def load(self, sequence_id: int, state: memoryview, start: int, end: int) -> None:
        with self._sequences.adopted(sequence_id, start, end):
            self._load(state, _WHOLE)

    @contextlib.contextmanager
    def _cells(self, sequence_id: int, start: int, end: int) -> Iterator[None]:
        with self._sequences.lent(sequence_id, start, end):
            if self._no_checkpoint is not None:  # It came along, whatever the range.
                self._load(memoryview(self._no_checkpoint), _RECURRENT)
            yield

    def _save(self, flags: int) -> bytes:
        size = _size(self._context, self._scratch, flags)
        state: bytes = _new_bytes(None, size)  # Filled in place, before anyone has seen it.
        self._fill(state, size, flags)
        return state

    def _fill(self, target: bytes | int, size: int, flags: int) -> None:
        if not size or _get(self._context, target, size, self._scratch, flags) != size:
            raise ValueError("llama.cpp could not save a sequence")

    def _load(self, state: memoryview, flags: int) -> None:
        address = np.frombuffer(state, np.uint8).ctypes.data
        with collect_errors(quietly=True) as errors:
            read = _set(self._context, address, len(state), self._scratch, flags)
        if not read or read != len(state):
            raise ValueError(f"llama.cpp cannot read it ({errors[0] if errors else 'wrong size'})")
