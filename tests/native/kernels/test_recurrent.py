"""Gated delta nets and the convolution before them, against float64."""

from typing import Any

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Driver, Op, Tensor
from tests.native.kernels.problems import floats


class DeltaNet:
    def __init__(self, sequences: int, tokens: int, heads: int, key_heads: int, size: int) -> None:
        rng = np.random.default_rng(tokens)
        keys = rng.standard_normal((sequences, tokens, key_heads, size), "f4")
        self.inputs = [
            rng.standard_normal(keys.shape, "f4"),
            keys / np.linalg.norm(keys, axis=-1, keepdims=True),
            rng.standard_normal((sequences, tokens, heads, size), "f4"),
            -rng.random((sequences, tokens, heads, 1), "f4"),
            rng.random((sequences, tokens, heads, 1), "f4"),
        ]
        self.states = rng.standard_normal((sequences, heads, size, size), "f4")

    def node(self, driver: Driver, states: Tensor | None = None, **options: Any) -> Tensor:
        sources = [floats(driver, data) for data in self.inputs]
        sources.append(states or floats(driver, self.states))
        shape = (self.inputs[2].size + self.states.size,)
        options = {"params": (1,)} | options
        return driver.tensor(Type.F32, shape, op=Op.GATED_DELTA_NET, sources=sources, **options)

    def answer(self) -> tuple[np.ndarray, np.ndarray]:
        """The outputs and the new states."""
        states, outputs = self.states.astype("f8"), []
        _, heads, size, _ = states.shape
        for query, key, value, log_decay, rate in zip(
            *(data.astype("f8").swapaxes(0, 1) for data in self.inputs), strict=True
        ):
            query, key = (np.tile(x, (1, heads // key.shape[1], 1)) for x in (query, key))
            states = states * np.exp(log_decay)[..., None]
            delta = rate * (value - np.einsum("shji,shi->shj", states, key))
            states = states + delta[..., None] * key[..., None, :]
            outputs.append(np.einsum("shji,shi->shj", states, query) / size**0.5)
        return np.stack(outputs, axis=1), states


@pytest.mark.parametrize(
    "shape",
    [
        *[(1, 1, 2, 2, 128), (3, 1, 4, 2, 16), (2, 5, 2, 1, 128), (1, 20, 2, 1, 48)],
        *[(2, 37, 3, 1, 128), (1, 16, 1, 1, 256), (2, 12, 2, 2, 32)],
    ],
    ids=str,
)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_delta_net_matches_float64(driver: Driver, shape: tuple[int, ...], threads: int) -> None:
    net = DeltaNet(*shape)
    node = net.node(driver)
    assert driver.run(node, threads=threads) == [True]
    expected = np.concatenate([part.ravel() for part in net.answer()])
    np.testing.assert_allclose(driver.read(node), expected, atol=1e-5)


@pytest.mark.parametrize("log_decay", [0, -15, -200])
def test_a_wide_step_holds_for_repeated_keys_and_any_decay(driver: Driver, log_decay: int) -> None:
    net = DeltaNet(1, 40, 2, 2, 64)
    net.inputs[1][:, 1::2] = net.inputs[1][:, :1]
    net.inputs[3] *= -log_decay
    node = net.node(driver)
    assert driver.run(node) == [True]
    expected = np.concatenate([part.ravel() for part in net.answer()])
    np.testing.assert_allclose(driver.read(node), expected, atol=1e-5)


def test_other_delta_nets_are_left(driver: Driver) -> None:
    plain, decays_by_column = DeltaNet(1, 2, 1, 1, 16), DeltaNet(1, 2, 1, 1, 16)
    decays_by_column.inputs[3] = decays_by_column.inputs[3].repeat(16, axis=-1)
    left = [
        plain.node(driver, params=(2,)),
        plain.node(driver, buffer="CUDA_Host"),
        decays_by_column.node(driver),
        DeltaNet(1, 2, 1, 1, 8).node(driver),
    ]
    assert driver.run(*left, plain.node(driver)) == [False] * len(left) + [True]


@pytest.mark.parametrize(("bystanders", "tokens"), [(0, 3), (2, 3), (2, 13)])
def test_states_go_from_row_to_row_and_only_those_in_the_way_are_gathered(
    driver: Driver, bystanders: int, tokens: int
) -> None:
    """Two sequences advance into rows 1 and 2, and any bystanders go to the rows after them."""
    net, count, rng = DeltaNet(2, tokens, 2, 2, 32), 2 + bystanders, np.random.default_rng(0)
    size, shape = net.states[0].size, net.states.shape
    before = rng.standard_normal((7, size), "f4")
    cache, ids = floats(driver, before), driver.tensor(Type.I32, (count,))
    gather = driver.tensor(Type.F32, (count, size), op=Op.GET_ROWS, sources=(cache, ids))
    node = net.node(driver, driver.tensor(Type.F32, shape, op=Op.VIEW, view=(gather, 0)))

    def copy(source: Tensor, at: int, row: int) -> Tensor:
        views = (source, 4 * at), (cache, 4 * row * size)
        sources = [driver.tensor(Type.F32, (2, size), op=Op.VIEW, view=view) for view in views]
        return driver.tensor(Type.F32, (2, size), op=Op.CPY, sources=sources, view=views[1])

    graph = [gather, node, copy(node, net.inputs[2].size, 1)]
    if bystanders:
        graph.insert(1, copy(gather, 2 * size, 3))
    gathered = {(1, 2, 3, 4): [], (0, 0, 3, 6): [], (1, 1, 3, 4): [1], (2, 1, 3, 4): [0, 1]}
    for rows in [*gathered, *map(tuple, rng.integers(7, size=(40, 4)))]:
        driver.write(cache, before)
        driver.write(gather, np.full((count, size), np.nan, "f4"))
        driver.write(ids, np.array(rows[:count], "i4"))
        assert all(driver.run(*graph, threads=3))
        after = before.copy()
        after[1 : 1 + count] = before[list(rows[:count])]
        net.states = after[1:3].reshape(shape)
        outputs, states = net.answer()
        after[1:3] = states.reshape(2, size)
        np.testing.assert_allclose(driver.read(node)[: outputs.size], outputs.ravel(), atol=1e-5)
        np.testing.assert_allclose(driver.read(cache), after, atol=1e-5)
        if rows in gathered:
            assert list(np.flatnonzero(~np.isnan(driver.read(gather)[:, 0]))) == gathered[rows]

    if bystanders:  # Nothing says where they go, so llama.cpp must gather them.
        assert driver.run(gather, *graph[2:]) == [False, True, False]


@pytest.mark.parametrize("taps", [3, 4])
@pytest.mark.parametrize("tokens", [1, 2, 3, 7, 15, 16, 37])
def test_a_convolution_matches_float64(driver: Driver, taps: int, tokens: int) -> None:
    rng, sequences, channels = np.random.default_rng(0), 2, 48
    kept = rng.standard_normal((sequences, channels, taps - 1), "f4")
    fresh = rng.standard_normal((sequences, tokens, channels), "f4")
    weights = rng.standard_normal((channels, taps), "f4")
    columns = np.concatenate([kept, fresh.swapaxes(1, 2)], axis=2)
    sources = floats(driver, kept), floats(driver, fresh, transposed=True)
    joined = driver.tensor(Type.F32, columns.shape, op=Op.CONCAT, sources=sources)
    sources = joined, floats(driver, weights)
    node = driver.tensor(Type.F32, fresh.shape, op=Op.SSM_CONV, sources=sources)
    assert driver.run(joined, node, threads=2) == [True, True]
    np.testing.assert_array_equal(driver.read(joined), columns)
    windows = np.lib.stride_tricks.sliding_window_view(columns.astype("f8"), taps, axis=2)
    expected = np.einsum("sctk,ck->stc", windows, weights)
    np.testing.assert_allclose(driver.read(node), expected, atol=1e-5)

    silu = driver.tensor(
        Type.F32, fresh.shape, op=Op.UNARY, params=(10,), sources=(node,), view=(node, 0)
    )
    assert driver.run(joined, node, silu) == [True] * 3
    np.testing.assert_allclose(driver.read(node), expected / (1 + np.exp(-expected)), atol=1e-5)


@pytest.mark.parametrize("kept", [2, 3])
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_columns_come_from_the_cache_and_the_last_go_back(
    driver: Driver, kept: int, tokens: int, threads: int
) -> None:
    """Two sequences advance. A bystander's row is gathered too."""
    rng, channels, rows = np.random.default_rng(0), 48, [3, 0, 1]
    before = rng.standard_normal((4, channels * kept), "f4")
    fresh = rng.standard_normal((2, tokens, channels), "f4")
    columns = np.concatenate([before[rows[:2]].reshape(2, -1, kept), fresh.swapaxes(1, 2)], axis=2)
    cache, ids = floats(driver, before), driver.tensor(Type.I32, (3,), np.array(rows, "i4"))
    gather = driver.tensor(Type.F32, (3, channels * kept), op=Op.GET_ROWS, sources=(cache, ids))
    old = driver.tensor(Type.F32, (2, channels, kept), op=Op.VIEW, view=(gather, 0))
    sources = old, floats(driver, fresh, transposed=True)
    joined = driver.tensor(Type.F32, columns.shape, op=Op.CONCAT, sources=sources)
    last = driver.tensor(
        Type.F32, columns.shape, op=Op.VIEW, view=(joined, 4 * tokens), columns=kept
    )
    place = driver.tensor(Type.F32, (2, channels * kept), op=Op.VIEW, view=(cache, 0))
    save = driver.tensor(Type.F32, place.shape, op=Op.CPY, sources=(last, place), view=(cache, 0))
    for _ in range(2):  # llama.cpp uses a graph again.
        driver.write(cache, before)
        assert driver.run(gather, joined, save, threads=threads) == [True] * 3
        np.testing.assert_array_equal(driver.read(gather), before[rows])
        np.testing.assert_array_equal(driver.read(joined), columns)
        after = np.concatenate([columns[..., tokens:].reshape(2, -1), before[2:]])
        np.testing.assert_array_equal(driver.read(cache), after)


def test_a_gather_of_other_rows_than_the_columns_is_left(driver: Driver) -> None:
    cache, ids = floats(driver, np.ones((2, 96), "f4")), driver.tensor(Type.I32, (1,))
    gather = driver.tensor(Type.F32, (1, 96), op=Op.GET_ROWS, sources=(cache, ids))
    old = driver.tensor(Type.F32, (1, 16, 3), op=Op.VIEW, view=(gather, 0))
    sources = old, floats(driver, np.ones((1, 1, 16), "f4"), transposed=True)
    joined = driver.tensor(Type.F32, (1, 16, 4), op=Op.CONCAT, sources=sources)
    assert driver.run(gather, joined) == [False, True]
