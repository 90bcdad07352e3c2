"""What the hook takes and leaves, and what it may carry from one node or graph to the next."""

from typing import Any

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Driver, Op
from tests.native.kernels.problems import (
    BFLOAT_ERROR,
    Attention,
    Weights,
    causal,
    exact_inputs,
    product,
)


@pytest.mark.parametrize(
    ("weight_options", "node_options"),
    [
        pytest.param({"buffer": "GPU"}, {"buffer": "GPU"}, id="on a GPU"),
        pytest.param({}, {"buffer": "GPU"}, id="result on a GPU"),
        pytest.param({"buffer": "CUDA_Host"}, {}, id="in memory that a GPU can use"),
        pytest.param({"buffer": "CPU_REPACK"}, {}, id="repacked"),
        pytest.param({"constant": False}, {}, id="not a constant"),
        pytest.param({}, {"accelerated": True}, id="wanted by an accelerator"),
        pytest.param({}, {"computed": False}, id="not to be computed"),
        pytest.param({}, {"params": (0, 1)}, id="with a hint"),
        pytest.param({}, {"params": (0, 0, 0, 10)}, id="wanting float inputs"),
    ],
)
def test_a_matmul_is_left(
    driver: Driver, weight_options: dict[str, Any], node_options: dict[str, Any]
) -> None:
    weights, inputs = Weights(Type.Q8_0, 8, 256), driver.tensor(Type.F32, (2, 256))
    left = product(driver, weights.tensor(driver, **weight_options), inputs, **node_options)
    assert driver.run(left, product(driver, weights.tensor(driver), inputs)) == [False, True]


def test_other_weights_are_left(driver: Driver) -> None:
    """In the last, two heads share each matrix."""
    inputs = driver.tensor(Type.F32, (4, 4, 256))
    nodes = [
        product(driver, driver.tensor(kind, shape, constant=True), inputs)
        for kind, shape in [
            (Type.TQ2_0, (8, 256)),
            (Type.TQ1_0, (8, 256)),
            (Type.Q8_0, (2, 8, 256)),
        ]
    ]
    assert driver.run(*nodes) == [False] * 3


@pytest.mark.parametrize(
    ("rows", "columns", "tokens", "threads"),
    [
        (1100, 768, 300, 1),
        (1100, 2304, 130, 1),
        (40, 768, 600, 1),
        (70, 8192, 280, 2),
        (20, 256, 99, 14),
    ],
)
@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q8_0, Type.F16], ids=lambda kind: kind.name)
def test_a_product_is_cut_by_rows_columns_and_tokens(
    driver: Driver, kind: Type, rows: int, columns: int, tokens: int, threads: int
) -> None:
    weights, inputs = Weights(kind, rows, columns), exact_inputs(tokens, columns)
    node = product(driver, weights.tensor(driver), driver.tensor(Type.F32, inputs.shape, inputs))
    assert driver.run(node, threads=threads) == [True]
    weights.check(driver, inputs, driver.read(node))


def test_a_step_with_no_outputs_is_left(driver: Driver) -> None:
    weights = Weights(Type.Q8_0, 8, 256).tensor(driver)
    assert driver.run(product(driver, weights, driver.tensor(Type.F32, (0, 256)))) == [False]


def test_weights_beyond_the_budget_are_left_in_a_narrow_step(driver: Driver) -> None:
    weights, inputs = Weights(Type.Q8_0, 64, 256), driver.tensor(Type.F32, (1, 256))
    driver.allow_packing(weights.stored.nbytes * 3 // 2)
    nodes = [product(driver, weights.tensor(driver), inputs) for _ in range(2)]
    assert driver.run(*nodes) == driver.run(*nodes) == [True, False]


@pytest.mark.parametrize(
    ("kind", "fewest"), [(Type.Q4_K, 2), (Type.IQ2_S, 3), (Type.F16, 32), (Type.BF16, 64)]
)
def test_the_more_packing_costs_the_more_tokens_it_takes(driver, kind, fewest):
    driver.allow_packing(0)
    weights = Weights(kind, 130, 256).tensor(driver)
    inputs = [driver.tensor(Type.F32, (tokens, 256)) for tokens in (fewest - 1, fewest)]
    assert driver.run(*(product(driver, weights, each) for each in inputs)) == [False, True]


def test_only_codebook_types_need_leave_to_expand(driver):
    driver.allow_packing(1 << 30, expands=False)
    token = driver.tensor(Type.F32, (1, 256))
    nodes = [
        product(driver, Weights(kind, 64, 256).tensor(driver), token)
        for kind in (Type.Q2_K, Type.IQ3_S)
    ]
    assert driver.run(*nodes) == [True, False]


def test_other_attention_is_left(driver: Driver) -> None:
    visible = causal(2, 10)
    plain = Attention(visible)
    biased = plain.sources(driver)
    driver.write(biased[3], plain.mask() - 1)
    computed = plain.sources(driver)
    computed[3] = driver.tensor(Type.F16, visible.shape, plain.mask(), op=Op.ADD)
    left = [
        plain.node(driver, max_bias=8.0),
        plain.node(driver, biased),
        plain.node(driver, computed),
        plain.node(driver, plain.sources(driver, cache_buffer="GPU")),
        Attention(visible, np.zeros((1, 12), int)).node(driver),  # One cell, listed many times.
        Attention(visible, key_size=72).node(driver),  # Few tokens are not worth padding its cells.
        Attention(visible, value_size=592).node(driver),
        Attention(visible, key_type=Type.Q4_1).node(driver),
    ]
    assert driver.run(*left, plain.node(driver)) == [False] * len(left) + [True]


def test_nodes_are_left_while_there_is_no_memory(host_driver: Driver) -> None:
    driver, attention = host_driver, Attention(causal(4, 40))
    weights, inputs = Weights(Type.Q4_K, 8, 256), exact_inputs(3, 256)
    source = driver.tensor(Type.F32, inputs.shape, inputs)
    nodes = attention.node(driver), product(driver, weights.tensor(driver), source)
    driver.allow_new_memory(False)
    assert driver.run(*nodes) == [False, False]
    driver.allow_new_memory(True)
    assert driver.run(*nodes) == [True, True]
    attention.check(driver, nodes[0])
    weights.check(driver, inputs, driver.read(nodes[1]))


@pytest.mark.parametrize("abandoned", [False, True])
@pytest.mark.parametrize("rebuilt", [False, True])
def test_the_next_graph_gets_its_own_mask(driver: Driver, abandoned: bool, rebuilt: bool) -> None:
    before, after = (
        Attention(causal(3, 60), soft_cap=3.0),
        Attention(causal(3, 60, 9), soft_cap=3.0),
    )
    sources = before.sources(driver)
    layers = [before.node(driver, sources) for _ in range(2)]
    (driver.abandon if abandoned else driver.run)(*layers)
    if rebuilt:
        driver.tensor(Type.F16, sources[3].shape, replacing=sources[3])
        layers = [after.node(driver, sources) for _ in range(2)]
    driver.write(sources[3], after.mask())
    assert driver.run(*layers) == [True, True]
    for layer in layers:
        after.check(driver, layer)


def test_layers_may_differ_in_mask_and_heads(driver: Driver) -> None:
    problems = [
        Attention(causal(5, 60)),
        Attention(causal(5, 60, 9)),
        Attention(causal(5, 60), group=1),
    ]
    sources = [problem.sources(driver) for problem in problems]
    sources[2][3] = sources[0][3]
    nodes = [problem.node(driver, own) for problem, own in zip(problems, sources, strict=True)]
    assert driver.run(*nodes) == [True] * 3
    for problem, node in zip(problems, nodes, strict=True):
        problem.check(driver, node)


@pytest.mark.parametrize("name", ["output.weight", "token_embd.weight"])
@pytest.mark.parametrize("kind", [Type.Q6_K, Type.Q4_0], ids=lambda kind: kind.name)
def test_a_wide_step_does_not_round_the_weights_of_logits_to_bytes(
    driver: Driver, name: str, kind: Type
) -> None:
    weights = Weights(kind, 32, 256)
    columns = driver.tensor(Type.F32, (256, 256), np.eye(256, dtype="f4"))
    node = product(driver, weights.tensor(driver, name=name), columns)
    assert driver.run(node) == [True]
    error = BFLOAT_ERROR if driver.has_tiles and kind == Type.Q4_0 else 1e-5
    np.testing.assert_allclose(driver.read(node).T, weights.exact, rtol=error)


@pytest.mark.parametrize("tokens", [1, 8, 100])
@pytest.mark.parametrize("abandoned", [False, True])
def test_matmuls_share_an_input_only_while_it_is_the_same(
    driver: Driver, tokens: int, abandoned: bool
) -> None:
    kinds = [Type.Q4_K, Type.Q6_K, Type.IQ4_XS, Type.Q4_0, *[Type.Q8_0] * 4]
    input_of = [0, 0, 0, 0, 0, 0, 1, 0]
    weights = [Weights(kind, 40, 256, seed) for seed, kind in enumerate(kinds)]
    sources = [driver.tensor(Type.F32, (tokens, 256), op=Op.SUB) for _ in range(2)]
    nodes = [
        product(driver, w.tensor(driver), sources[i])
        for w, i in zip(weights, input_of, strict=True)
    ]
    # The second graph starts with the input and the type that the first ended with.
    for graph, first in enumerate([0, 4]):
        inputs = exact_inputs(2, tokens, 256, seed=graph)
        for source, data in zip(sources, inputs, strict=True):
            driver.write(source, data)
        if abandoned and graph == 0:
            driver.abandon(*sources, *nodes)
            continue
        driver.run(*sources, *nodes[first:])
        for i in range(first, len(nodes)):
            weights[i].check(driver, inputs[input_of[i]], driver.read(nodes[i]))


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q8_0], ids=lambda kind: kind.name)
def test_tasks_that_span_parts_of_the_inputs_leave_no_result_out(driver, kind):
    """Inputs too large to stay cached are cut into parts, which a thread's tasks run across."""
    weights, inputs = Weights(kind, 130, 24576), exact_inputs(260, 24576)
    matrix, source = weights.tensor(driver), driver.tensor(Type.F32, inputs.shape, inputs)
    node = product(driver, matrix, source, data=np.full((260, 130), np.nan, "f4"))
    assert driver.run(node, threads=1) == [True]
    weights.check(driver, inputs, driver.read(node))


def test_a_codebook_with_other_sizes_is_refused(driver):
    assert not driver.read_codebooks(factor=2)
