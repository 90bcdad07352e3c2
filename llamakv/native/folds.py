"""From cells to positions, where M-RoPE lets a picture's cells share positions.

llama.cpp picks cells only by position, and a picture's cells all have the same one. So they count
as lying at its last cell: a range that ends inside the picture has none of them, and the range that
reaches its end has them all.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Fold:
    """A span of cells, and the positions that it takes."""

    start: int
    end: int
    first_position: int
    next_position: int
    held: int
    """The sequence's length, until text follows."""


class Folds(dict[int, tuple[Fold, ...]]):
    """By sequence id, for the sequences that have any."""

    def position(self, sequence_id: int, cell: int) -> int:
        for fold in reversed(self.get(sequence_id, ())):
            if cell >= fold.end:
                return fold.next_position + cell - fold.end
            if cell >= fold.start:
                return fold.first_position
        return cell

    def length(self, sequence_id: int, next_position: int) -> int:
        if sequence_id not in self:
            return next_position
        last = self[sequence_id][-1]
        return last.held + max(0, next_position - last.next_position)

    def add(self, sequence_id: int, start: int, end: int, positions: int, held: int) -> None:
        """Note that a sequence gets a span's cells, up to `held`."""
        first = self.position(sequence_id, start)
        before = (fold for fold in self.get(sequence_id, ()) if fold.start < start)
        self[sequence_id] = (*before, Fold(start, end, first, first + positions, held))

    def copy_to(self, source_id: int, target_id: int, length: int) -> None:
        """Give the target the folds that lie wholly within the source's first cells."""
        if kept := tuple(fold for fold in self.get(source_id, ()) if fold.end <= length):
            self[target_id] = kept
        else:
            self.pop(target_id, None)
