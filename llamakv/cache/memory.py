"""What the cache needs from a model's memory."""

from typing import Protocol


class Memory(Protocol):
    """Numbered sequences, each holding the state of its positions from 0 on."""

    @property
    def can_roll_back(self) -> bool:
        """False if a sequence can only be shared or dropped whole, as with recurrent layers."""

    @property
    def can_undo_step(self) -> bool:
        """Whether tokens of the latest step can be cut off. True if it can roll back."""

    def can_resume(self, sequence_id: int, position: int) -> bool:
        """Whether the sequence, cut to `position`, has all that the next token attends to."""

    def share(self, source_id: int, target_id: int, length: int) -> None:
        """Let an empty sequence use the source's first cells. Requires `can_resume`."""

    def truncate(self, sequence_id: int, length: int) -> None:
        """Keep only the first cells. Any length but 0 requires one of the two properties."""

    def fold(
        self, sequence_id: int, start: int, end: int, positions: int | None, held: int
    ) -> None:
        """Say that a span of media, whose cells may share `positions`, is about to be added.

        Afterwards the sequence will be `held` long.
        """

    def length(self, sequence_id: int) -> int:
        """How many cells it holds."""


class States(Protocol):
    """A memory's sequences as bytes. Each method raises ValueError if llama.cpp fails."""

    def limit(self, start: int, end: int) -> int:
        """How far towards `end` one `save_cells` from `start` may go."""

    def save_cells(self, sequence_id: int, start: int, end: int) -> bytes:
        """The attention cells at these positions. A purely recurrent model has none."""

    def save_checkpoint(self, sequence_id: int) -> bytes:
        """What the next token needs besides those cells: recurrent state, or a window."""

    def load(self, sequence_id: int, state: memoryview, start: int, end: int) -> None:
        """Add the saved cells at these positions. The pool needs room for all in `state`."""

    def load_checkpoint(self, sequence_id: int, state: memoryview, end: int) -> None:
        """Make a sequence that has its cells up to `end` able to go on from there."""
