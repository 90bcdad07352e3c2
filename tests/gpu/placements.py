"""Every placement of a model answers as the CPU does. `python -m benchmarks.gpu` runs these."""

import os
from dataclasses import replace

import numpy as np
import pytest

from llamakv import BlockingEngine
from llamakv.worker.loading import load
from llamakv.worker.loading.sizing import plan_for
from tests.engines import ENDLESS, assert_like_cold
from tests.tiny_models import KINDS, write_tiny

_PROMPT = np.random.default_rng(0).integers(32, 256, 300).tolist()
_HAS_GPU = os.environ.get("LLAMAKV_PRESET") != "cpu"
_TOLERANCE = 0.1  # A GPU adds some products up as halves. A wrong cache is off by more than 1.


def _answer(path, **options):
    """The logprobs of a forced reply, and the layers on the GPU."""

    def force(ids, logits):
        return np.where(np.arange(len(logits)) == _PROMPT[len(ids) % 100], logits, -np.inf)

    with BlockingEngine(path, n_threads=2, **options) as engine:
        result = engine.complete(
            _PROMPT, max_tokens=8, logprobs=True, logits_processor=force
        ).result()
        return [entry.logprob for entry in result.logprobs or ()], engine.stats().n_gpu_layers


@pytest.mark.parametrize("kind", [*KINDS, "experts"])
def test_all_or_some_layers_on_the_gpu(kind, tmp_path):
    path = write_tiny(kind, tmp_path / "tiny.gguf")
    expected, _ = _answer(path, n_gpu_layers=0)
    assert np.ptp(expected) > 1
    for options in ({}, {"n_ubatch": 128}, {"n_gpu_layers": 2}, {"flash_attn": False}):
        logprobs, layers = _answer(path, **options)
        assert (layers > 0) == _HAS_GPU
        assert logprobs == pytest.approx(expected, abs=_TOLERANCE), options


def test_experts_in_ram(tmp_path, monkeypatch):
    def with_experts_in_ram(estimator):
        return replace(plan_for(estimator), cpu_experts=(0,))

    path = write_tiny("experts", tmp_path / "tiny.gguf")
    expected, _ = _answer(path, n_gpu_layers=0)
    monkeypatch.setattr(load, "plan_for", with_experts_in_ram)
    assert _answer(path)[0] == pytest.approx(expected, abs=_TOLERANCE)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layers", [(0, -1), (-1, 0), (2, -1)], ids=str)
def test_what_one_placement_stored_serves_another(kind, layers, tmp_path):
    path = write_tiny(kind, tmp_path / "tiny.gguf")
    options = {"n_threads": 2, "cache_dir": tmp_path / "cache"}
    with BlockingEngine(path, n_gpu_layers=layers[0], **options) as engine:
        engine.prefill(_PROMPT).result()
    with BlockingEngine(path, n_gpu_layers=layers[1], **options) as engine:
        prompt = [*_PROMPT, 40, 41]
        result = engine.complete(prompt, max_tokens=8, logprobs=True, **ENDLESS).result()
        assert result.usage.cached_tokens == len(_PROMPT)
        assert_like_cold(engine, prompt, result, _TOLERANCE)
