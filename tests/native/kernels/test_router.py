import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.problems import Weights, floats, product

NAME = "blk.3.ffn_gate_inp.weight"


def scores(driver, weights, inputs, threads=2):
    node = product(driver, weights.tensor(driver, name=NAME), floats(driver, inputs))
    assert driver.run(node, threads=threads) == [True]
    return driver.read(node)


@pytest.mark.parametrize(("experts", "columns"), [(1, 64), (6, 16), (32, 2880), (131, 80)])
@pytest.mark.parametrize("tokens", [1, 2, 7, 13, 50, 140])
def test_scores_match_float64(driver, experts, columns, tokens):
    weights = Weights(Type.F32, experts, columns)
    inputs = np.random.default_rng(0).standard_normal((tokens, columns), "f4")
    weights.check(driver, inputs, scores(driver, weights, inputs, threads=1 + tokens % 5))


def test_a_tokens_scores_depend_on_neither_its_batch_nor_the_threads(driver):
    """A last bit could otherwise choose another expert."""
    weights = Weights(Type.F32, 30, 256)
    inputs = np.random.default_rng(0).standard_normal((100, 256), "f4")
    together = scores(driver, weights, inputs, threads=3)
    for count in (1, 2, 5, 31):
        fewer = scores(driver, weights, inputs[-count:], threads=count % 4)
        np.testing.assert_array_equal(fewer, together[-count:])


def test_other_matrices_are_left(driver):
    def node(columns=64, **options):
        matrix = Weights(Type.F32, 8, columns).tensor(driver, **{"name": NAME} | options)
        return product(driver, matrix, floats(driver, np.ones((2, columns))))

    left = [node(72), node(name="blk.3.ffn_up.weight"), node(constant=False)]
    assert driver.run(*left, node()) == [False] * len(left) + [True]
