"""In the last layer, only the tokens that are picked for logits are computed."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Op
from tests.native.kernels.problems import (
    Attention,
    Weights,
    causal,
    exact_inputs,
    forks,
    mixed,
    product,
)

WEIGHTS = Weights(Type.Q4_K, 256, 256)


@pytest.fixture
def alone(driver):
    driver.ignore_accelerators()
    return driver


def picking(driver, rows, picks):
    sources = rows, driver.tensor(Type.I32, (len(picks),), np.array(picks, "i4"))
    return driver.tensor(Type.F32, (len(picks), rows.shape[-1]), op=Op.GET_ROWS, sources=sources)


def computed_inputs(driver, tokens):
    inputs = exact_inputs(tokens, 256)
    return inputs, driver.tensor(Type.F32, inputs.shape, inputs, op=Op.SUB)


def computed_tokens(driver, node, tokens=None):
    """The others are zeros, so that no later node meets a NaN."""
    results = driver.read(node).reshape(tokens or node.shape[0], -1)
    assert np.isfinite(results).all()
    return np.flatnonzero(results.any(axis=1)).tolist()


@pytest.mark.parametrize(
    "picks", [[], [199], [0, 7], [3, 4, 90], list(range(1, 200, 5)), list(range(1, 200))], ids=len
)
@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q4_0, Type.F16], ids=lambda kind: kind.name)
def test_a_product_has_only_the_picked_tokens(alone, kind, picks):
    weights, (inputs, source) = Weights(kind, 70, 256), computed_inputs(alone, 200)
    node = product(alone, weights.tensor(alone), source)
    alone.run(source, node, picking(alone, node, picks), threads=3)
    assert computed_tokens(alone, node) == picks
    weights.check(alone, inputs[picks], alone.read(node)[picks])


@pytest.mark.parametrize("picks", [[2, 2], [3, 1], [-1, 2], [1, 9]], ids=str)
def test_picks_that_are_not_tokens_in_order_prune_nothing(alone, picks):
    inputs, source = computed_inputs(alone, 9)
    node = product(alone, WEIGHTS.tensor(alone), source)
    alone.run(source, node, picking(alone, node, picks))
    WEIGHTS.check(alone, inputs, alone.read(node))


@pytest.mark.parametrize("why", ["read before", "read after", "viewed", "output", "other device"])
def test_a_result_that_may_be_read_elsewhere_is_whole(driver, why):
    if why != "other device":
        driver.ignore_accelerators()
    inputs, source = computed_inputs(driver, 9)
    node = product(driver, WEIGHTS.tensor(driver), source, output=why == "output")
    view = driver.tensor(Type.F32, (2, 256), op=Op.VIEW, sources=[node], view=(node, 0))
    reader = driver.tensor(
        Type.F32, (2, 256), op=Op.SUB, sources=[source, view if why == "viewed" else node]
    )
    picked = picking(driver, node, [4])
    after = {"read before": [reader, picked], "read after": [picked, reader]}
    after["viewed"] = [picked, view, reader]
    driver.run(source, node, *after.get(why, [picked]))
    WEIGHTS.check(driver, inputs, driver.read(node))


@pytest.mark.parametrize(
    ("between", "expected"),
    [({"op": Op.RMS_NORM, "params": [1e-5]}, [4]), ({"op": Op.SUB}, list(range(9)))],
    ids=["a norm", "an op that is not known"],
)
def test_pruning_passes_only_nodes_that_keep_tokens_apart(alone, between, expected):
    _, source = computed_inputs(alone, 9)
    first = product(alone, WEIGHTS.tensor(alone), source)
    second = alone.tensor(Type.F32, first.shape, sources=[first], **between)
    alone.run(source, first, second, picking(alone, second, [4]))
    assert computed_tokens(alone, first) == expected


def test_a_view_that_mixes_tokens_stops_it(alone):
    _, source = computed_inputs(alone, 8)
    first = product(alone, WEIGHTS.tensor(alone), source)
    swapped = alone.tensor(
        Type.F32, (2, 4, 256), op=Op.VIEW, sources=[first], view=(first, 0), swap_rows=True
    )
    norm = alone.tensor(Type.F32, (8, 256), op=Op.RMS_NORM, sources=[swapped], params=[1e-5])
    alone.run(source, first, swapped, norm, picking(alone, norm, [1]))
    assert computed_tokens(alone, first) == list(range(8))


@pytest.mark.parametrize("place", range(3))
def test_products_that_share_the_pruned_ones_inputs_are_whole(alone, place):
    inputs, source = computed_inputs(alone, 20)
    nodes = [product(alone, WEIGHTS.tensor(alone), source) for _ in range(3)]
    alone.run(source, *nodes, picking(alone, nodes[place], [5, 6, 19]))
    pruned = nodes.pop(place)
    assert computed_tokens(alone, pruned) == [5, 6, 19]
    WEIGHTS.check(alone, inputs[[5, 6, 19]], alone.read(pruned)[[5, 6, 19]])
    for node in nodes:
        WEIGHTS.check(alone, inputs, alone.read(node))


@pytest.mark.parametrize("abandoned", [False, True])
def test_a_reused_graph_follows_its_new_picks(alone, abandoned):
    _, source = computed_inputs(alone, 9)
    node = product(alone, WEIGHTS.tensor(alone), source)
    picks = alone.tensor(Type.I32, (2,), np.array([0, 1], "i4"))
    picked = alone.tensor(Type.F32, (2, 256), op=Op.GET_ROWS, sources=(node, picks))
    (alone.abandon if abandoned else alone.run)(source, node, picked)
    alone.write(picks, np.array([3, 8], "i4"))
    alone.run(source, node, picked)
    assert computed_tokens(alone, node) == [3, 8]


@pytest.mark.parametrize("every", [2, 3, 1000])
@pytest.mark.parametrize(
    "cells",
    [
        (causal(150, 40),),
        (causal(6, 50).repeat(3, axis=0),),
        forks(40, [3, 9, 1, 30]),
        mixed([(70, 10), (1, 90), (5, 0)]),
    ],
    ids=["one sequence", "a cache each", "forks", "mixed"],
)
def test_attention_and_its_queries_have_only_the_picked_tokens(alone, cells, every):
    attention = Attention(*cells, group=2)
    tokens = attention.visible[..., 0].size
    picks = list(range(tokens - 1, -1, -every))[::-1]
    _, source = computed_inputs(alone, tokens)
    weights = Weights(Type.Q8_0, 256, 256).tensor(alone)
    queries = product(alone, weights, source)
    sources = attention.sources(alone)
    sources[0] = alone.tensor(
        Type.F32, attention.queries.shape, op=Op.VIEW, view=(queries, 0), swap_rows=True
    )
    attention.scale /= 4  # These queries are longer than the problem's own.
    node = attention.node(alone, sources)
    heads = alone.tensor(Type.F32, (tokens, 256), op=Op.VIEW, sources=[node], view=(node, 0))
    mixed_heads = product(alone, weights, heads)
    alone.run(source, queries, node, heads, mixed_heads, picking(alone, mixed_heads, picks))
    for each in (queries, node, mixed_heads):
        assert computed_tokens(alone, each, tokens) == picks
    attention.queries = alone.read(queries).reshape(attention.queries.shape)
    errors = (alone.read(node) - attention.answer()).reshape(tokens, -1)[picks]
    assert np.abs(errors).max() < (0.03 if alone.has_tiles else 0.004)


def test_attention_is_whole_where_the_picked_rows_are_not_its_tokens(alone):
    attention = Attention(causal(8, 20), group=2)
    node = attention.node(alone)
    merged = alone.tensor(Type.F32, (4, 512), op=Op.VIEW, sources=[node], view=(node, 0))
    norm = alone.tensor(Type.F32, (4, 512), op=Op.RMS_NORM, sources=[merged], params=[1e-5])
    alone.run(node, merged, norm, picking(alone, norm, [3]))
    attention.check(alone, node)
