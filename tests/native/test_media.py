"""Positions of cells that share them, and batches of embeddings."""

import numpy as np
import pytest

from llamakv.native.folds import Folds
from llamakv.native.rows import MediaRows


def test_a_picture_lies_at_its_last_cell_and_moves_what_follows():
    folds = Folds()
    folds.add(0, 5, 29, 6, 29)
    folds.add(0, 31, 43, 4, 35)
    cells = (4, 5, 28, 29, 31, 42, 43, 44)
    assert [folds.position(0, cell) for cell in cells] == [4, 5, 5, 11, 13, 13, 17, 18]
    assert folds.length(0, 14) == 35
    folds.copy_to(0, 1, 31)
    assert (folds.length(1, 6), folds.length(1, 13)) == (29, 31)
    folds.copy_to(1, 1, 28)
    assert list(folds) == [0]


def test_a_batch_has_each_axis_in_turn_and_never_part_of_a_span_that_is_not_causal():
    offsets = np.array([[0, 0, 0], [0, 1, 2]], np.int32)
    moves = np.array([[1, 1, 1], [0, 0, 0]], np.int32)
    values = np.arange(6, dtype=np.float32).reshape(3, 2)
    batch = MediaRows(values, offsets, moves, causal=True).batch(7, 10, 1, 2)
    assert (batch.pos[:4], batch.embd[:4], batch.seq_id[1][0]) == ([10, 10, 1, 2], [2, 3, 4, 5], 7)
    for causal, first in ((False, 1), (True, 2)):
        with pytest.raises(ValueError, match="cannot hold 2 of"):
            MediaRows(values, offsets, moves, causal).batch(7, 10, first, 2)
