import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Driver, Op, Tensor
from tests.native.kernels.problems import (
    WEIGHT_TYPES,
    Weights,
    check_product,
    exact_inputs,
    multiply,
)

ROWS, COLUMNS = 70, 256


class Mixture:
    """`ids` is [token, slot]. A token has one input for all its slots, or one for each."""

    def __init__(self, kind, experts, ids, *, shared=True, rows=ROWS, columns=COLUMNS):
        self.experts, self.ids = experts, ids.astype("i4")
        self.weights = Weights(kind, experts * rows, columns)
        self.rows, self.columns = rows, columns
        each = 1 if shared else ids.shape[1]
        self.inputs = exact_inputs(len(ids), each, columns + -columns % 256)[..., :columns]

    def node(self, driver: Driver, inputs: Tensor | None = None, **options) -> Tensor:
        shape = (self.experts, self.rows, self.columns)
        self.ids_tensor = driver.tensor(Type.I32, self.ids.shape, self.ids)
        sources = [
            driver.tensor(self.weights.kind, shape, self.weights.stored, constant=True),
            inputs or driver.tensor(Type.F32, self.inputs.shape, self.inputs),
            self.ids_tensor,
        ]
        options |= {"op": Op.MUL_MAT_ID, "sources": sources}
        return driver.tensor(Type.F32, (*self.ids.shape, self.rows), **options)

    def check(self, driver: Driver, threads: int = 2) -> np.ndarray:
        node = self.node(driver)
        assert driver.run(node, threads=threads) == [True]
        result = driver.read(node)
        inputs = np.broadcast_to(self.inputs, (*self.ids.shape, self.columns))
        for expert, matrix in enumerate(np.split(self.weights.exact, self.experts)):
            picks = self.ids == expert
            check_product(
                driver,
                self.weights.kind,
                matrix,
                inputs[picks],
                result[picks],
                may_rotate=not driver.has_tiles,
            )
        assert not result[self.ids < 0].any()
        return result


def routed(tokens: int, experts: int, used: int, seed: int = 0) -> np.ndarray:
    """Uneven, so that one step has experts with many tokens, with few and with none."""
    scores = np.random.default_rng(seed).gumbel(size=(tokens, experts)) - np.arange(experts)
    return np.argsort(-scores)[:, :used]


@pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)
def test_every_type_matches_float64(driver: Driver, kind: Type) -> None:
    Mixture(kind, 9, routed(130, 9, 2)).check(driver)


@pytest.mark.parametrize("shared", [True, False])
def test_generated_routes_match_float64(driver: Driver, shared: bool) -> None:
    for seed, (tokens, experts, used) in enumerate(
        [(1, 16, 4), (2, 3, 3), (8, 30, 8), (300, 6, 2)]
    ):
        ids = routed(tokens, experts, used, seed)
        Mixture(Type.Q4_K, experts, ids, shared=shared).check(driver, threads=[1, 2, 3, 7][seed])


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q4_K], ids=lambda kind: kind.name)
def test_each_part_of_a_busy_experts_tokens_is_multiplied_as_a_step_of_its_size(driver, kind):
    mixture = Mixture(kind, 1, np.zeros((130, 1)))
    mixture.inputs = np.random.default_rng(0).standard_normal(mixture.inputs.shape, "f4")
    node = mixture.node(driver)
    assert driver.run(node) == [True]
    half = multiply(driver, mixture.weights, mixture.inputs[:65, 0])
    np.testing.assert_array_equal(driver.read(node)[:65, 0], half)


def test_an_empty_slot_gets_zeros(driver: Driver) -> None:
    Mixture(Type.Q8_0, 4, np.array([[0, -1], [-1, 3], [-1, -1]])).check(driver)
    Mixture(Type.Q8_0, 4, np.array([[-1, -1]])).check(driver)


def test_in_a_wide_step_neither_threads_nor_a_copy_change_a_bit(driver: Driver) -> None:
    mixture = Mixture(Type.Q4_K, 8, routed(90, 8, 2))
    expected = mixture.check(driver, threads=1)
    np.testing.assert_array_equal(mixture.check(driver, threads=5), expected)
    driver.allow_packing(1 << 30, experts=0)
    np.testing.assert_array_equal(mixture.check(driver), expected)


@pytest.mark.parametrize("kind", [Type.Q5_0, Type.Q4_K, Type.F16], ids=lambda kind: kind.name)
@pytest.mark.parametrize(("slices", "tokens"), [(1, 1), (3, 2), (1, 30), (2, 70)])
def test_each_head_has_a_matrix_of_its_own(driver, kind, slices, tokens):
    """Those are not experts, so they get a copy even if the experts do not."""
    driver.allow_packing(1 << 30, experts=0)
    heads = 5
    weights = Weights(kind, heads * ROWS, COLUMNS)
    inputs = exact_inputs(slices, tokens, heads, COLUMNS)
    sources = [
        driver.tensor(kind, (heads, ROWS, COLUMNS), weights.stored, constant=True),
        driver.tensor(Type.F32, inputs.shape, inputs, swap_rows=True),
    ]
    node = driver.tensor(Type.F32, (slices, heads, tokens, ROWS), op=Op.MUL_MAT, sources=sources)
    assert driver.run(node, threads=3) == [True]
    result = driver.read(node)
    for head, matrix in enumerate(np.split(weights.exact, heads)):
        own = inputs[:, :, head], result[:, head]
        check_product(driver, kind, matrix, *own, may_rotate=not driver.has_tiles)
