import math

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Op
from tests.native.kernels.problems import floats

TANH, RELU, SIGMOID, GELU, GELU_QUICK, SILU, SOFTPLUS, GELU_ERF = 4, 6, 7, 8, 9, 10, 15, 16
REGLU, GEGLU, SWIGLU, SWIGLU_OAI = 0, 1, 2, 3


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def gated_gelu(x, factors):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) * factors


def swiglu(x, factors):
    return x * sigmoid(x) * factors


def clamped_swiglu(x, factors):
    x = np.minimum(x, 7)
    return x * sigmoid(1.702 * x) * (np.clip(factors, -7, 7) + 1)


def numbers(*shape, seed=0):
    """Of every size from a thousandth to a thousand."""
    rng = np.random.default_rng(seed)
    return (rng.standard_normal(shape) * 10 ** rng.uniform(-3, 3, shape)).astype("f4").astype("f8")


def check(driver, op, params, sources, expected, threads=3, atol=1e-9):
    node = driver.tensor(Type.F32, expected.shape, op=op, params=params, sources=sources)
    assert driver.run(node, threads=threads) == [True]
    result = driver.read(node)
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=atol)
    assert not np.any((result != 0) & (np.abs(result) < np.finfo("f4").tiny))


@pytest.mark.parametrize(("function", "answer"), [(TANH, np.tanh), (SIGMOID, sigmoid)])
@pytest.mark.parametrize("shape", [(1, 1, 16), (1, 1, 1600), (2, 5, 48)])
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_a_function_matches_float64(driver, function, answer, shape, threads):
    x = numbers(*shape)
    x[0, 0, :3] = np.inf, -np.inf, np.nan
    source = floats(driver, x.swapaxes(0, 1), swap_rows=True)
    check(driver, Op.UNARY, (function,), (source,), answer(x), threads)


@pytest.mark.parametrize(
    ("function", "answer"), [(GEGLU, gated_gelu), (SWIGLU, swiglu), (SWIGLU_OAI, clamped_swiglu)]
)
def test_a_gate_matches_float64_wherever_its_factors_are(driver, function, answer):
    x, factors = numbers(2, 5, 48), numbers(2, 5, 48, seed=1)
    for swapped, parts in (
        (0, [x, factors]),
        (0, [np.dstack([x, factors])]),
        (1, [np.dstack([factors, x])]),
    ):
        sources = [floats(driver, part) for part in parts]
        check(driver, Op.GLU, (function, swapped, 1.702, 7.0), sources, answer(x, factors))


@pytest.mark.parametrize(
    ("function", "answer"),
    [
        (SILU, lambda x: swiglu(x, 1)),
        (SOFTPLUS, lambda x: np.logaddexp(0, x)),
        (GELU, lambda x: gated_gelu(x, 1)),
        (GELU_QUICK, lambda x: x * sigmoid(1.702 * x)),
        (GELU_ERF, np.vectorize(lambda x: x * math.erfc(-x / 2**0.5) / 2)),
    ],
)
def test_each_rectifier_matches_float64(driver, function, answer):
    x = np.concatenate([numbers(5, 48), np.linspace(-6, 6, 480, dtype="f4").reshape(-1, 48)])
    least = 5e-7 if function == GELU_ERF else 1e-9
    check(driver, Op.UNARY, (function,), (floats(driver, x),), answer(x), atol=least)


@pytest.mark.parametrize("shape", [(16, 1), (3, 32, 1), (2, 24)])
def test_short_rows_in_one_piece_are_taken_as_one(driver, shape):
    x = numbers(*shape)
    check(driver, Op.UNARY, (SIGMOID,), (floats(driver, x),), sigmoid(x))
    apart = floats(driver, numbers(*shape[:-1], 32), columns=shape[-1])
    node = driver.tensor(Type.F32, shape, op=Op.UNARY, params=(SIGMOID,), sources=(apart,))
    assert driver.run(node) == [False]


@pytest.mark.parametrize("shape", [(48,), (2, 5, 48)])
def test_a_product_has_the_bits_of_multiplying(driver, shape):
    x, factors = numbers(2, 5, 48).astype("f4"), numbers(*shape, seed=1).astype("f4")
    sources = floats(driver, x.swapaxes(0, 1), swap_rows=True), floats(driver, factors)
    node = driver.tensor(Type.F32, x.shape, op=Op.MUL, sources=sources)
    assert driver.run(node, threads=4) == [True]
    np.testing.assert_array_equal(driver.read(node), x * factors)


def test_a_function_may_overwrite_its_input(driver):
    source = floats(driver, x := numbers(3, 80))
    node = driver.tensor(
        Type.F32, x.shape, op=Op.UNARY, params=(TANH,), sources=(source,), view=(source, 0)
    )
    assert driver.run(node) == [True]
    np.testing.assert_allclose(driver.read(source), np.tanh(x), rtol=1e-4)


def test_other_activations_are_left(driver):
    def node(op, function, size=16, kind=Type.F32, **options):
        sources = [driver.tensor(kind, (2, size))] * (2 if op == Op.GLU else 1)
        return driver.tensor(kind, (2, size), op=op, params=(function,), sources=sources, **options)

    left = [
        node(Op.UNARY, RELU),
        node(Op.UNARY, GEGLU),
        node(Op.GLU, REGLU),
        node(Op.GLU, TANH),
        node(Op.UNARY, TANH, size=20),
        node(Op.UNARY, TANH, kind=Type.F16),
        node(Op.UNARY, TANH, buffer="CUDA_Host"),
    ]
    assert driver.run(*left, node(Op.UNARY, TANH)) == [False] * len(left) + [True]
