"""Nodes in a convoy or a prelude give what they would give one by one."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Op
from tests.native.kernels.problems import Weights, floats, product
from tests.native.kernels.test_activation import SWIGLU, TANH

SIZE = 256
WEIGHTS = Weights(Type.Q4_K, SIZE, SIZE)
ONE_PANEL = Weights(Type.Q4_K, 4, SIZE)


def node_of(driver, kind, source, other):
    """`n`, `a`, `t`, `g` and `p` are small, `M` is large, `x` is llama.cpp's and `0` is empty."""
    of = {
        "n": {"op": Op.RMS_NORM, "sources": [source], "params": [0.25]},
        "a": {"op": Op.ADD, "sources": [source, other]},
        "t": {"op": Op.UNARY, "sources": [source], "params": [TANH]},
        "g": {"op": Op.GLU, "sources": [source, other], "params": [SWIGLU]},
        "x": {"op": Op.SUB, "sources": [source, other]},
    }
    if kind in "Mp":
        return product(driver, (WEIGHTS if kind == "M" else ONE_PANEL).tensor(driver), source)
    if kind == "0":
        return driver.tensor(Type.F32, (0, SIZE), op=Op.SUB)
    return driver.tensor(Type.F32, source.shape, **of[kind])


def graph_of(driver, kinds, tokens=1):
    rows = np.random.default_rng(0).standard_normal((2, tokens, SIZE))
    source, other = (floats(driver, each) for each in rows)
    nodes = []
    for kind in kinds:
        nodes.append(node_of(driver, kind, source, other))
        source = source if kind in "x0p" else nodes[-1]
    return nodes


def check(driver, kinds, tokens, threads):
    """Returns the passes that all threads shared, and the convoys. One thread has no preludes."""
    apart, together = graph_of(driver, kinds, tokens), graph_of(driver, kinds, tokens)
    for node in apart:
        driver.run(node, threads=1)
    for _ in range(2):  # llama.cpp uses a graph again.
        driver.run(*together, threads=threads)
        for i, (ours, expected) in enumerate(zip(together, apart, strict=True)):
            # The driver runs none of llama.cpp's nodes, and a product may not keep its gate.
            if kinds[i] != "x" and kinds[i : i + 2] != "gM":
                np.testing.assert_array_equal(driver.read(ours), driver.read(expected), kinds)
                driver.write(ours, np.full(ours.shape, np.nan, "f4"))
    return driver.shared_passes, driver.convoys


@pytest.mark.parametrize(
    ("kinds", "shared", "convoys"),
    [
        ("MantM", 2, 1),
        ("MMMgM", 4, 1),
        ("nanM", 2, 1),  # The first is running before any prelude is formed.
        ("Mant", 1, 1),
        ("MxMM", 3, 2),
        ("ManxtnM", 2, 2),
        ("MxanxM", 2, 3),
        ("Ma0n00M", 2, 1),
        ("MnpptM", 2, 1),
    ],
)
@pytest.mark.parametrize("threads", [2, 14])
def test_a_narrow_convoy_lasts_until_a_node_of_llama_cpps(driver, kinds, shared, convoys, threads):
    assert check(driver, kinds, 1, threads) == (shared, convoys)


def test_one_thread_has_no_convoys(driver):
    assert check(driver, "MantM", 1, threads=1) == (0, 5)


def test_a_step_can_be_aborted_after_each_wide_product(driver):
    assert check(driver, "MantMM", 40, threads=2) == (6, 3)


def test_a_long_narrow_step_can_be_aborted_on_its_way(driver):
    assert check(driver, "Mn" * 65, 16, threads=2)[1] == 2


def test_a_step_can_be_aborted_after_each_product_that_packs_its_weights(driver):
    nodes = graph_of(driver, "MnMM")
    for convoys in 3, 1:
        driver.run(*nodes)
        assert driver.convoys == convoys


@pytest.mark.parametrize("tokens", [1, 2, 5])
def test_any_order_of_nodes_gives_the_same_bits(driver, tokens):
    driver.ignore_accelerators()
    rng = np.random.default_rng(tokens)
    for _ in range(5):
        check(driver, "".join(rng.choice([*"natgpMMx0"], 12)), tokens, threads=3)


def test_the_nodes_of_an_abandoned_graph_join_no_prelude(driver):
    abandoned, later = graph_of(driver, "Man"), graph_of(driver, "tnM")
    driver.abandon(*later, *abandoned)
    driver.run(*later)
    assert (driver.passes, driver.shared_passes) == (3, 2)
    assert np.isfinite(driver.read(later[-1])).all()
    assert all(np.isnan(driver.read(node)).all() for node in abandoned)
