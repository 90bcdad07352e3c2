"""What a projector gives for a span of media, and the batch that puts it into a sequence."""

import ctypes
from ctypes import POINTER, c_float, c_int8, c_int32
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.native.library import lib


@dataclass(frozen=True, slots=True)
class MediaRows:
    """An embedding for each cell."""

    values: NDArray[np.float32]
    offsets: NDArray[np.int32]
    """For each axis of RoPE, the cells' positions if the span starts at 0."""
    moves: NDArray[np.int32]
    """1 where a position moves with the span's start, and 0 where it does not."""
    causal: bool

    def batch(self, sequence_id: int, position: int, first: int, count: int) -> Any:
        """A `llama_batch` of some of the rows, for a span that starts at `position`."""
        cells = slice(first, first + count)
        values = self.values[cells]
        if first < 0 or len(values) != count or not (self.causal or count == len(self.values)):
            raise ValueError(f"A step cannot hold {count} of a span's {len(self.values)} cells.")
        positions = (self.offsets[:, cells] + position * self.moves[:, cells]).ravel().tolist()
        return lib.llama_batch(
            n_tokens=count,
            embd=values.ctypes.data_as(POINTER(c_float)),
            pos=(c_int32 * len(positions))(*positions),
            n_seq_id=(c_int32 * count)(*[1] * count),
            seq_id=(POINTER(c_int32) * count)(*[ctypes.pointer(c_int32(sequence_id))] * count),
            logits=(c_int8 * count)(),
        )
