"""Scores are held to the logprobs of a cold run that is forced to say the same tokens."""

import enum
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llamakv import (
    BlockingEngine,
    ContextOverflowError,
    InvalidRequestError,
    OutputError,
    WorkerError,
)
from tests.engines import ENDLESS, check_cache, forcing, held, random_tokens, until, worker_of
from tests.make_media_reference import CASES
from tests.media import user
from tests.tiny_adapters import write_adapter
from tests.tiny_drafters import LAYOUTS, write_with_drafter
from tests.tiny_models import CHATML, KINDS, TOKENS
from tests.worker.drafting.test_mtp import always_drafting

PROMPT = random_tokens(40)
SHORT = [[65], [66, 67], [66, 67, 68, 69], [70, 71, 72], [70, 71, 73], [66, 67]]
LONG = [random_tokens(110, 1), random_tokens(70, 1) + random_tokens(30, 2)]
ASKED = [{"role": "user", "content": "Is it so?"}]


@pytest.fixture(scope="module")
def engine(tiny_model):
    with BlockingEngine(tiny_model(), n_threads=1) as shared:
        yield shared
        check_cache(shared)


def forced(engine, prompt, tokens, **options):
    options |= {"cache": False, "logprobs": True, "logits_processor": forcing(tokens)}
    return engine.complete(prompt, max_tokens=len(tokens), **options).result().logprobs


def assert_right(engine, prompt, continuations, scores):
    assert [score.token_ids for score in scores] == continuations
    for score in scores:
        expected = [entry.logprob for entry in forced(engine, prompt, score.token_ids)]
        np.testing.assert_allclose([e.logprob for e in score.logprobs], expected, atol=0.03)
        assert score.logprob == pytest.approx(sum(expected), abs=0.3)


def work(engine):
    stats = engine.stats()
    return np.array([stats.steps, stats.decoded_tokens])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS),
        ("gemma3", {"swa_full": False}),
        ("llama", {"n_seq_max": 1}),
        ("qwen35", {"n_seq_max": 1}),
    ],
)
def test_scores_are_right_on_every_kind_of_memory(open_engine, tiny_model, kind, options):
    engine = open_engine(tiny_model(kind), **options)
    scores = engine.score(PROMPT, SHORT + LONG)
    check_cache(engine)
    assert_right(engine, PROMPT, SHORT + LONG, scores)


def test_the_prompt_is_computed_once_and_all_continuations_share_a_step(engine):
    before = work(engine)
    engine.score(PROMPT, SHORT, cache_salt="once")
    assert (work(engine) - before).tolist() == [2, len(PROMPT) + 3 + 2]
    before = work(engine)
    engine.score(PROMPT, [[65], [66]], cache_salt="once")
    assert (work(engine) - before).tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_long_continuations_take_bounded_steps_and_stay_cached(open_engine, tiny_model, kind):
    engine = open_engine(tiny_model(kind))
    engine.score(PROMPT, LONG)
    shared = 70 if kind == "llama" else 0
    assert engine.stats().decoded_tokens == len(PROMPT) + 109 + 99 - shared
    for tokens in LONG:
        usage = engine.complete(PROMPT + tokens, max_tokens=1).result().usage
        assert usage.cached_tokens == usage.prompt_tokens - 1


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_scorers_that_overfill_the_pool_take_turns_beside_a_reply(open_engine, tiny_model, kind):
    engine = open_engine(tiny_model(kind), n_ctx=256, n_seq_max=6)
    cases = [(random_tokens(20, n), [random_tokens(150, n + 9), *SHORT[:3]]) for n in range(4)]
    with ThreadPoolExecutor(4) as threads:
        with held(engine):
            reply = engine.complete(PROMPT, max_tokens=30, **ENDLESS)
            futures = [threads.submit(engine.score, *case) for case in cases]
            until(lambda: len(engine.stats().requests) == 5)
        for case, future in zip(cases, futures, strict=True):
            assert_right(engine, *case, future.result())
    assert len(reply.result().token_ids) == 30


def test_more_continuations_than_sequences_or_rows(engine):
    many = [[32 + n % 90, 32 + n // 90, 50] for n in range(300)]
    scores = engine.score(PROMPT, many)
    assert_right(engine, PROMPT, many[::50], scores[::50])


def test_alternatives_are_those_of_generation(engine):
    [score] = engine.score(PROMPT, [[66, 67]], top_logprobs=3)
    for ours, theirs in zip(
        score.logprobs, forced(engine, PROMPT, [66, 67], top_logprobs=3), strict=True
    ):
        assert [e.token_id for e in ours.top_logprobs] == [e.token_id for e in theirs.top_logprobs]
        assert len(ours.top_logprobs) == 3


def test_messages_are_answered_and_their_continuations_stay_text(engine):
    texts = ["hello", "<|im_end|>"]
    ids = [engine.tokenize(text, add_bos=False, parse_special=False) for text in texts]
    assert_right(engine, engine.tokenize(ASKED), ids, engine.score(ASKED, texts))
    assert engine.score("Hi", texts[1:])[0].token_ids == [TOKENS.index("<|im_end|>")]


def test_reasoning_that_a_template_opens_is_closed_first(open_engine):
    template = CHATML.replace("assistant\\n' }}", "assistant\\n<think>\\n' }}")
    engine = open_engine(chat_template=template)
    closer = engine.tokenize(engine.reply_format.reasoning[1], add_bos=False)
    assert_right(engine, engine.tokenize(ASKED) + closer, [[65]], engine.score(ASKED, ["A"]))


def test_an_empty_prompt_gives_a_whole_texts_perplexity(engine):
    [score] = engine.score("", LONG[:1])
    expected = [entry.logprob for entry in forced(engine, [TOKENS.index("<s>")], LONG[0])]
    assert score.perplexity == pytest.approx(math.exp(-np.mean(expected)), rel=0.01)


def test_labels_share_the_probability_as_their_scores_do(engine):
    labels = ["Yes", "No", "Maybe", "?"]
    weights = np.exp([score.logprob for score in engine.score(ASKED, labels)])
    verdict = engine.classify("Is it so?", labels)
    assert list(verdict.probabilities) == labels
    np.testing.assert_allclose([*verdict.probabilities.values()], weights / weights.sum(), 0.03)
    assert sum(verdict.probabilities.values()) == pytest.approx(1)
    assert verdict.label == labels[weights.argmax()]


def test_a_label_does_not_get_the_probability_of_one_that_goes_on_from_it(engine):
    bias = dict.fromkeys(set(range(len(TOKENS))) - set(range(97, 123)), -math.inf)
    likely = engine.complete([*PROMPT, 65], max_tokens=1, temperature=0, logit_bias=bias).result()
    labels = ["A", "A" + likely.text]
    short, long = (math.exp(score.logprob) for score in engine.score(PROMPT, labels))
    assert engine.classify(PROMPT, labels).probabilities[labels[1]] == pytest.approx(
        long / short, rel=1e-3
    )


def test_map_classifies_rows_and_a_bad_one_fails_alone(engine):
    labels, inputs = ["Yes", "No!!"], [*(f"Row {n}?" for n in range(40)), 7]
    *rows, bad = engine.map(inputs, labels=iter(labels), system="Judge.")
    assert isinstance(bad.error, InvalidRequestError)
    for row in rows[::13]:
        alone = engine.classify(row.input, labels, system="Judge.", cache=False)
        assert row.result.text == row.result.parsed.label == alone.label
        assert row.result.parsed.probabilities == pytest.approx(alone.probabilities, rel=0.05)


@pytest.mark.parametrize(
    ("method", "given", "options", "fault"),
    [
        ("score", "Paris", {}, "Pass a list"),
        ("score", [], {}, "at least one"),
        ("score", [1, 2], {}, "lists of token ids"),
        ("score", ["a", ""], {}, "Continuation 1 has no tokens"),
        ("score", [[10**6]], {}, "outside the vocabulary"),
        ("score", ["a"], {"temperature": 0}, "temperature has no effect"),
        ("score", ["a"], {"system": "Hi"}, "needs the chat template"),
        ("classify", ["a", "a"], {}, "given twice"),
        ("classify", ["a", 1], {}, "A label is 1"),
        ("classify", ["a"], {"thinking": True}, "no reasoning"),
    ],
)
def test_bad_input_is_named(engine, method, given, options, fault):
    with pytest.raises(InvalidRequestError, match=fault):
        getattr(engine, method)("Hi", given, **options)


def test_a_continuation_must_fit_with_the_prompt(engine):
    assert len(engine.score(PROMPT, [LONG[0][:24]], max_context=64)) == 1
    with pytest.raises(ContextOverflowError, match="Score it in parts"):
        engine.score(PROMPT, [LONG[0][:25]], max_context=64)


@pytest.mark.parametrize("continuations", [SHORT, LONG])
def test_a_failed_step_or_a_cancel_leaves_the_cache_true(engine, monkeypatch, continuations):
    context = worker_of(engine).session.loaded.context
    decode, cancel = context.decode, threading.Event()

    def failing(slices):
        logits = decode(slices)
        if slices[0].outputs > 1:
            raise RuntimeError("injected")
        return logits

    monkeypatch.setattr(context, "decode", failing)
    with pytest.raises(WorkerError, match="injected"):
        engine.score(PROMPT, continuations)
    check_cache(engine)
    monkeypatch.setattr(context, "decode", lambda slices: (cancel.set(), decode(slices))[1])
    with pytest.raises(OutputError, match="cancelled"):
        engine.score(PROMPT, continuations + LONG, cancel_event=cancel)
    check_cache(engine)


def test_scorers_with_other_adapters_get_their_own_scores(open_engine, tiny_model, tmp_path):
    engine = open_engine(adapters={"a": write_adapter(tiny_model(), tmp_path / "a.gguf", 0)})
    adapters = [None, "a"]
    with ThreadPoolExecutor(2) as threads, held(engine):
        futures = [threads.submit(engine.score, PROMPT, LONG[:1], adapter=a) for a in adapters]
        until(lambda: len(engine.stats().requests) == 2)
    plain, adapted = (future.result()[0].logprob for future in futures)
    expected = forced(engine, PROMPT, LONG[0], adapter="a")
    assert adapted == pytest.approx(sum(entry.logprob for entry in expected), abs=0.3)
    assert abs(plain - adapted) > 1


def test_a_prompt_may_hold_a_picture(open_engine, pair):
    engine, asked = open_engine(pair("mrope")), user(*CASES["mrope"][1]())
    for score in engine.score(asked, SHORT[2:4]):
        options = {"logprobs": True, "logits_processor": forcing(score.token_ids), "cache": False}
        said = engine.chat(asked, max_tokens=len(score.token_ids), **options).result()
        assert score.logprob == pytest.approx(sum(e.logprob for e in said.logprobs), abs=0.05)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_with_mtp_layers_scores_and_chooses(open_engine, tmp_path, layout):
    engine = open_engine(write_with_drafter(layout, tmp_path), n_batch=64)
    always_drafting(engine)
    assert_right(engine, PROMPT, LONG[:1], engine.score(PROMPT, LONG[:1]))
    schema = {"type": "array", "items": {"enum": ["QJV", "ZKW"]}, "minItems": 3, "maxItems": 3}
    assert len(engine.complete(PROMPT + LONG[0], schema=schema).result().parsed) == 3


@pytest.mark.parametrize("collect", [list, set, iter, lambda members: members])
@pytest.mark.parametrize("base", [str, None])
def test_an_enums_members_stand_for_their_values(engine, collect, base):
    answer = enum.Enum("Answer", {"YES": "Yes", "NO": "No"}, type=base)
    assert set(engine.classify("Is it so?", collect(answer)).probabilities) == {"Yes", "No"}
    rows = engine.map(["Is it so?", "Is it?"], choices=collect(answer), thinking=False)
    assert {row.error or row.result.text for row in rows} <= {"Yes", "No"}


def test_a_prompt_of_the_wrong_type_is_told_all_that_would_do(engine):
    with pytest.raises(InvalidRequestError, match=r"Got dict.* a list of messages"):
        engine.classify({"role": "user", "content": "Is it so?"}, ["Yes", "No"])
