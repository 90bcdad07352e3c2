"""The join of a convolution's columns does the work of the nodes after it, where that is safe."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Op
from tests.native.kernels.problems import floats
from tests.native.kernels.test_activation import SILU, swiglu


class Layer:
    """The nodes as llama.cpp makes them, with their answers in float64."""

    def __init__(self, driver, tokens=5, taps=4, channels=48, wider=0, **joined_options):
        rng, self.driver = np.random.default_rng(0), driver
        kept = rng.standard_normal((2, channels, taps - 1), "f4")
        rows = rng.standard_normal((2, tokens, channels + wider), "f4")
        weights = rng.standard_normal((channels, taps), "f4")
        self.columns = np.concatenate([kept, rows[..., :channels].swapaxes(1, 2)], axis=2)
        windows = np.lib.stride_tricks.sliding_window_view(self.columns.astype("f8"), taps, axis=2)
        self.answer = np.einsum("sctk,ck->stc", windows, weights)
        self.kept, self.weights = floats(driver, kept), floats(driver, weights)
        self.fresh = floats(driver, rows, transposed=True, columns=channels)
        self.joined = driver.tensor(
            Type.F32,
            self.columns.shape,
            op=Op.CONCAT,
            sources=(self.kept, self.fresh),
            **joined_options,
        )
        self.cache = driver.tensor(Type.F32, kept.shape)

    def save(self, back=0):
        """The view of the last columns, or of those before them, and its copy."""
        kept = self.cache.shape[-1]
        at = self.columns.shape[-1] - kept - back
        options = {"sources": [self.joined], "view": (self.joined, 4 * at), "columns": kept}
        last = self.driver.tensor(Type.F32, self.columns.shape, op=Op.VIEW, **options)
        options = {"sources": (last, self.cache), "view": (self.cache, 0)}
        self.saved = self.columns[..., at : at + kept]
        return last, self.driver.tensor(Type.F32, self.cache.shape, op=Op.CPY, **options)

    def convolution(self, **options):
        options |= {"op": Op.SSM_CONV, "sources": (self.joined, self.weights)}
        return self.driver.tensor(Type.F32, self.answer.shape, **options)

    def run(self, *nodes, threads=1):
        """Returns whether the joined columns were made."""
        self.driver.write(self.cache, np.zeros(self.cache.shape, "f4"))
        self.driver.run(self.joined, *nodes, threads=threads)
        np.testing.assert_array_equal(self.driver.read(self.cache), self.saved)
        joined = self.driver.read(self.joined)
        if made := not np.isnan(joined).all():
            np.testing.assert_array_equal(joined, self.columns)
        return made


@pytest.mark.parametrize("taps", [3, 4])
@pytest.mark.parametrize(("tokens", "channels"), [(1, 1104), (2, 48), (3, 16), (21, 1104)])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_it_matches_float64_in_one_pass(driver, taps, tokens, channels, threads):
    driver.ignore_accelerators()
    layer = Layer(driver, tokens, taps, channels, wider=24)
    node, save = layer.convolution(), layer.save()
    silu = driver.tensor(
        Type.F32, node.shape, op=Op.UNARY, params=[SILU], sources=[node], view=(node, 0)
    )
    for nodes, answer in (([node], layer.answer), ([node, silu], swiglu(layer.answer, 1))):
        assert not layer.run(*save, *nodes, threads=threads)
        assert driver.passes == 1
        np.testing.assert_allclose(driver.read(node), answer, atol=1e-5)


@pytest.mark.parametrize("readers", [0, 1])
@pytest.mark.parametrize("threads", [1, 3])
def test_its_results_may_replace_the_tokens(driver, threads, readers):
    driver.ignore_accelerators()
    layer = Layer(driver)
    nodes = [*layer.save(), layer.convolution(view=(layer.fresh, 0))]
    nodes += [driver.tensor(Type.F32, (1,), op=Op.SUB, sources=[layer.joined])] * readers
    assert layer.run(*nodes, threads=threads) == bool(readers)
    assert driver.passes == 1
    np.testing.assert_allclose(driver.read(layer.fresh), layer.answer, atol=1e-5)


@pytest.mark.parametrize(
    ("over", "at", "wider"), [("fresh", 0, 16), ("fresh", 16, 16), ("kept", 0, 0)]
)
def test_results_that_would_overwrite_other_inputs_wait_for_the_join(driver, over, at, wider):
    driver.ignore_accelerators()
    layer = Layer(driver, tokens=3, wider=wider)
    memory = getattr(layer, over)
    assert layer.run(*layer.save(), layer.convolution(view=(memory, 4 * at)))
    results = driver.read(memory).ravel()[at : at + layer.answer.size]
    np.testing.assert_allclose(results, layer.answer.ravel(), atol=1e-5)


@pytest.mark.parametrize(
    "why", ["read", "view read", "output", "other device", "other columns", "memory in use"]
)
def test_the_columns_are_joined_if_anything_may_need_them(driver, why):
    if why != "other device":
        driver.ignore_accelerators()
    layer = Layer(driver, output=why == "output")
    (last, save), node = layer.save(back=why == "other columns"), layer.convolution()
    before, after = [], []
    if why == "memory in use":
        ones = floats(driver, np.ones(node.shape))
        before = [
            driver.tensor(Type.F32, node.shape, op=Op.ADD, sources=[ones] * 2, view=(node, 0))
        ]
    if why.endswith("read"):
        source = layer.joined if why == "read" else last
        after = [driver.tensor(Type.F32, (1,), op=Op.SUB, sources=[source])]
    assert layer.run(last, save, *before, node, *after, threads=2)
    np.testing.assert_allclose(driver.read(node), layer.answer, atol=1e-5)
