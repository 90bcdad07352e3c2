"""A multiplication computes the gate before it, and gives what the two would give apart."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Op
from tests.native.kernels.problems import Weights, floats, product
from tests.native.kernels.test_activation import GEGLU, SWIGLU
from tests.native.kernels.test_pruning import picking

WEIGHTS = Weights(Type.Q4_K, 256, 256)


def gate(driver, tokens, function=SWIGLU, **options):
    both = np.random.default_rng(0).standard_normal((tokens, 512))
    source = floats(driver, both)
    options |= {"op": Op.GLU, "params": [function], "sources": [source]}
    return source, driver.tensor(Type.F32, (tokens, 256), **options)


def apart(driver, tokens, function=SWIGLU):
    _, gated = gate(driver, tokens, function)
    node = product(driver, WEIGHTS.tensor(driver), gated)
    driver.run(gated)
    driver.run(node)
    return driver.read(gated), driver.read(node)


@pytest.mark.parametrize(("tokens", "passes"), [(1, 2), (2, 2), (3, 1), (20, 1), (130, 1)])
@pytest.mark.parametrize(("function", "threads"), [(SWIGLU, 5), (GEGLU, 2)])
def test_the_result_may_be_where_the_gates_source_was(driver, tokens, passes, function, threads):
    driver.ignore_accelerators()
    _, expected = apart(driver, tokens, function)
    source, gated = gate(driver, tokens, function)
    node = product(driver, WEIGHTS.tensor(driver), gated, view=(source, 0))
    for _ in range(2):  # The second time, it is a reused graph.
        driver.write(source, driver.read(gate(driver, tokens)[0]))
        driver.run(gated, node, threads=threads)
        assert driver.passes == passes
        np.testing.assert_array_equal(
            driver.read(source).ravel()[: expected.size], expected.ravel()
        )


@pytest.mark.parametrize("why", ["read", "viewed", "output", "other device"])
def test_a_gate_that_may_be_read_elsewhere_is_whole(driver, why):
    if why != "other device":
        driver.ignore_accelerators()
    rows, expected = apart(driver, 9)
    _, gated = gate(driver, 9, output=why == "output")
    node = product(driver, WEIGHTS.tensor(driver), gated)
    after = {
        "read": [driver.tensor(Type.F32, (9, 256), op=Op.SUB, sources=[node, gated])],
        "viewed": [driver.tensor(Type.F32, (256,), op=Op.VIEW, sources=[gated], view=(gated, 0))],
    }
    driver.run(gated, node, *after.get(why, []))
    np.testing.assert_array_equal(driver.read(gated), rows)
    np.testing.assert_array_equal(driver.read(node), expected)


def test_a_pruned_product_leaves_its_gate_whole_for_an_adapter(driver):
    driver.ignore_accelerators()
    _, expected = apart(driver, 9)
    _, gated = gate(driver, 9)
    pruned, other = (product(driver, WEIGHTS.tensor(driver), gated) for _ in range(2))
    driver.run(gated, pruned, other, picking(driver, pruned, [4]))
    np.testing.assert_array_equal(driver.read(other), expected)
    np.testing.assert_array_equal(driver.read(pruned), expected * (np.arange(9) == 4)[:, None])
