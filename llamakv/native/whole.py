"""Memories that copy only whole sequences, and abort if they are given a range."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.native.sequences import Sequences
from llamakv.native.state import PartialStates, States
from llamakv.native.state_io import WHOLE, StateIo


class IndexedStates(PartialStates):
    """Of a hybrid with an indexer. A range is what is left of a whole copy after cutting it."""

    def load(self, sequence_id: int, state: memoryview, start: int, end: int) -> None:
        with self._sequences.adopted(sequence_id):
            self._io.load(self._scratch, state, WHOLE)
            self._sequences.crop_scratch(sequence_id, start, end)

    @contextlib.contextmanager
    def _cells(self, sequence_id: int, start: int, end: int) -> Iterator[None]:
        with self._sequences.lent(sequence_id):
            self._drop_checkpoint()  # First, or it would refuse the cut.
            self._sequences.crop_scratch(sequence_id, start, end)
            yield


class StreamSequences(Sequences):
    """DeepSeek V4's sequences, which share nothing."""

    def __init__(self, memory: Any, io: StateIo, count: int) -> None:
        super().__init__(memory, count, window=0, recurrent=True)
        self._io = io

    def share(self, source_id: int, target_id: int, length: int) -> None:
        # llama.cpp's own copy waits for the next step, when the source may have been cleared.
        self.folds.copy_to(source_id, target_id, length)
        self._io.load(target_id, memoryview(self._io.save(source_id, WHOLE)), WHOLE)


class StreamStates(States):
    """Their compressed rows cannot be saved in parts, so a checkpoint holds everything."""

    def save_cells(self, sequence_id: int, start: int, end: int) -> bytes:
        return b""

    def copy_cells(self, sequence_id: int, start: int, end: int) -> NDArray[np.uint8]:
        raise ValueError("its cells are compressed")

    def save_checkpoint(self, sequence_id: int) -> bytes:
        return self._io.save(sequence_id, WHOLE)

    def load(self, sequence_id: int, state: memoryview, start: int, end: int) -> None:
        pass

    def load_checkpoint(self, sequence_id: int, state: memoryview, end: int) -> None:
        self._io.load(sequence_id, state, WHOLE)
