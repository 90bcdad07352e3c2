"""The options that go through to llama.cpp."""

import ctypes
import logging
import re

import pytest

from llamakv import EngineConfig, InvalidRequestError, ModelError
from llamakv.core.config import make_config
from llamakv.native import devices, thread_pool
from llamakv.native.context_params import context_params
from llamakv.native.library import lib
from llamakv.native.model_params import model_params
from llamakv.native.sizes import Sizes
from tests.engines import ENDLESS, assert_like_cold, forcing, random_tokens, worker_of

PROMPT, REPLY = random_tokens(300), random_tokens(8, seed=1)


def logprobs(engine):
    result = engine.complete(PROMPT, max_tokens=8, logprobs=True, logits_processor=forcing(REPLY))
    return [entry.logprob for entry in result.result().logprobs]


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize("options", [{"flash_attn": False}, {"n_ubatch": 100}])
def test_the_way_of_computing_changes_no_answer(open_engine, tiny_model, kind, options):
    engine = open_engine(tiny_model(kind), **options)
    assert logprobs(engine) == pytest.approx(logprobs(open_engine(tiny_model(kind))), abs=0.02)
    edited = [*PROMPT[:150], 40, 41]
    assert_like_cold(
        engine, edited, engine.complete(edited, max_tokens=4, logprobs=True, **ENDLESS).result()
    )


def test_llama_cpp_gets_the_options():
    config = EngineConfig(flash_attn=True, main_gpu=1)
    params = context_params(config, Sizes(4096, 2048, 48, 8, 1, n_ubatch=256), window=0)
    assert (params.n_batch, params.n_ubatch) == (2048, 256)
    assert params.flash_attn_type == lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
    alone, by_row = model_params(config, -1), model_params(EngineConfig(split_mode=2), -1)
    assert (alone.main_gpu, alone.split_mode) == (1, lib.LLAMA_SPLIT_MODE_NONE)
    assert by_row.split_mode == lib.LLAMA_SPLIT_MODE_ROW
    assert (alone.devices, alone.tensor_buft_overrides) == (None, None)
    assert ctypes.c_void_p.from_address(model_params(config, 0).devices).value is None


def test_llama_cpp_keeps_just_the_chosen_experts_on_the_cpu(tiny_model, caplog):
    def overridden(*blocks):
        caplog.clear()
        params = model_params(EngineConfig(), -1, blocks)
        lib.llama_model_free(lib.llama_model_load_from_file(bytes(tiny_model("experts")), params))
        return set(re.findall(r"tensor (\S+) .* overridden to CPU", caplog.text))

    caplog.set_level(logging.DEBUG, "llamakv")
    assert overridden(0, 3) == {f"blk.0.ffn_{name}_exps.weight" for name in ("up", "gate", "down")}
    assert overridden(10) == set()


def test_an_override_is_as_if_the_header_said_so(open_engine, tiny_model):
    values = {"llama.rope.freq_base": 50.0, "llama.context_length": 1024}
    engine = open_engine(kv_overrides=values)
    written = open_engine(tiny_model(metadata=tuple(values.items())))
    assert engine.stats().n_ctx == 1024
    assert logprobs(engine) == pytest.approx(logprobs(written), abs=1e-4)
    assert logprobs(written) != pytest.approx(logprobs(open_engine()), abs=0.1)


@pytest.mark.parametrize(
    "options", [{"flash_attn": False}, {"kv_overrides": {"llama.rope.freq_base": 50.0}}]
)
def test_stored_cells_serve_only_the_options_that_shaped_them(open_engine, tmp_path, options):
    def cached(**options):
        engine = open_engine(cache_dir=tmp_path, trial_run=False, **options)
        count = engine.complete(PROMPT, max_tokens=1).result().usage.cached_tokens
        engine.close()
        return count

    assert (cached(), cached(**options), cached(**options) > 0) == (0, 0, True)


@pytest.mark.parametrize("values", [{"llama.rope.frq_base": 5.0}, {"llama.rope.freq_base": 5}])
def test_an_override_that_llama_cpp_passes_over_is_refused(open_engine, values):
    with pytest.raises(ModelError, match="Check the key, and the value's type"):
        open_engine(kv_overrides=values, trial_run=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_overrides": ["a=1"]}, "takes keys and values"),
        ({"kv_overrides": {"k" * 128: 1}}, "127 bytes"),
        ({"kv_overrides": {"": 1}}, "127 bytes"),
        ({"kv_overrides": {"a": "é" * 64}}, "127 bytes"),
        ({"kv_overrides": {"a": 1 << 40}}, "32 bits"),
        ({"kv_overrides": {"a": [1]}}, "boolean"),
        ({"flash_attn": False, "kv_type": "q8_0"}, "needs flash attention"),
        ({"split_mode": 7}, "split_mode"),
    ],
)
def test_a_bad_option_is_refused_before_the_load(options, message):
    with pytest.raises(InvalidRequestError, match=message):
        make_config(None, options)


def test_a_build_without_openmp_gets_a_thread_pool(open_engine, monkeypatch):
    def pool_of(engine):
        return worker_of(engine).session.loaded.context._thread_pool

    expected = logprobs(open_engine())
    features = [name for name in devices.cpu_features() if name != "OPENMP"]
    monkeypatch.setattr(thread_pool.devices, "cpu_features", lambda: features)
    engine = open_engine(n_threads=2)
    assert pool_of(engine) is not None
    assert logprobs(engine) == pytest.approx(expected, abs=0.02)
    features.append("OPENMP")
    assert pool_of(open_engine(n_threads=2)) is None
