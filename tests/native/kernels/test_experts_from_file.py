"""Experts with no packed copy. Those that have few tokens are read as they lie in the file."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import CODEBOOK_TYPES
from tests.native.kernels.problems import FLOAT_TYPES, WEIGHT_TYPES, Weights, block_of
from tests.native.kernels.test_experts import Mixture, routed

every_type = pytest.mark.parametrize(
    "kind",
    [kind for kind in WEIGHT_TYPES if kind not in (*CODEBOOK_TYPES, *FLOAT_TYPES)],
    ids=lambda kind: kind.name,
)


@pytest.fixture
def reader(driver):
    """On NEON a narrow step is left to llama.cpp, so there these tests get a copy."""
    if driver.reads_from_file:
        driver.allow_packing(1 << 30, experts=0)
    return driver


def result_of(driver, mixture, threads=2):
    node = mixture.node(driver)
    assert driver.run(node, threads=threads) == [True]
    return driver.read(node)


@every_type
def test_generated_shapes_match_float64(reader, kind):
    """Rows end inside a span and after a chunk. The last step needs all three multipliers."""
    rng, block = np.random.default_rng(int(kind)), block_of(kind)
    cases = [(1, 5, 3), (1, 3, 2304 // block), (3, 6, 2880 // block), (9, 7, 1), (70, 24, 2)]
    for seed, (tokens, experts, blocks) in enumerate(cases):
        sizes = {"rows": int(rng.integers(1, 70)), "columns": blocks * block}
        mixture = Mixture(kind, experts, routed(tokens, experts, 2, seed), shared=seed % 2, **sizes)
        mixture.check(reader, threads=[1, 2, 3, 5, 2][seed])


@every_type
@pytest.mark.parametrize("byte", [None, 0x00, 0x7F, 0x80, 0xFF])
def test_inputs_are_rounded_to_the_nearest_step_and_do_not_saturate(driver, kind, byte):
    driver.allow_packing(1 << 30, experts=0)
    patterns = [[1], [-1], [1, -1], [1, 0], np.random.default_rng(0).standard_normal(256)]
    mixture = Mixture(kind, 9, np.arange(5)[:, None], rows=8)
    mixture.weights = Weights(kind, 9 * 8, 256, byte=byte)
    mixture.inputs = np.array([[np.resize(pattern, 256)] for pattern in patterns], "f4")
    node = mixture.node(driver)
    assert driver.run(node) == [driver.reads_from_file]
    matrices = np.split(mixture.weights.exact, 9)
    for token in range(5 if driver.reads_from_file else 0):
        row, matrix = mixture.inputs[token, 0], matrices[token]
        wider = 2 if driver.has_paired_runs else 1
        steps = np.abs(row).reshape(-1, 32).max(axis=1).repeat(32) * wider / 127
        error = driver.read(node)[token, 0] - matrix @ row
        typical = np.sqrt(matrix**2 @ steps**2 / 12)
        # Equal inputs round alike, so their errors add up.
        most = 4 * typical if token == 4 else np.abs(matrix) @ steps * 0.51
        assert np.all(np.abs(error) <= most + 1e-4)


def test_a_result_depends_on_neither_the_threads_nor_a_second_token(reader):
    mixture = Mixture(Type.Q5_K, 4, np.array([[0, 1], [1, 2]]), columns=512)
    mixture.inputs = np.random.default_rng(0).standard_normal(mixture.inputs.shape, "f4")
    both = result_of(reader, mixture, threads=5)
    mixture.ids, mixture.inputs = mixture.ids[:1], mixture.inputs[:1]
    np.testing.assert_array_equal(result_of(reader, mixture, threads=1), both[:1])


@pytest.mark.parametrize(("kind", "fewest"), [(Type.IQ2_S, 9), (Type.Q4_K, 5)])
def test_other_types_and_neon_are_left_until_packing_pays(driver, kind, fewest):
    driver.allow_packing(1 << 30, experts=0)
    fewer = Mixture(kind, 8, routed(fewest - 1, 8, 2)).node(driver)
    assert driver.run(fewer) == [kind == Type.Q4_K and driver.reads_from_file]
    Mixture(kind, 8, routed(fewest, 8, 2)).check(driver)


def test_experts_get_a_copy_while_the_budget_lasts(driver):
    """A codebook type shows which did: with no copy, its narrow step is left."""
    driver.allow_packing(1 << 30, experts=2 * 8 * 96 * 118)
    nodes = [Mixture(Type.IQ2_S, 8, routed(1, 8, 2)).node(driver) for _ in range(3)]
    assert driver.run(*nodes) == [True, True, False]
