import json
import threading
from pathlib import Path

import anyio
import numpy as np
import pytest

from llamakv import (
    BlockingEngine,
    BusyError,
    ContextOverflowError,
    Engine,
    EngineClosedError,
    InvalidRequestError,
    ModelError,
    WorkerError,
)
from llamakv.core.embedding import POOLS_PROMPT_KEY, PROMPT_KEY
from llamakv.native.embedding import EmbeddingContext
from llamakv.worker.embedder import EmbeddingJob
from tests.engines import ENDLESS, assert_like_cold, held, random_tokens, until, worker_of
from tests.tiny_models import KINDS, write_tiny

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
REFERENCE = json.loads((Path(__file__).parents[1] / "models/embedding_reference.json").read_text())
TEXTS, IDS, VECTORS = ([e[key] for e in REFERENCE["texts"]] for key in ("text", "ids", "vector"))


@pytest.fixture(scope="module")
def minilm():
    with BlockingEngine(MINILM, n_threads=1) as engine:
        yield engine


@pytest.fixture
def slices(monkeypatch):
    """The tokens in each slice. `slices.after` is called after each, on the worker."""

    class Slices(list):
        def after(self):
            pass

    seen, compute = Slices(), EmbeddingContext.hidden_states

    def counting(context, runs):
        rows = compute(context, runs)
        seen.append(len(rows))
        seen.after()
        return rows

    monkeypatch.setattr(EmbeddingContext, "hidden_states", counting)
    return seen


def with_budget(engine, tokens):
    budget = worker_of(engine).session.embedder.budget
    budget.shared = budget.lone = lambda: tokens
    return engine


def test_minilm_matches_sentence_transformers(minilm):
    result = minilm.embed(TEXTS)
    assert (result.vectors.shape, result.vectors.dtype) == ((len(TEXTS), 384), np.float32)
    assert result.usage.prompt_tokens == sum(map(len, IDS))
    cosines = (result.vectors * VECTORS).sum(1) / np.linalg.norm(VECTORS, axis=1)
    assert cosines.min() > 0.999


def test_a_text_and_its_ids_give_one_row_alone_or_in_a_batch(minilm):
    batch = minilm.embed([IDS[1], TEXTS[0]]).vectors
    for given in (TEXTS[0], IDS[0], np.array(IDS[0]), iter([TEXTS[0]])):
        (row,) = minilm.embed(given).vectors
        assert row @ batch[1] > 0.9995
    raw = minilm.embed(TEXTS[0], normalize=False).vectors[0]
    assert np.linalg.norm(raw) > 2
    assert raw @ batch[1] / np.linalg.norm(raw) > 0.9995
    assert minilm.embed([]).vectors.shape == (0, 384)


def test_an_embedding_model_refuses_to_generate(minilm):
    for call in (minilm.chat, minilm.complete, minilm.prefill, minilm.conversation().send):
        with pytest.raises(InvalidRequestError, match=r"embedding model.*embed\(\)"):
            call("Hello").result()
    assert minilm.health()
    minilm.reset()
    assert minilm.stats().n_ctx == 512


@pytest.mark.parametrize(
    ("texts", "error", "words"),
    [
        (["fine", "word " * 511], ContextOverflowError, "Input 1 has 513 tokens.* 512"),
        ([[5] * 513], ContextOverflowError, "513 tokens"),
        ("x" * 10**7, ContextOverflowError, "10,000,000 characters"),
        ([[]], InvalidRequestError, "empty"),
        ([[30522]], InvalidRequestError, "outside the vocabulary"),
        ([-1], InvalidRequestError, "outside the vocabulary"),
        ([[1.5]], InvalidRequestError, "integers"),
        (["a", None], InvalidRequestError, "Input 1 is NoneType"),
        (b"bytes", InvalidRequestError, "got bytes"),
        ("\ud800", InvalidRequestError, "surrogate"),
    ],
    ids=range(10),
)
def test_bad_input_is_refused_by_name(minilm, texts, error, words):
    with pytest.raises(error, match=words):
        minilm.embed(texts)


def test_truncate_keeps_a_texts_start_and_its_frame(minilm):
    texts = ["short", "tide " * 400 + "moon " * 10**6, " " * 10**5 + "sun " * 600, [101, 7, 8, 102]]
    result = minilm.embed(texts, truncate=True)
    kept = minilm.embed(["short", "tide " * 400 + "moon " * 110, "sun " * 510, texts[3]])
    assert (result.truncated, result.usage, kept.truncated) == ((1, 2), kept.usage, ())
    assert (result.vectors * kept.vectors).sum(1).min() > 0.9999
    short = minilm.embed([texts[1], texts[3]], truncate=3).vectors
    assert (short * minilm.embed(["tide", [101, 7, 102]]).vectors).sum(1).min() > 0.9999


def test_dimensions_keeps_the_first_numbers_at_length_one(minilm):
    (first,) = minilm.embed(TEXTS[0]).vectors[:, :64]
    (short,) = minilm.embed(TEXTS[0], dimensions=64).vectors
    np.testing.assert_allclose(short, first / np.linalg.norm(first), atol=1e-5)


@pytest.mark.parametrize(
    "option",
    [
        {"dimensions": 0},
        {"dimensions": 385},
        {"truncate": 2},
        {"truncate": "end"},
        {"input_type": 1},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(minilm, option):
    with pytest.raises(InvalidRequestError, match=next(iter(option))):
        minilm.embed("a", **option)


def test_a_text_gets_the_files_prompt_or_the_engines(open_engine, tmp_path):
    stored = {PROMPT_KEY.format("query"): "Q:\n", PROMPT_KEY.format("default"): "Any: "}
    path = write_tiny("llama", tmp_path / "prompted.gguf", metadata=stored)
    engine = open_engine(path, embedding_prompts={"document": "D: "}, trial_run=False)
    for input_type, prompt in (("query", "Q:\n"), ("document", "D: "), (None, "Any: ")):
        spelt = engine.embed(engine.tokenize(prompt + "bees")).vectors
        np.testing.assert_array_equal(engine.embed("bees", input_type=input_type).vectors, spelt)
    with pytest.raises(InvalidRequestError, match="get no prompt"):
        engine.embed([1, 2], input_type="query")


def test_a_prompt_can_be_left_out_of_the_mean(open_engine, tmp_path):
    stored = {PROMPT_KEY.format("query"): "123", POOLS_PROMPT_KEY: False}
    path = write_tiny("llama", tmp_path / "unpooled.gguf", metadata=stored)
    engine = open_engine(path, trial_run=False)
    whole, prompt = engine.embed(["12345", "123"], normalize=False).vectors
    (own,) = engine.embed("45", input_type="query", normalize=False).vectors
    np.testing.assert_allclose(own, (5 * whole - 3 * prompt) / 2, atol=0.02)


def test_auto_truncate_is_the_default_of_a_call(open_engine):
    engine = open_engine(auto_truncate=True, n_ctx=256)
    assert engine.embed("x" * 300).usage.prompt_tokens == 256
    with pytest.raises(ContextOverflowError, match="raise n_ctx"):
        engine.embed("x" * 300, truncate=False)


def test_the_longest_text_is_embedded_and_markers_stay_text(minilm):
    assert minilm.embed("word " * 510).usage.prompt_tokens == 512
    assert minilm.embed("[SEP]").usage.prompt_tokens == len(["CLS", "[", "sep", "]", "SEP"])


@pytest.mark.parametrize("kind", [*KINDS, "gpt2"])
def test_slicing_and_batching_do_not_change_a_generating_models_vectors(
    open_engine, tiny_model, kind
):
    engine = open_engine(tiny_model(kind))
    texts = [random_tokens(count, count) for count in (5, 40, 9, 7, 120, 700, 1)]
    together = with_budget(engine, 512).embed(texts).vectors
    with_budget(engine, 16)
    alone = np.concatenate([engine.embed([text]).vectors for text in texts])
    assert (together * alone).sum(1).min() > 0.9999
    assert (together @ together.T - np.eye(len(texts))).max() < 0.99


def test_the_pooling_is_the_models(open_engine, tmp_path):
    def vectors(pooling, texts):
        path = write_tiny(
            "llama", tmp_path / f"{pooling}.gguf", metadata={"llama.pooling_type": pooling}
        )
        return with_budget(open_engine(path), 16).embed(texts, normalize=False).vectors

    text = random_tokens(20)
    each = vectors(3, [text[: n + 1] for n in range(20)])
    np.testing.assert_allclose(vectors(1, [text])[0], each.mean(0), atol=0.01)
    np.testing.assert_allclose(vectors(2, [text])[0], each[0], atol=0.01)
    with pytest.raises(InvalidRequestError, match="scores pairs"):
        vectors(4, [text])


def test_a_stream_gets_a_token_for_each_slice_and_is_undisturbed(open_engine, slices):
    engine, prompt, counts = with_budget(open_engine(speculation=False), 16), random_tokens(30), []
    job = EmbeddingJob([random_tokens(160)])
    with held(engine):
        reply = engine.complete(prompt, max_tokens=30, logprobs=True, **ENDLESS)
        slices.after = lambda: counts.append(reply.token_count)
        worker_of(engine).session.embedder.add(job)
    job.done.result()
    assert slices == [16] * 10
    assert np.diff(counts).tolist() == [1] * 9
    assert_like_cold(engine, prompt, reply.result())


def test_a_short_call_does_not_wait_for_a_long_one(engine, slices):
    long, short, ended = EmbeddingJob([[1] * 16] * 20), EmbeddingJob([[2] * 3]), []
    short.done.add_done_callback(lambda _: ended.append(len(slices)))
    embedder = worker_of(with_budget(engine, 16)).session.embedder
    engine.run(lambda: (embedder.add(long), embedder.add(short)))
    long.done.result()
    assert ended == [2]


@pytest.mark.anyio
async def test_a_cancel_stops_after_the_running_slice(tiny_model, slices):
    async with Engine(tiny_model(), n_threads=1) as engine:
        expected = (await with_budget(engine, 16).embed("hello")).vectors
        slices.clear()
        go_on = threading.Event()
        slices.after = go_on.wait
        async with anyio.create_task_group() as group:
            group.start_soon(engine.embed, random_tokens(400))
            await anyio.to_thread.run_sync(until, lambda: slices)
            group.cancel_scope.cancel()
        go_on.set()
        np.testing.assert_array_equal((await engine.embed("hello")).vectors, expected)
        assert slices == [16, 1]


def test_closing_fails_what_is_unfinished(engine, slices):
    slices.after = worker_of(engine).stop
    with pytest.raises(EngineClosedError):
        with_budget(engine, 16).embed(random_tokens(400))
    assert slices == [16]


def test_a_failed_slice_fails_its_call_alone(engine, slices):
    slices.after = lambda: 1 / 0
    with pytest.raises(WorkerError, match="division"):
        engine.embed("hello")
    del slices.after
    assert len(engine.embed("hello").vectors) == 1


def test_the_queue_and_the_second_context_are_bounded(open_engine, monkeypatch):
    engine = open_engine(max_queue=1)
    add = worker_of(engine).session.embedder.add
    with pytest.raises(BusyError, match="max_queue=1"):
        engine.run(lambda: [add(EmbeddingJob([[1]])) for _ in range(3)])
    until(lambda: not worker_of(engine).session.embedder.has_jobs)
    monkeypatch.setenv("LLAMAKV_FREE_RAM", "1kB")
    with pytest.raises(ModelError, match="2,048 tokens needs"):
        engine.embed(random_tokens(2000))


def test_an_embedding_model_erases_a_salt_that_another_model_stored(open_engine, tmp_path, valkey):
    stores = {"cache_dir": tmp_path, "cache_url": valkey.url}
    with open_engine(**stores) as engine:
        for salt in "ab":
            engine.prefill(random_tokens(300), cache_salt=salt).result()
    with BlockingEngine(MINILM, **stores) as engine:
        engine.reset(cache_salt="a")
    engine = open_engine(**stores)
    replies = [engine.prefill(random_tokens(300), cache_salt=salt) for salt in "ab"]
    assert [reply.result().usage.cached_tokens for reply in replies] == [0, 300]


def test_embedding_warns_of_no_pooling(caplog):
    with caplog.at_level("WARNING", "llamakv"), BlockingEngine(MINILM, n_threads=1) as engine:
        engine.embed("Hi")
    assert [message for message in caplog.messages if "pooling" in message] == []
