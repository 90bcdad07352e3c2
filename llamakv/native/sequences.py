"""The sequences of a context's unified KV pool."""

import contextlib
from collections.abc import Iterator
from ctypes import c_bool, c_int32, c_void_p
from typing import Any

from llamakv.native.folds import Folds
from llamakv.native.library import quick

remove_cells = quick("llama_memory_seq_rm", c_bool, c_void_p, c_int32, c_int32, c_int32)
share_cells = quick("llama_memory_seq_cp", None, c_void_p, c_int32, c_int32, c_int32, c_int32)
first_position = quick("llama_memory_seq_pos_min", c_int32, c_void_p, c_int32)
_last = quick("llama_memory_seq_pos_max", c_int32, c_void_p, c_int32)

MOST_IDS = 256


def ids_for(sequences: int, window: int) -> int:
    """How many of llama.cpp's ids it takes: one scratch, and with a window a shadow for each."""
    return (2 if window else 1) * sequences + 1


class Sequences:
    """Implements `llamakv.cache.memory.Memory`.

    llama.cpp overwrites cells that have left a sliding window, but only those with one owner. So
    there each sequence has a shadow that co-owns its cells, and any prefix stays resumable.
    """

    def __init__(self, memory: Any, count: int, *, window: int, recurrent: bool) -> None:
        self.can_roll_back = not recurrent
        self.window = window
        self.scratch = count
        self.folds = Folds()
        self._memory, self._count = memory, count

    @property
    def can_undo_step(self) -> bool:
        return self.can_roll_back

    def probe(self, sequence_id: int) -> None:
        """Find out whether a tail can really be removed, on a sequence of two tokens."""
        if self.can_roll_back:
            self.can_roll_back = remove_cells(self._memory, self._owners(sequence_id)[0], 1, -1)
        if self.can_roll_back:
            self.truncate(sequence_id, 1)

    def can_resume(self, sequence_id: int, position: int) -> bool:
        return self.can_roll_back or position == self.length(sequence_id)

    def share(self, source_id: int, target_id: int, length: int) -> None:
        # Some memories that cannot roll back abort on a range.
        end = self.folds.position(source_id, length) if self.can_roll_back else -1
        self.folds.copy_to(source_id, target_id, length)
        for owner in self._owners(target_id):
            share_cells(self._memory, self._owners(source_id)[0], owner, 0, end)

    def truncate(self, sequence_id: int, length: int) -> None:
        position = self.folds.position(sequence_id, length)
        self.folds.copy_to(sequence_id, sequence_id, length)
        for owner in self._owners(sequence_id):
            if not remove_cells(self._memory, owner, position or -1, -1):
                raise RuntimeError(f"llama.cpp cannot cut sequence {owner} to {length} tokens")

    def fold(
        self, sequence_id: int, start: int, end: int, positions: int | None, held: int
    ) -> None:
        self._owners(sequence_id)
        if positions is not None:
            self.folds.add(sequence_id, start, end, positions, held)

    def length(self, sequence_id: int) -> int:
        return self.folds.length(sequence_id, _last(self._memory, self._owners(sequence_id)[0]) + 1)

    def before_step(self) -> None:
        """Make sure that llama.cpp finds room for what the pool says will fit."""

    def protect(self, sequence_id: int, start: int) -> None:
        """Give the shadow the cells that a step has added from `start` on."""
        share_cells(self._memory, *self._owners(sequence_id), start, -1)

    def shadow(self, sequence_id: int) -> tuple[Any, int] | None:
        """The memory and the shadow's id, for native code that must `protect`, if any must."""
        return (self._memory, self._owners(sequence_id)[1]) if self.window else None

    @contextlib.contextmanager
    def lent(self, sequence_id: int, start: int = 0, end: int = -1) -> Iterator[None]:
        """Meanwhile the scratch sequence holds these cells, and any recurrent state."""
        share_cells(
            self._memory,
            self._owners(sequence_id)[0],
            self.scratch,
            *self._range(sequence_id, start, end),
        )
        try:
            yield
        finally:
            remove_cells(self._memory, self.scratch, -1, -1)

    @contextlib.contextmanager
    def adopted(self, sequence_id: int, start: int = 0, end: int = -1) -> Iterator[None]:
        """Afterwards the sequence gets these of the scratch's cells, and its recurrent state."""
        try:
            yield
            for owner in self._owners(sequence_id):
                share_cells(
                    self._memory, self.scratch, owner, *self._range(sequence_id, start, end)
                )
        finally:
            remove_cells(self._memory, self.scratch, -1, -1)

    def crop_scratch(self, sequence_id: int, start: int, end: int) -> None:
        """Leave the scratch sequence only these of the cells that it holds for a sequence."""
        first, after = self._range(sequence_id, start, end)
        remove_cells(self._memory, self.scratch, 0, first)
        remove_cells(self._memory, self.scratch, after, -1)

    def _range(self, sequence_id: int, start: int, end: int) -> tuple[int, int]:
        return self.folds.position(sequence_id, start), self.folds.position(sequence_id, end)

    def _owners(self, sequence_id: int) -> tuple[int, ...]:
        if not 0 <= sequence_id < self._count:
            raise IndexError(f"There is no sequence {sequence_id} among {self._count}.")
        return (sequence_id, sequence_id + self._count + 1) if self.window else (sequence_id,)
