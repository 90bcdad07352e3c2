"""The experts' multiplication absorbs the nodes around it, and gives what they would apart."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Op
from tests.native.kernels.problems import floats
from tests.native.kernels.test_activation import SWIGLU
from tests.native.kernels.test_experts import Mixture, routed

EXPERTS, ROWS = 6, 80


def mixture_of(tokens, **options):
    ids = routed(tokens, EXPERTS, 3)
    ids[0, 1] = -1
    return Mixture(Type.Q4_K, EXPERTS, ids, **{"rows": ROWS} | options)


def over(driver, op, node, *sources, in_place=True, **options):
    view = (node, 0) if in_place else None
    return driver.tensor(
        Type.F32, node.shape, op=op, sources=[node, *sources], view=view, **options
    )


@pytest.mark.parametrize("tokens", [1, 9, 140])
@pytest.mark.parametrize(("biased", "weighted"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("copy", [1 << 30, 0])
def test_biases_and_weights_take_no_pass_of_their_own(driver, tokens, biased, weighted, copy):
    driver.allow_packing(1 << 30, experts=copy if driver.reads_from_file else 1 << 30)
    mixture, rng = mixture_of(tokens), np.random.default_rng(0)
    biases = rng.standard_normal((EXPERTS, ROWS), "f4")
    factors = rng.standard_normal((tokens, 3, 1), "f4")
    expected, nodes = mixture.check(driver), [mixture.node(driver)]
    if biased:
        expected = expected + biases[mixture.ids] * (mixture.ids >= 0)[..., None]
        nodes.append(over(driver, Op.ADD_ID, nodes[-1], floats(driver, biases), mixture.ids_tensor))
    if weighted:
        expected = expected * factors
        nodes.append(over(driver, Op.MUL, nodes[-1], floats(driver, factors)))
    for _ in range(2):  # The second time, it is a reused graph.
        assert all(driver.run(*nodes, threads=3))
        assert driver.passes == 1
        np.testing.assert_array_equal(driver.read(nodes[0]), expected)


@pytest.mark.parametrize("why", ["elsewhere", "other ids", "too few", "odd rows", "weighted"])
def test_other_biases_are_left(driver, why):
    mixture = mixture_of(4, rows=70 if why == "odd rows" else ROWS)
    nodes = [mixture.node(driver)]
    if why == "weighted":
        nodes.append(over(driver, Op.MUL, nodes[0], floats(driver, np.ones((4, 3, 1)))))
    biases = floats(driver, np.ones((EXPERTS - (why == "too few"), mixture.rows)))
    ids = driver.tensor(Type.I32, (4, 3), mixture.ids) if why == "other ids" else mixture.ids_tensor
    nodes.append(over(driver, Op.ADD_ID, nodes[-1], biases, ids, in_place=why != "elsewhere"))
    assert driver.run(*nodes) == [True] * (len(nodes) - 1) + [False]


@pytest.mark.parametrize("shapes", [[(3, 1)], [(4, 3, ROWS)], [(4, 3, 1), (4, 3, 1)]], ids=str)
def test_other_factors_take_their_own_pass(driver, shapes):
    mixture = mixture_of(4)
    expected, nodes = mixture.check(driver), [mixture.node(driver)]
    for seed, shape in enumerate(shapes):
        factors = np.random.default_rng(seed).standard_normal(shape, "f4")
        expected = expected * factors
        nodes.append(over(driver, Op.MUL, nodes[-1], floats(driver, factors)))
    assert all(driver.run(*nodes, threads=1))
    assert driver.passes == 2
    np.testing.assert_array_equal(driver.read(nodes[0]), expected)


def test_factors_that_lie_among_the_results_wait_for_them(driver):
    node = mixture_of(4).node(driver)
    factors = driver.tensor(Type.F32, (4, 3, 1), op=Op.VIEW, sources=[node], view=(node, 0))
    driver.run(node, factors, over(driver, Op.MUL, node, factors), threads=1)
    assert driver.passes == 2


@pytest.mark.parametrize("tokens", [1, 9, 140])
@pytest.mark.parametrize("read", [False, True])
def test_the_results_may_be_where_the_gates_source_was(driver, tokens, read):
    """That goes for an empty slot's zeros too."""
    driver.ignore_accelerators()
    mixture = mixture_of(tokens, shared=False, rows=512)
    both = np.random.default_rng(0).standard_normal((tokens, 3, 512), "f4")
    both[0, 0] *= 3
    mixture.ids[-1, 2] = -1

    def gate(source):
        options = {"op": Op.GLU, "params": [SWIGLU], "sources": [source]}
        return driver.tensor(Type.F32, (tokens, 3, 256), **options)

    apart = mixture.node(driver, alone := gate(floats(driver, both)))
    driver.run(alone)
    driver.run(apart)
    gated = gate(source := floats(driver, both))
    nodes = [gated, mixture.node(driver, gated, view=(source, 0))]
    if read:
        nodes.append(driver.tensor(Type.F32, gated.shape, op=Op.SUB, sources=[gated, gated]))
    driver.run(*nodes, threads=3)
    assert driver.passes == 1
    np.testing.assert_array_equal(driver.read(source), driver.read(apart))
    assert np.array_equal(driver.read(gated), driver.read(alone)) == (read or tokens == 1)
