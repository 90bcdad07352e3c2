"""Kernels prefetch and batch in one way on AMD's CPUs, and in another on the rest."""

import platform

import numpy as np
import pytest

from tests.native.kernels.problems import WEIGHT_TYPES, Attention, Weights, causal, multiply

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="The driver cannot pose."
)


@pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)
def test_a_product_has_the_same_bits_on_either(host_driver, kind):
    """The widest need more than one chunk of the weights."""
    for tokens, columns in [*((n, 512) for n in (*range(1, 11), 20, 67, 100, 131)), (97, 8448)]:
        weights, results = Weights(kind, 70, columns), []
        inputs = np.random.default_rng(0).standard_normal((tokens, columns), "f4")
        for amd in (False, True):
            host_driver.pose_as(amd=amd)
            results.append(multiply(host_driver, weights, inputs))
        assert np.isfinite(results[0]).all()
        np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("amd", [False, True])
def test_attention_holds_on_either(host_driver, tokens, amd):
    host_driver.pose_as(amd=amd)
    problem = Attention(causal(tokens, 200))
    node = problem.node(host_driver)
    assert host_driver.run(node) == [True]
    problem.check(host_driver, node)
