import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Op
from tests.native.kernels.problems import floats


def argsort(driver, rows, *, descending=1, **options):
    sources, params = [floats(driver, rows)], [descending]
    return driver.tensor(
        Type.I32, rows.shape, op=Op.ARGSORT, sources=sources, params=params, **options
    )


@pytest.mark.parametrize("size", [16, 128, 160, 512])
def test_rows_are_ranked_from_the_largest_and_ties_keep_their_order(driver, size):
    rng = np.random.default_rng(size)
    rows = rng.standard_normal((2, 4, size), "f4")
    rows[1] = rng.choice([-np.inf, -1.5, -1e-45, -0.0, 0.0, 1e-45, 2, np.inf], (4, size))
    node = argsort(driver, rows)
    assert driver.run(node, threads=3) == [True]
    np.testing.assert_array_equal(driver.read(node).view("i4"), np.argsort(-rows, kind="stable"))


def test_a_row_with_nans_still_names_each_index_once(driver):
    bits = np.random.default_rng(0).choice([0xFFFFFFFF, 0x7FFFFFFF, 0x7FC00000, 0, 1], (1, 64))
    node = argsort(driver, bits.astype("u4").view("f4"))
    assert driver.run(node) == [True]
    assert sorted(driver.read(node).view("i4")[0]) == list(range(64))


def test_other_sorts_are_left(driver):
    left = [
        argsort(driver, np.ones((2, 16)), descending=0),
        argsort(driver, np.ones((2, 60))),
        argsort(driver, np.ones((2, 528))),
        argsort(driver, np.ones((2, 16)), buffer="CUDA_Host"),
    ]
    assert driver.run(*left, argsort(driver, np.ones((2, 16)))) == [False] * len(left) + [True]
