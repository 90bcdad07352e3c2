import asyncio
import dataclasses
import math

import pytest

from llamakv import (
    BusyError,
    ContextOverflowError,
    Engine,
    EngineConfig,
    EngineOptions,
    InvalidRequestError,
    ModelError,
    RequestOptions,
)
from llamakv.core.options import Settings
from tests.engines import ENDLESS, held, random_tokens
from tests.tiny_models import KINDS, TOKENS, write_tiny

MOST = 255


def test_the_typed_keywords_are_exactly_the_options():
    assert list(EngineOptions.__annotations__) == list(EngineConfig.model_fields)
    settings = [field.name for field in dataclasses.fields(Settings)]
    assert [*RequestOptions.__annotations__, "now", "tool_sources"] == settings


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"stream": True}, "Iterate the reply"),
        ({"response_format": {}}, "Pass schema="),
        ({"n_ctx": 512}, "is an engine option"),
        ({"temperature": -1}, "temperature -1.*greater than or equal to 0"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": ""}, "stop.*at least 1"),
        ({"stop": ["a", ""]}, "stop.*at least 1"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"logit_bias": {1: math.nan}}, "logit_bias"),
        ({"logit_bias": {-1: 1}}, "logit_bias names token -1"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
    ],
)
def test_a_bad_request_option_is_named_and_the_engine_goes_on(engine, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        engine.chat("Hi", **options).result()
    assert engine.chat("Hi", max_tokens=1).result().token_ids


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_ctxx": 1}, "Did you mean 'n_ctx'"),
        ({"chat_format": "chatml"}, "chat_template="),
        ({"n_ctx": -1}, "n_ctx"),
        ({"config": {"n_ctx": 1}}, "must be an EngineConfig"),
        ({"on_progress": 3}, "on_progress"),
        ({"n_seq_max": 256}, "255"),
        ({"parallel": 4, "n_seq_max": 2}, "parallel is 4 but n_seq_max is 2"),
        ({"temperature": 0}, "request option.*defaults="),
        ({"defaults": {"top_p": 2}}, "top_p"),
        ({"tensor_split": [0, 0]}, "tensor_split"),
    ],
)
def test_a_bad_engine_option_is_named_before_anything_loads(options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Engine("no-such-file.gguf", **options)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([-1], f"-1 .* {len(TOKENS)}"),
        ([len(TOKENS)], f"{len(TOKENS)} is outside"),
        ([1.5], "integers"),
        (None, "NoneType"),
        (b"Hi", "bytes"),
    ],
)
def test_a_bad_prompt_is_named(engine, prompt, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        engine.complete(prompt).result()


@pytest.mark.parametrize(
    ("template", "cause"), [("chatml", "Jinja source"), ("{% if %}", "line 1")]
)
def test_a_bad_chat_template_is_refused_before_the_model_is_looked_for(
    open_engine, template, cause
):
    with pytest.raises(InvalidRequestError, match=cause):
        open_engine("no-such-file.gguf", chat_template=template)


def test_options_that_cannot_apply_are_refused_and_not_ignored(engine):
    with pytest.raises(InvalidRequestError, match="needs the chat template"):
        engine.complete("Hi", system="Rules")
    messages = [{"role": "user", "content": "Hi"}]
    for cause, call in {
        "keeps nothing": lambda: engine.prefill("Hi", cache=False),
        "not to messages": lambda: engine.prefill(messages, add_bos=False),
        "to chat": lambda: engine.complete(messages),
        "plain `def`": lambda: engine.run(asyncio.sleep, 0),
        "threading.Event": lambda: engine.chat("Hi", cancel_event=asyncio.Event()),
    }.items():
        with pytest.raises(InvalidRequestError, match=cause):
            call()
    with pytest.raises(InvalidRequestError, match="Pass one"):
        engine.chat([{"role": "system", "content": "A"}], system="B")


@pytest.mark.parametrize("n_ctx", [100, 256])
def test_prompts_around_n_ctx_are_served_or_refused_with_both_numbers(open_engine, n_ctx):
    engine = open_engine(n_ctx=n_ctx, n_batch=32)
    assert engine.complete(random_tokens(33), max_tokens=1).result().usage.prompt_tokens == 33
    result = engine.complete(random_tokens(n_ctx - 1), **ENDLESS).result()
    assert (result.finish_reason, result.usage.total_tokens) == ("length", n_ctx)
    assert engine.prefill(random_tokens(n_ctx, 1)).result().finish_reason == "stop"
    for count in (n_ctx, n_ctx + 1):
        with pytest.raises(ContextOverflowError, match=f"{count} tokens.*n_ctx is {n_ctx}"):
            engine.complete(random_tokens(count)).result()


def test_a_larger_pool_does_not_stretch_the_models_context(open_engine, tiny_model):
    model = tiny_model(context_length=128)
    with pytest.raises(ContextOverflowError, match="the model's context is 128"):
        open_engine(model, n_ctx=512).prefill(random_tokens(200)).result()
    stretched = open_engine(model, n_ctx=512, rope_freq_scale=0.25)
    assert stretched.prefill(random_tokens(200)).result().usage.prompt_tokens == 200


def test_a_huge_prompt_is_refused_without_being_tokenized(engine):
    def as_history(text):
        return engine.chat([{"role": "assistant", "content": text}])

    for call in (engine.chat, engine.complete, as_history):
        with pytest.raises(ContextOverflowError, match="50,000,000 characters"):
            call("x" * 50_000_000).result()


def test_a_full_queue_refuses_at_once_and_recovers(open_engine):
    engine = open_engine(parallel=1, max_queue=2, defaults={"max_tokens": 2})
    with held(engine):
        replies = [engine.complete("Go") for _ in range(3)]
        with pytest.raises(BusyError, match="max_queue=2"):
            engine.complete("Go")
        replies.pop().cancel()
        replies.append(engine.complete("Go"))
    assert all(reply.result().token_ids for reply in replies)
    assert engine.complete("Go").result().token_ids


@pytest.mark.parametrize("damage", ["missing", "cut", "html"])
def test_a_bad_model_file_is_a_model_error(open_engine, tiny_model, tmp_path, damage):
    path, whole = tmp_path / "bad.gguf", tiny_model().read_bytes()
    if damage != "missing":
        path.write_bytes(whole[:-500] if damage == "cut" else b"<html>Not found</html>")
    with pytest.raises(ModelError, match=r"bad\.gguf"):
        open_engine(path)


def test_llama_cpps_reason_for_refusing_a_model_is_passed_on(open_engine, tmp_path):
    path = write_tiny("llama", tmp_path / "m.gguf", metadata={"llama.feed_forward_length": 96})
    with pytest.raises(ModelError, match="wrong shape") as raised:
        open_engine(path)
    assert raised.value.stage == "load"


def test_a_model_that_does_not_generate_is_refused(open_engine, tmp_path):
    path = write_tiny("llama", tmp_path / "m.gguf", metadata={"llama.attention.causal": False})
    with pytest.raises(ModelError, match="decoder-only"):
        open_engine(path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {"n_batch": 1},
        {"n_ctx": 8, "n_seq_max": MOST},
        {"n_batch": 65536, "n_seq_max": 1},
        {"parallel": MOST, "n_ctx": 0, "n_gpu_layers": -1, "use_mmap": False, "use_mlock": True},
        {"tensor_split": [1, 1], "rope_scaling_type": 2, "yarn_orig_ctx": 512, "n_threads": 3},
    ],
)
def test_extreme_load_options_work(open_engine, tiny_model, kind, options):
    if kind == "gemma3" and MOST in options.values():
        with pytest.raises(ModelError, match="127 sequences"):
            open_engine(tiny_model(kind), **options)
        options = {name: 127 if value == MOST else value for name, value in options.items()}
    engine = open_engine(tiny_model(kind), **options)
    assert len(engine.complete([1, 2, 3], max_tokens=4, **ENDLESS).result().token_ids) == 4


@pytest.mark.parametrize(
    ("trained", "asked", "got"), [(2048, None, 2048), (20480, None, 20480), (20480, 0, 20480)]
)
def test_n_ctx_defaults_to_the_models(open_engine, tiny_model, trained, asked, got):
    assert open_engine(tiny_model(context_length=trained), n_ctx=asked).stats().n_ctx == got


@pytest.mark.parametrize("options", [{"rope_freq_base": 50.0}, {"rope_freq_scale": 0.25}])
def test_rope_options_reach_llama_cpp(open_engine, options):
    def best(engine):
        reply = engine.complete(random_tokens(99), max_tokens=1, logprobs=True, temperature=0)
        return reply.result().logprobs[0].logprob

    assert abs(best(open_engine(**options)) - best(open_engine())) > 0.02
