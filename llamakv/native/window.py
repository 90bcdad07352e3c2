"""The memory of a sliding-window model that keeps only each sequence's window.

A sequence then resumes only from its end, as with recurrent layers, and its checkpoint is its
window. llama.cpp has room for a window for each id, and for one step. But it never reuses a cell
that two sequences share, so cells that have left a window are taken away here.
"""

import struct
from typing import Any

from llamakv.native.sequences import Sequences, first_position, remove_cells, share_cells
from llamakv.native.state import PartialStates
from llamakv.native.state_io import PARTIAL, StateIo

_FIRST_POSITION_AT = 16
"""In a saved state: after its header, the number of streams and the number of cells."""
_FAR = 1 << 30


class WindowSequences(Sequences):
    """Sequences that hold a window, and a little more."""

    def __init__(self, memory: Any, io: StateIo, count: int, window: int) -> None:
        super().__init__(memory, count, window=0, recurrent=True)
        self._io = io
        self._window = window
        self._slack = max(1, window // count)
        """Together, the sequences may overrun by the scratch sequence's window."""
        self._far_cell: memoryview | None = None

    @property
    def can_undo_step(self) -> bool:
        return True

    def probe(self, sequence_id: int) -> None:
        """Save a sliding cell for `drop_sliding`. A model may name a window and not use it."""
        with self.lent(sequence_id, 0, 1):
            state = bytearray(self._io.save(self.scratch, PARTIAL))
        if len(state) > _FIRST_POSITION_AT:
            struct.pack_into("<i", state, _FIRST_POSITION_AT, _FAR)
            self._far_cell = memoryview(state)

    def before_step(self) -> None:
        if self._far_cell is None:
            return
        for sequence_id in range(self._count):
            end = self.length(sequence_id)
            start = end - self._window
            if end and start - first_position(self._memory, sequence_id) >= self._slack:
                with self.lent(sequence_id, start, end):
                    self.drop_sliding(sequence_id)
                    remove_cells(self._memory, sequence_id, start, -1)
                    share_cells(self._memory, self.scratch, sequence_id, 0, -1)

    def drop_sliding(self, sequence_id: int) -> None:
        """Take its cells in the sliding layers alone. Only loading others in their place does."""
        if self._far_cell is not None:
            self._io.load(sequence_id, self._far_cell, PARTIAL)
            remove_cells(self._memory, sequence_id, _FAR, -1)


class WindowStates(PartialStates):
    """Its saved cells are those of the layers that see everything."""

    def __init__(self, io: StateIo, sequences: WindowSequences) -> None:
        super().__init__(io, sequences, recurrent=False)
        self._drop_sliding = sequences.drop_sliding

    def _drop_checkpoint(self) -> None:
        self._drop_sliding(self._scratch)
