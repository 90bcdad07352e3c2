import numpy as np
import pytest

from tests.native.kernels.problems import (
    ROTATED_TYPES,
    Weights,
    multiply,
    rotated_variance,
    rotates,
    unrotated_variance,
)

pytestmark = [
    pytest.mark.parametrize("kind", ROTATED_TYPES, ids=lambda kind: kind.name),
    pytest.mark.parametrize("tokens", [96, 128]),
]


def test_a_wide_step_adds_only_the_noise_of_rounding(driver, kind, tokens):
    weights = Weights(kind, 64, 512)
    inputs = np.random.default_rng(0).standard_normal((tokens, 512), "f4")
    squares = (multiply(driver, weights, inputs) - inputs @ weights.exact.T) ** 2
    if rotates(driver, kind, tokens, 512):
        assert 0.9 < np.mean(squares / rotated_variance(weights.exact, inputs)) < 1.1
    else:
        assert np.mean(squares / unrotated_variance(driver, weights, inputs)) < 1.3


def test_an_outlier_costs_about_as_much_as_in_a_block_of_32(driver, kind, tokens):
    """Under a scale for 256 inputs, with no rotation, it would cost eight times as much."""
    weights = Weights(kind, 256, 512)
    inputs = np.random.default_rng(0).standard_normal((tokens, 512), "f4")
    inputs[:, 100] = 50
    squares = (multiply(driver, weights, inputs) - inputs @ weights.exact.T) ** 2
    assert squares.mean() < 1.3 * unrotated_variance(driver, weights, inputs).mean()


def test_zeros_give_zeros(driver, kind, tokens):
    weights = Weights(kind, 32, 256)
    inputs = np.random.default_rng(0).standard_normal((tokens, 256), "f4")
    inputs[3] = 0
    weights.stored[5] = 0
    result = multiply(driver, weights, inputs)
    assert np.abs(result[3]).max() == 0
    assert np.abs(result[:, 5]).max() < 1e-30
