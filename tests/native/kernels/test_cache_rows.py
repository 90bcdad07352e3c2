import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Op
from tests.native.kernels.problems import floats


def store(driver, rows, places, cache, kind=Type.F16, index=Type.I64, **options):
    sources = floats(driver, rows), driver.tensor(index, places.shape, places), cache
    return driver.tensor(
        kind, cache.shape, op=Op.SET_ROWS, sources=sources, view=(cache, 0), **options
    )


@pytest.mark.parametrize("size", [16, 72])
def test_rows_go_to_their_places_as_halves_and_none_goes_outside(driver, size):
    rows = np.random.default_rng(0).standard_normal((5, size), "f4")
    expected = np.ones((6, size), "f2")
    cache = driver.tensor(Type.F16, expected.shape, expected)
    node = store(driver, rows, np.array([5, 0, 6, -1, 2]), cache)
    assert driver.run(node, threads=3) == [True]
    expected[[5, 0, 2]] = rows[[0, 1, 4]]
    np.testing.assert_array_equal(driver.read(cache, "f2"), expected)


def test_other_stores_are_left(driver):
    def node(shape, kind=Type.F16, places="i8", **options):
        cache = driver.tensor(kind, shape)
        return store(driver, np.ones(shape), np.arange(2, dtype=places), cache, kind, **options)

    left = [
        node((2, 32), Type.Q8_0),
        node((2, 32), places="i4", index=Type.I32),
        node((2, 1)),
        node((3, 2, 32)),
        node((2, 32), buffer="CUDA_Host"),
    ]
    assert driver.run(*left, node((2, 32))) == [False] * len(left) + [True]
