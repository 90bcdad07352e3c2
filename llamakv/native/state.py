"""Move a sequence's cells and recurrent state to bytes and back, through a scratch sequence."""

import contextlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from llamakv.native.sequences import Sequences
from llamakv.native.state_io import PARTIAL, WHOLE, StateIo


class States:
    """Implements `llamakv.cache.memory.States`."""

    def __init__(self, io: StateIo, sequences: Sequences, *, recurrent: bool) -> None:
        self._io = io
        self._sequences = sequences
        self._scratch = sequences.scratch
        self._no_checkpoint = io.save(self._scratch, PARTIAL) if recurrent else None

    def limit(self, start: int, end: int) -> int:
        # llama.cpp leaves out the cells that the last one saved cannot see.
        window = self._sequences.window
        return min(end, (start // window + 1) * window) if window else end

    def save_cells(self, sequence_id: int, start: int, end: int) -> bytes:
        with self._cells(sequence_id, start, end):
            return self._io.save(self._scratch, WHOLE)

    def copy_cells(self, sequence_id: int, start: int, end: int) -> NDArray[np.uint8]:
        """Like `save_cells`, for editing."""
        with self._cells(sequence_id, start, end):
            return self._io.copy(self._scratch)

    def save_checkpoint(self, sequence_id: int) -> bytes:
        end = self._sequences.length(sequence_id)
        with self._sequences.lent(sequence_id, end, end + 1):
            return self._io.save(self._scratch, WHOLE)

    def load(self, sequence_id: int, state: memoryview, start: int, end: int) -> None:
        with self._sequences.adopted(sequence_id, start, end):
            self._io.load(self._scratch, state, WHOLE)

    def load_checkpoint(self, sequence_id: int, state: memoryview, end: int) -> None:
        self.load(sequence_id, state, end - 1, end)

    @contextlib.contextmanager
    def _cells(self, sequence_id: int, start: int, end: int) -> Iterator[None]:
        with self._sequences.lent(sequence_id, start, end):
            self._drop_checkpoint()  # It came along, whatever the range.
            yield

    def _drop_checkpoint(self) -> None:
        """Leave the scratch sequence only what `save_cells` saves."""
        if self._no_checkpoint is not None:
            self._io.load(self._scratch, memoryview(self._no_checkpoint), PARTIAL)


class PartialStates(States):
    """For memories whose checkpoint is what llama.cpp calls a sequence's partial state."""

    def save_checkpoint(self, sequence_id: int) -> bytes:
        return self._io.save(sequence_id, PARTIAL)

    def load_checkpoint(self, sequence_id: int, state: memoryview, end: int) -> None:
        self._io.load(sequence_id, state, PARTIAL)
