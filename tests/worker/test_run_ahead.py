"""Several steps in one native call, on the real llama.cpp."""

import functools
import itertools
from types import SimpleNamespace

import pytest

from llamakv import EngineClosedError
from llamakv.native import run_ahead as native
from llamakv.native.sequences import first_position
from llamakv.output.sampler import Sampler
from llamakv.worker.scheduling import busy_host
from llamakv.worker.scheduling.priorities import LOW_PRIORITY_PERIOD
from tests.engines import assert_like_cold, held, random_tokens, running_ahead, worker_of
from tests.prompt.test_chat import QWEN3, real_template
from tests.tiny_drafters import LAYOUTS, write_with_drafter
from tests.tiny_models import SLIDING_WINDOW

VARIED = {"temperature": 1, "seed": 3, "ignore_eos": True}
WINDOWS_ALONE = {"swa_full": False, "n_ctx": 2048, "n_batch": 16, "n_seq_max": 4}


@pytest.fixture(params=["llama", "gemma3", "gemma3 with windows alone", "mamba", "qwen35"])
def open_kind(request, open_engine, tiny_model):
    kind, *alone = request.param.split()
    options = WINDOWS_ALONE if alone else {}
    return functools.partial(open_engine, tiny_model(kind), speculation=False, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "ignore_eos": True},
        {**VARIED, "top_logprobs": 2},
        {"temperature": 1, "seed": 5, "logit_bias": dict.fromkeys(range(97, 123), 2)},
    ],
)
def test_running_ahead_changes_neither_the_reply_nor_the_work(open_kind, options):
    def answer(engine):
        reply = engine.complete("Once", max_tokens=60, **options)
        result, stats = reply.result(), engine.stats()
        logprobs = [each.logprob for each in result.logprobs or ()]
        return reply.token_ids, logprobs, stats.steps, stats.decoded_tokens

    tokens, logprobs, *work = answer(open_kind())
    drawn = running_ahead(engine := open_kind())
    assert answer(engine) == (tokens, pytest.approx(logprobs, abs=1e-3), *work)
    assert sum(map(len, drawn)) > 0.6 * len(tokens)


@pytest.mark.parametrize(("computing", "is_held_up"), [(0.030, False), (0.025, True)])
def test_waiting_for_a_gpu_is_not_taken_for_waiting_for_the_gil(computing, is_held_up):
    sizes = SimpleNamespace(micro_batch=512)
    gpu = SimpleNamespace(on_gpu=True, native_seconds=computing, sizes=sizes, use_threads=None)
    host = busy_host.BusyHost(gpu, None, lambda: True)
    for _ in range(5):
        host.prepare(1)
        host.learn(1, 1, 0.030)
    assert host._run_ahead.is_held_up == is_held_up


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_gpus_way_to_take_a_step_gives_the_same_reply(open_engine, monkeypatch, is_compiled):
    def answer(engine):
        return engine.complete("Once", max_tokens=20, **VARIED).result().token_ids

    expected, engine = answer(open_engine()), open_engine()
    worker_of(engine).session.loaded.context.on_gpu = True
    if not is_compiled:
        monkeypatch.setattr(native, "_compiled", lambda _: None)
    assert answer(engine) == expected
    assert 0 < engine.stats().decode_seconds < engine.stats().busy_seconds


def test_a_first_token_is_not_held_back_by_a_run(open_engine):
    drawn = running_ahead(engine := open_engine(speculation=False))
    for prompt in [1], [2]:  # The first finds out that steps are held up.
        drawn.clear()
        engine.complete(prompt, max_tokens=10, **VARIED).result()
    assert list(map(len, drawn)) == [8]


def test_a_reply_does_not_run_ahead_of_one_that_waits_for_its_turn(open_engine):
    drawn = running_ahead(engine := open_engine(speculation=False))
    with held(engine):
        behind = engine.complete([2], max_tokens=3, priority=-1, repeat_penalty=1.1, **VARIED)
        ahead = engine.complete([1], max_tokens=300, **VARIED)
    assert len(behind.result().token_ids) == 3
    ahead.result()
    assert 150 < sum(map(len, drawn)) < 300 - 2 * LOW_PRIORITY_PERIOD


def test_running_ahead_stops_when_its_time_is_up(open_engine, monkeypatch):
    def answer(engine):
        return engine.complete("Once", max_tokens=20, **VARIED).result().text

    monkeypatch.setattr(busy_host, "BURST_SECONDS", 0)
    drawn = running_ahead(engine := open_engine(speculation=False))
    assert answer(engine) == answer(open_engine(speculation=False))
    assert drawn
    assert not any(drawn)


def test_running_ahead_stops_at_the_end_of_a_reply(open_kind):
    drawn = running_ahead(engine := open_kind())
    end = engine.tokenize("<|im_end|>")[0]
    replies = [
        engine.complete([n], max_tokens=500, temperature=1, seed=n, logit_bias={end: 4}).result()
        for n in range(5)
    ]
    assert {reply.finish_reason for reply in replies} == {"stop"}
    assert drawn
    assert engine.stats().decoded_tokens == sum(r.usage.completion_tokens for r in replies)


def test_cells_that_left_the_window_while_running_ahead_are_kept(open_engine, tiny_model):
    """llama.cpp would give their places to the second prompt, which meets them on its way."""
    engine = open_engine(tiny_model("gemma3"), n_ctx=256, speculation=False)
    drawn = running_ahead(engine)
    engine.prefill(random_tokens(50), cache_salt="first").result()
    said = engine.complete([1], max_tokens=100, **VARIED).result().token_ids
    engine.reset(cache_salt="first")
    engine.prefill(random_tokens(100)).result()
    prompt = [1, *said[:40], 3]
    result = engine.complete(prompt, max_tokens=5, logprobs=True, **VARIED).result()
    assert any(drawn)
    assert result.usage.cached_tokens == 41
    assert_like_cold(engine, prompt, result)


def test_windows_alone_grow_no_further_than_in_a_step(open_engine, tiny_model):
    engine = open_engine(tiny_model("gemma3"), speculation=False, **WINDOWS_ALONE)
    drawn, memory = running_ahead(engine), worker_of(engine).session.loaded.context.memory
    engine.complete([1], max_tokens=150, **VARIED).result()
    assert max(map(len, drawn)) == 15
    held = engine.run(lambda: memory.length(0) - first_position(memory._memory, 0))
    assert SLIDING_WINDOW <= held <= SLIDING_WINDOW * 5 // 4 + 16


def test_no_checkpoint_is_evicted_for_tokens_that_never_come(open_engine, tiny_model):
    engine = open_engine(tiny_model("qwen35"), n_ctx=256, speculation=False)
    drawn, pool = running_ahead(engine), worker_of(engine).session.stepper._scheduler.pool
    options = {"temperature": 0, "ignore_eos": True, "cache_salt": "other"}
    engine.prefill(random_tokens(pool.capacity - 20)).result()
    bias = dict.fromkeys(range(128, 256), -100)
    said = engine.complete([1], max_tokens=8, logit_bias=bias, **options).result().text
    engine.reset(cache_salt="other")
    drawn.clear()
    engine.complete([1], max_tokens=99, logit_bias=bias, stop=said[-3:], **options).result()
    assert drawn
    assert pool.used_cells > pool.capacity - 20


def test_closing_while_it_runs_ahead_is_no_failure(open_engine, caplog):
    def closing(*arguments):
        worker.stop()
        return run_ahead(*arguments)

    running_ahead(engine := open_engine(speculation=False))
    context = (worker := worker_of(engine)).session.loaded.context
    run_ahead, context.run_ahead = context.run_ahead, closing
    with pytest.raises(EngineClosedError):
        engine.complete("Once", max_tokens=40, **VARIED).result()
    assert "failed" not in caplog.text


def test_an_error_among_the_drawn_tokens_fails_only_its_request(open_kind, monkeypatch):
    def failing(*arguments):
        if next(calls) == 9:
            raise MemoryError
        return sample(*arguments)

    calls, sample = itertools.count(), Sampler.sample
    monkeypatch.setattr(Sampler, "sample", failing)
    drawn = running_ahead(engine := open_kind())
    with pytest.raises(MemoryError):
        engine.complete("Once", max_tokens=40, **VARIED).result()
    assert len(drawn[0]) > 10
    result = engine.complete("Once", max_tokens=20, logprobs=True, **VARIED).result()
    assert_like_cold(engine, "Once", result)


@pytest.mark.parametrize(
    ("options", "likely"),
    [
        ({"stop": ["ab", "\n\n"]}, {"a": 3, "b": 3, "\n": 3}),
        ({"stop": ["é", "<s>"]}, {"é": 2, "<s>": 1}),
        ({"thinking": False}, {"<think>": 2}),
        ({"thinking_budget": 20}, {"<think>": 9}),
        ({"thinking_budget": 20, "regex": "x+y"}, {"<think>": 7, "<|im_end|>": 3}),
        ({"tools": [{"name": "f"}], "tool_choice": "none"}, {"<tool_call>": 2}),
        ({"tools": [{"name": "f"}]}, {"<tool_call>": 3, "\n": 3}),
    ],
)
def test_it_pauses_where_a_stop_or_a_section_may_begin(open_kind, options, likely):
    def answers(engine):
        bias = dict.fromkeys(range(128, 256), -100)  # Most of those are part of a character.
        bias |= {token: more for text, more in likely.items() for token in engine.tokenize(text)}
        chat = functools.partial(engine.chat, max_tokens=60, temperature=1, logit_bias=bias)
        results = [chat(str(n), seed=n, **options).result() for n in range(5)]
        stats = engine.stats()
        return [result.token_ids for result in results], stats.steps, stats.decoded_tokens

    template = real_template(QWEN3)
    drawn = running_ahead(engine := open_kind(chat_template=template))
    assert answers(engine) == answers(open_kind(chat_template=template))
    assert sum(map(len, drawn)) > 20


@pytest.mark.parametrize(
    "options", [{"repeat_penalty": 1.2}, {"regex": "[a-z]{40}"}, {"stop": ["\ufffd" * 99]}]
)
def test_a_reply_whose_text_changes_each_draw_does_not_run_ahead(open_engine, options):
    drawn = running_ahead(engine := open_engine(speculation=False))
    ends = {} if "regex" in options else {"ignore_eos": True}
    assert engine.complete("Once", max_tokens=30, **options, **ends).result().text
    assert not drawn


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_drafter_that_reads_hidden_states_sees_every_step(open_engine, tmp_path, layout):
    """llama.cpp holds only the last step's."""
    drawn = running_ahead(engine := open_engine(write_with_drafter(layout, tmp_path)))
    assert len(engine.complete("Once", max_tokens=60, **VARIED).result().token_ids) == 60
    assert not drawn
