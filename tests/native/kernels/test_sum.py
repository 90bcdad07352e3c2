import itertools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Op
from tests.native.kernels.problems import floats

SHAPE = (3, 5, 144)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "f4")


def add(driver, left, right, shape=SHAPE, **options):
    return driver.tensor(Type.F32, shape, op=Op.ADD, sources=(left, right), **options)


@pytest.mark.parametrize("count", [2, 3, 9, 16, 17, 20])
@pytest.mark.parametrize("threads", [1, 4])
def test_a_chain_of_additions_gives_the_bits_of_adding_in_turn(driver, count, threads):
    """Terms are whole, one row for all, or strided."""
    terms = [noise(*(SHAPE[2:] if n % 3 == 1 else SHAPE), seed=n) for n in range(count)]
    tensors = [
        floats(driver, term.swapaxes(0, 1), swap_rows=True) if n % 3 == 2 else floats(driver, term)
        for n, term in enumerate(terms)
    ]
    nodes = [add(driver, *tensors[:2])]
    for tensor in tensors[2:]:
        nodes.append(add(driver, nodes[-1], tensor, view=(nodes[0], 0)))
    for _ in range(2):  # llama.cpp uses a graph again.
        assert all(driver.run(*nodes, threads=threads))
        assert driver.passes == 1 + (count > 16)
        np.testing.assert_array_equal(driver.read(nodes[0]), [*itertools.accumulate(terms)][-1])


def test_a_sum_is_there_for_whatever_needs_it(driver):
    a, b, c = (noise(*SHAPE, seed=n) for n in range(3))
    first = add(driver, floats(driver, a), floats(driver, b))
    apart = add(driver, first, floats(driver, c))
    # Its term is computed after the first sum, and then it is its own term.
    over = add(driver, first, apart, view=(first, 0))
    doubled = add(driver, over, over, view=(first, 0))
    assert all(driver.run(first, apart, over, doubled))
    np.testing.assert_array_equal(driver.read(apart), a + b + c)
    np.testing.assert_array_equal(driver.read(first), 2 * (a + b + (a + b + c)))


def test_a_residual_follows_a_norms_bias(driver):
    rows, residual, (weights, bias) = noise(*SHAPE), noise(*SHAPE, seed=1), noise(2, SHAPE[2])
    norm = driver.tensor(Type.F32, SHAPE, op=Op.RMS_NORM, sources=(floats(driver, rows),))
    weighted = driver.tensor(
        Type.F32, SHAPE, op=Op.MUL, sources=(norm, floats(driver, weights)), view=(norm, 0)
    )
    shifted = add(driver, weighted, floats(driver, bias), view=(norm, 0))
    assert all(
        driver.run(
            norm, weighted, shifted, add(driver, shifted, floats(driver, residual), view=(norm, 0))
        )
    )
    normal = rows / np.sqrt(np.mean(rows**2, axis=-1, keepdims=True))
    np.testing.assert_allclose(driver.read(norm), normal * weights + bias + residual, atol=1e-5)


def test_other_additions_are_left(driver):
    def node(shape, other, kind=Type.F32, **options):
        return add(
            driver, driver.tensor(Type.F32, shape), driver.tensor(kind, other), shape, **options
        )

    left = [
        node(SHAPE, SHAPE[1:]),
        node(SHAPE, (3, 5, 1)),
        node(SHAPE, SHAPE, Type.F16),
        node((100, 24), (100, 24)),
        node(SHAPE, SHAPE, buffer="CUDA_Host"),
    ]
    assert driver.run(*left, node(SHAPE, SHAPE)) == [False] * len(left) + [True]
