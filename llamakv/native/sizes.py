"""A context's dimensions."""

from dataclasses import dataclass

from llamakv.native.sequences import ids_for


@dataclass(frozen=True, slots=True)
class Sizes:
    """A context's dimensions, with every default worked out."""

    n_ctx: int
    n_batch: int
    n_outputs: int
    n_seq_max: int
    n_threads: int
    n_ubatch: int | None = None
    """Set if llama.cpp is to compute a step in parts of this many tokens."""
    swa_full: bool = True
    """Whether sliding-window layers keep every cell, and not only each sequence's window."""

    @property
    def cells(self) -> int:
        """llama.cpp rounds n_ctx up too, but only after it has clamped n_batch to it."""
        return -(-self.n_ctx // 256) * 256

    @property
    def micro_batch(self) -> int:
        """The most tokens that are computed together, and so may attend to each other."""
        return min(self.n_ubatch or self.n_batch, self.n_batch)

    def ids(self, window: int) -> int:
        """How many of llama.cpp's sequence ids a model with this sliding window takes."""
        return ids_for(self.n_seq_max, window if self.swa_full else 0)

    def window_cells(self, window: int) -> int:
        """The cells of a sliding-window layer, as llama-kv-cache-iswa.cpp works them out."""
        if self.swa_full:
            return self.cells
        ids = self.ids(window)
        needed = window * ids + max(self.micro_batch, self.n_outputs, ids)
        return min(-(-needed // 256) * 256, self.cells)

    def graph_tokens(self, window: int) -> int:
        """The tokens that llama.cpp reserves a graph for: the same number for every sequence id."""
        ids = self.ids(window)
        return -(-min(max(self.micro_batch, self.n_outputs), self.cells) // ids) * ids
