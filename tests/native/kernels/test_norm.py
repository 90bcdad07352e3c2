import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Driver, Op, Tensor
from tests.native.kernels.problems import floats

_EPSILON = 0.25


def norm_of(driver: Driver, size: int) -> tuple[Tensor, np.ndarray]:
    """A node, and its result in float64."""
    rows = np.random.default_rng(0).standard_normal((2, 3, 5, size), "f4").astype("f8")
    source = floats(driver, rows.swapaxes(1, 2), swap_rows=True)
    node = driver.tensor(
        Type.F32, rows.shape, op=Op.RMS_NORM, sources=(source,), params=(_EPSILON,)
    )
    return node, rows / np.sqrt(np.mean(rows**2, axis=-1, keepdims=True) + _EPSILON)


@pytest.mark.parametrize("size", [16, 128, 8192])
def test_a_norm_takes_in_the_multiplication_that_overwrites_it(driver: Driver, size: int) -> None:
    (node, normal), weights = norm_of(driver, size), np.linspace(-2, 2, size, dtype="f4")
    after = {"kind": Type.F32, "shape": node.shape, "view": (node, 0)}
    weighted = driver.tensor(**after, op=Op.MUL, sources=(node, floats(driver, weights)))
    scaled = driver.tensor(**after, op=Op.SCALE, sources=(node,), params=(3.0, 0.0))
    for nodes, factor in (([node, weighted], weights), ([node, scaled], 3), ([node], 1)):
        assert all(driver.run(*nodes, threads=4))
        np.testing.assert_allclose(driver.read(node), normal * factor, rtol=1e-6)


def test_other_multiplications_are_not_taken_in(driver: Driver) -> None:
    (node, normal), twos = norm_of(driver, 16), np.full(16, 2)
    after = {"kind": Type.F32, "shape": node.shape, "view": (node, 0)}
    apart = [
        driver.tensor(Type.F32, node.shape, op=Op.MUL, sources=(node, floats(driver, twos))),
        driver.tensor(**after, op=Op.MUL, sources=(node, floats(driver, twos, op=Op.ADD))),
        driver.tensor(**after, op=Op.MUL, sources=(node, floats(driver, normal))),
    ]
    for each in apart:
        driver.run(node, each, threads=1)
        assert driver.passes == 2
    shifting = driver.tensor(**after, op=Op.SCALE, sources=(node,), params=(3.0, 1.0))
    assert driver.run(node, shifting) == [True, False]
    # In a later part of the graph it is too late.
    driver.run(driver.tensor(**after, op=Op.MUL, sources=(node, floats(driver, twos))))
    np.testing.assert_allclose(driver.read(node), 2 * normal, rtol=1e-6)


def test_a_norm_that_another_node_reads_first_keeps_its_own_result(driver):
    """ggml lets the last reader overwrite a tensor, however many came before."""
    (node, normal), twos = norm_of(driver, 16), floats(driver, np.full(16, 2))
    reader = driver.tensor(Type.F32, node.shape, op=Op.MUL, sources=(node, twos))
    last = driver.tensor(Type.F32, node.shape, op=Op.MUL, sources=(node, twos), view=(node, 0))
    assert all(driver.run(node, reader, last))
    for each in (reader, node):
        np.testing.assert_allclose(driver.read(each), 2 * normal, rtol=1e-6)


@pytest.mark.parametrize("size", [16, 384])
@pytest.mark.parametrize("mean", [0, 300])
def test_a_layer_norm_takes_in_its_weights_and_its_bias(driver, size, mean):
    rng = np.random.default_rng(0)
    rows = (mean + rng.standard_normal((3, 5, size), "f4")).astype("f8")
    weights, bias = rng.standard_normal((2, size), "f4")
    source = floats(driver, rows)
    node = driver.tensor(Type.F32, rows.shape, op=Op.NORM, sources=(source,), params=(_EPSILON,))
    after = {"kind": Type.F32, "shape": node.shape, "view": (node, 0)}
    weighted = driver.tensor(**after, op=Op.MUL, sources=(node, floats(driver, weights)))
    shifted = driver.tensor(**after, op=Op.ADD, sources=(weighted, floats(driver, bias)))
    normal = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + _EPSILON)
    for count, expected in (3, normal * weights + bias), (2, normal * weights), (1, normal):
        assert all(driver.run(*[node, weighted, shifted][:count], threads=4))
        assert driver.passes == 1
        np.testing.assert_allclose(driver.read(node), expected, atol=2e-6 + 1e-6 * mean)
