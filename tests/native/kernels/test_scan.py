"""Mamba-2's recurrence, against float64."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Op
from tests.native.kernels.problems import floats


class Scan:
    def __init__(self, sequences, tokens, heads, groups, rows, size):
        rng = np.random.default_rng(tokens)
        self.cache = rng.standard_normal((7, heads, rows, size), "f4")
        self.inputs = [
            rng.standard_normal((sequences, tokens, heads, rows), "f4"),
            rng.choice([-30, -2, -1, 0, 1, 25], (sequences, tokens, heads)).astype("f4"),
            -rng.random((heads, 1), "f4"),
            *rng.standard_normal((2, sequences, tokens, groups, size), "f4") / size**0.5,
        ]

    def node(self, driver, cache, ids, **options):
        sources = [cache, *(floats(driver, data) for data in self.inputs), ids]
        shape = (self.inputs[0].size + len(self.inputs[0]) * self.cache[0].size,)
        return driver.tensor(
            Type.F32, shape, op=Op.SSM_SCAN, sources=sources, **{"params": (1,)} | options
        )

    def answer(self, ids):
        """The outputs and the new states."""
        xs, dts, rates, keys, queries = (data.astype("f8") for data in self.inputs)
        keys, queries = (x.repeat(xs.shape[2] // x.shape[2], axis=2) for x in (keys, queries))
        states, outputs = self.cache[list(ids)].astype("f8"), []
        for t in range(xs.shape[1]):
            step = np.logaddexp(0, dts[:, t, :, None])
            added = np.einsum("shr,shn->shrn", step * xs[:, t], keys[:, t])
            states = states * np.exp(step * rates)[..., None] + added
            outputs.append(np.einsum("shrn,shn->shr", states, queries[:, t]))
        return np.stack(outputs, axis=1), states


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 2, 1, 64, 128),
        (3, 1, 4, 2, 4, 16),
        (2, 5, 6, 3, 80, 128),
        (2, 37, 3, 1, 12, 256),
        (1, 16, 1, 1, 256, 48),
    ],
    ids=str,
)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_scan_matches_float64(driver, shape, threads):
    scan, ids = Scan(*shape), np.array([5, 0, 5][: shape[0]], "i4")
    node = scan.node(driver, floats(driver, scan.cache), driver.tensor(Type.I32, ids.shape, ids))
    assert driver.run(node, threads=threads) == [True]
    expected = np.concatenate([part.ravel() for part in scan.answer(ids)])
    np.testing.assert_allclose(driver.read(node), expected, atol=2e-5, rtol=1e-5)


def test_other_scans_are_left(driver):
    def node(rows=4, size=16, decays=1, **options):
        scan = Scan(1, 2, 1, 1, rows, size)
        scan.inputs[2] = scan.inputs[2].repeat(decays, axis=1)
        ids = driver.tensor(Type.I32, (1,), np.zeros(1, "i4"))
        return scan.node(driver, floats(driver, scan.cache), ids, **options)

    left = [
        node(params=(2,)),
        node(buffer="CUDA_Host"),
        node(decays=16),
        node(size=8),
        node(rows=1),
        node(rows=260),
    ]
    assert driver.run(*left, node()) == [False] * len(left) + [True]


@pytest.mark.parametrize("bystanders", [0, 2])
def test_states_go_from_row_to_row_unless_one_is_in_the_way(driver, bystanders):
    """Two sequences advance into rows 1 and 2, and any bystanders go to the rows after them."""
    scan, count, rng = Scan(2, 3, 2, 1, 8, 32), 2 + bystanders, np.random.default_rng(0)
    size, cache, ids = (
        scan.cache[0].size,
        floats(driver, scan.cache),
        driver.tensor(Type.I32, (count,)),
    )
    own, tail = (
        driver.tensor(Type.I32, (n,), op=Op.VIEW, view=(ids, at))
        for n, at in ((2, 0), (count - 1, 4))
    )
    node = scan.node(driver, cache, own)
    rows = driver.tensor(Type.F32, (7, size), op=Op.VIEW, view=(cache, 0))
    gather = driver.tensor(Type.F32, (count - 1, size), op=Op.GET_ROWS, sources=(rows, tail))

    def copy(source, at, row, states):
        views = (source, 4 * at), (cache, 4 * row * size)
        sources = [driver.tensor(Type.F32, (states, size), op=Op.VIEW, view=view) for view in views]
        return driver.tensor(Type.F32, (states, size), op=Op.CPY, sources=sources, view=views[1])

    graph = node, gather, copy(gather, size, 3, bystanders), copy(node, scan.inputs[0].size, 1, 2)
    direct = {(1, 2, 3, 4): True, (0, 0, 3, 6): True, (1, 1, 3, 4): False, (2, 1, 3, 4): False}
    direct[1, 5, 2, 4] = not bystanders
    for picked in [*direct, *map(tuple, rng.integers(7, size=(40, 4)))]:
        driver.write(cache, scan.cache)
        driver.write(ids, np.array(picked[:count], "i4"))
        taken = driver.run(*graph, threads=3)
        skipped = direct.get(picked, taken[1])
        assert taken == [True, skipped, skipped or not bystanders, skipped]
        (outputs, states), after = scan.answer(picked[:2]), scan.cache.copy()
        if taken[1]:
            after[1 : 1 + count] = [*states, *scan.cache[list(picked[2:count])]]
        expected = np.append(outputs, [] if taken[1] else states)
        np.testing.assert_allclose(
            driver.read(node)[: expected.size], expected, atol=2e-5, rtol=1e-5
        )
        np.testing.assert_allclose(driver.read(cache), after, atol=2e-5, rtol=1e-5)
