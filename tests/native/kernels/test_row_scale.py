import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Driver, Op
from tests.native.kernels.problems import floats


def test_each_row_is_multiplied_by_its_own_number(driver: Driver) -> None:
    rng = np.random.default_rng(0)
    rows, factors = (rng.standard_normal((2, 5, 3, size), "f4") for size in (48, 1))
    sources = floats(driver, rows), floats(driver, factors.swapaxes(1, 2), swap_rows=True)
    node = driver.tensor(Type.F32, rows.shape, op=Op.MUL, sources=sources)
    assert driver.run(node, threads=4) == [True]
    np.testing.assert_array_equal(driver.read(node), rows * factors)


@pytest.mark.parametrize("shape", [(1,), (3, 1), (5, 1, 1), (2, 1, 3, 1)], ids=str)
def test_rows_may_share_their_numbers_along_any_axis(driver, shape):
    rng = np.random.default_rng(0)
    rows, factors = rng.standard_normal((2, 5, 3, 48), "f4"), rng.standard_normal(shape, "f4")
    sources = floats(driver, rows), floats(driver, factors)
    node = driver.tensor(Type.F32, rows.shape, op=Op.MUL, sources=sources)
    assert driver.run(node, threads=4) == [True]
    np.testing.assert_array_equal(driver.read(node), rows * factors)


def test_other_multiplications_are_left(driver: Driver) -> None:
    def node(shape: tuple[int, ...], factors: tuple[int, ...], **options):
        sources = floats(driver, np.ones(shape)), floats(driver, np.ones(factors))
        return driver.tensor(Type.F32, shape, op=Op.MUL, sources=sources, **options)

    left = [
        node((4, 3, 16), (2, 3, 1)),
        node((5, 3, 16), (3, 16)),
        node((5, 3, 24), (5, 3, 1)),
        node((5, 3, 16), (5, 3, 1), buffer="CUDA_Host"),
    ]
    assert driver.run(*left, node((5, 3, 16), (5, 3, 1))) == [False] * len(left) + [True]
