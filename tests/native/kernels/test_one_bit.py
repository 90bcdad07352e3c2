"""IQ1_S and IQ1_M, which are packed anew in every step."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import ONE_BIT_TYPES
from tests.native.kernels.problems import Weights, exact_inputs, multiply, product, rounds_weights

pytestmark = pytest.mark.parametrize("kind", ONE_BIT_TYPES, ids=lambda kind: kind.name)


@pytest.mark.parametrize("tokens", [3, 8, 13, 130])
def test_products_match_float64(driver, kind, tokens):
    weights, inputs = Weights(kind, 150, 768, tokens), exact_inputs(tokens, 768)
    weights.check(driver, inputs, multiply(driver, weights, inputs, threads=3))


@pytest.mark.parametrize("byte", [None, 0x00, 0xFF])
def test_every_single_weight_is_kept(driver, kind, byte):
    weights = Weights(kind, 300, 256, byte=byte)
    found = multiply(driver, weights, np.eye(256, dtype="f4")).T
    tolerance = 0.01 if rounds_weights(driver, kind, 256) else 1e-6
    np.testing.assert_allclose(found, weights.exact, rtol=tolerance)


def test_a_narrow_step_is_left_whatever_the_budget(driver, kind):
    weights = Weights(kind, 64, 256).tensor(driver)
    inputs = [driver.tensor(Type.F32, (tokens, 256)) for tokens in (3, 2, 1)]
    assert driver.run(*(product(driver, weights, each) for each in inputs)) == [True, False, False]
