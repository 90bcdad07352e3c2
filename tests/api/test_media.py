"""Images, audio and video as part of the cached prefix."""

import logging
import re
import threading
from pathlib import Path

import pytest

from llamakv import (
    BlockingEngine,
    ContextOverflowError,
    DropOldTurns,
    Engine,
    EngineClosedError,
    InvalidRequestError,
    ModelError,
    WorkerError,
)
from llamakv.cache import spans
from llamakv.native.media import Projector
from llamakv.prompt.media.sources import Sources
from llamakv.worker.media import reader
from tests.engines import ENDLESS, check_cache, until, worker_of
from tests.make_media_reference import CASES
from tests.media import ask, assert_like_llama_server, assert_like_uncached, gap, start, user
from tests.tiny_projectors import (
    film,
    picture,
    recording,
    through_ffmpeg,
    write_pair,
    write_projector,
)

SEEING = ("plain", "mrope", "hybrid", "noncausal")
LARGE = picture(3, 208, 160)
"""With M-RoPE it has 520 cells, so it lies in three blocks of the tiers."""


def encoded(engine):
    return engine.stats().encoded_spans


def forget_embeddings(engine):
    """So that only cached KV can spare an encoding."""
    worker_of(engine).session.encoder.recent.forget(...)


@pytest.fixture
def gate(monkeypatch):
    """Makes a method wait until the test lets it go on."""
    entered, go = threading.Event(), threading.Event()

    def close(owner, name):
        original = getattr(owner, name)

        def waiting(*arguments):
            entered.set()
            go.wait(60)
            return original(*arguments)

        monkeypatch.setattr(owner, name, waiting)
        return entered, go

    yield close
    go.set()


@pytest.mark.usefixtures("ffmpeg")
@pytest.mark.parametrize("case", [case for case in CASES if case != "adapter"])
def test_logprobs_match_llama_server(case, pair, open_engine):
    assert_like_llama_server(open_engine(pair(CASES[case][0])), case)


@pytest.mark.parametrize("name", [*SEEING, "audio"])
def test_a_second_question_encodes_nothing_and_another_item_never_matches(name, pair, open_engine):
    engine, make = open_engine(pair(name)), recording if name == "audio" else picture
    first = ask(engine, make(1), "What is it?")
    forget_embeddings(engine)
    second = ask(engine, make(1), "And so?")
    assert encoded(engine) == 1
    assert second.usage.prompt_tokens - second.usage.cached_tokens < 24
    other = ask(engine, make(2), "What is it?", explain_cache=True)
    assert (encoded(engine), other.usage.cached_tokens < 24) == (2, True)
    assert other.cache.prompt_text.startswith("[media]")
    assert gap(first, other) > 0.05
    assert_like_uncached(engine, second, make(1), "And so?")


@pytest.mark.parametrize("name", SEEING)
def test_a_restart_encodes_nothing(name, pair, open_engine, tmp_path):
    parts = (LARGE, "and", picture(2))
    with BlockingEngine(pair(name), n_threads=1, cache_dir=tmp_path) as engine:
        ask(engine, *parts, "Which?")
    engine = open_engine(pair(name), cache_dir=tmp_path)
    shorter = ask(engine, LARGE, "Why?")
    result = ask(engine, *parts, "What?")
    assert (encoded(engine), shorter.cache.tier) == (0, "disk")
    assert_like_uncached(engine, shorter, LARGE, "Why?")
    assert_like_uncached(engine, result, *parts, "What?")


@pytest.mark.parametrize("name", ["mrope", "hybrid"])
def test_pictures_that_a_small_pool_evicts_come_back_from_ram(name, pair, open_engine):
    engine = open_engine(pair(name), n_ctx=768)
    for seed in (3, 4):
        ask(engine, picture(seed, 208, 160), "One?")
        check_cache(engine)
    forget_embeddings(engine)
    result = ask(engine, LARGE, "Two?")
    assert (encoded(engine), result.cache.tier) == (2, "ram")
    assert_like_uncached(engine, result, LARGE, "Two?")


def test_a_picture_whose_last_chunk_is_damaged_is_computed_again(pair, open_engine, tmp_path):
    with BlockingEngine(pair("mrope"), n_threads=1, cache_dir=tmp_path) as engine:
        expected = ask(engine, LARGE, "Which?")
    largest = max(tmp_path.glob("*/chunks/*/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1])
    engine = open_engine(pair("mrope"), cache_dir=tmp_path)
    result = ask(engine, LARGE, "Which?")
    assert (encoded(engine), result.usage.cached_tokens < 24) == (1, True)
    assert gap(result, expected) < 0.02


def test_another_projector_does_not_get_stored_cells(pair, open_engine, tmp_path):
    with BlockingEngine(pair(), n_threads=1, cache_dir=tmp_path) as engine:
        ask(engine, picture(), "Which?")
    other = write_projector("mlp", tmp_path / "other.gguf", seed=1)
    engine = open_engine(pair(), cache_dir=tmp_path, projector=other)
    assert ask(engine, picture(), "Which?").usage.cached_tokens < 8


def test_pictures_whose_first_cells_collide_do_not_match(pair, open_engine, monkeypatch):
    monkeypatch.setattr(
        reader, "cell_ids", lambda seed, n: [spans.FIRST_CELL] * 3 + spans.cell_ids(seed, n - 3)
    )
    engine = open_engine(pair("mrope"), n_seq_max=1)
    results = [ask(engine, picture(seed), "Which?") for seed in (1, 2, 1)]
    assert results[1].usage.cached_tokens < 20
    assert gap(results[0], results[2]) < 0.02
    assert_like_uncached(engine, results[1], picture(2), "Which?")


@pytest.mark.parametrize("name", ["mrope", "hybrid"])
def test_callers_with_one_picture_compute_it_once(name, pair, open_engine, gate):
    engine = open_engine(pair(name), n_batch=64, n_ctx=4096)
    _, go = gate(Projector, "encode")
    replies = [start(engine, LARGE, f"{n}?") for n in range(3)]
    until(lambda: engine.stats().running == 3)
    go.set()
    results = [reply.result() for reply in replies]
    assert encoded(engine) == 1
    assert engine.stats().decoded_tokens < 1.3 * results[0].usage.prompt_tokens
    assert_like_uncached(engine, results[2], LARGE, "2?")


def test_a_picture_after_other_text_is_not_encoded_again_within_its_salt(pair, open_engine):
    engine = open_engine(pair())
    counts = []
    for text, options in (
        ("A", {}),
        ("B", {}),
        ("C", {"cache_salt": "b"}),
        ("D", {"cache": False}),
    ):
        ask(engine, text, picture(), **options)
        counts.append(encoded(engine))
    engine.reset()
    ask(engine, "E", picture())
    assert [*counts, encoded(engine)] == [1, 1, 2, 3, 4]


@pytest.mark.parametrize(("owner", "method"), [(Sources, "read"), (Projector, "encode")])
def test_text_flows_while_media_are_read_and_encoded(owner, method, pair, open_engine, gate):
    engine, (entered, go) = open_engine(pair()), gate(owner, method)
    slow, cancelled = (start(engine, picture(seed), "What?") for seed in (1, 2))
    assert entered.wait(60)
    assert len(engine.chat("Hi", max_tokens=20, **ENDLESS).result().token_ids) == 20
    assert slow.token_count == 0
    cancelled.cancel()
    go.set()
    assert (slow.result().finish_reason, cancelled.result().finish_reason) == (
        "length",
        "cancelled",
    )


def test_a_stream_gets_every_other_step_while_a_picture_is_computed(pair, open_engine):
    engine = open_engine(pair("mrope"), n_batch=32, speculation=False, n_ctx=4096)
    context, steps = worker_of(engine).session.loaded.context, []
    decode, decode_media = context.decode, context.decode_media
    context.decode = lambda *given: (steps.append("t"), decode(*given))[1]
    context.decode_media = lambda *given: (steps.append("m"), decode_media(*given))[1]
    slowly = {"logits_processor": lambda _, logits: ("m" in steps or pause.wait(0.005), logits)[1]}
    pause = threading.Event()
    stream = engine.chat("Hi", **ENDLESS, **slowly)
    result = ask(engine, LARGE, "What?")
    stream.cancel()
    assert steps.count("m") > 10
    assert "mm" not in "".join(steps)
    assert_like_uncached(engine, result, LARGE, "What?")


@pytest.mark.parametrize("name", ["plain", "mrope", "hybrid"])
def test_a_cancel_inside_a_picture_leaves_the_cache_sound(name, pair, open_engine):
    engine, cancel = open_engine(pair(name), n_batch=16), threading.Event()
    context = worker_of(engine).session.loaded.context
    decode = context.decode_media
    context.decode_media = lambda *given: (cancel.set(), decode(*given))[1]
    assert ask(engine, picture(), "What?", cancel_event=cancel).finish_reason == "cancelled"
    check_cache(engine)
    result = ask(engine, picture(), "What?")
    assert encoded(engine) == 1
    assert_like_uncached(engine, result, picture(), "What?")


def test_a_reset_that_overtakes_a_slow_read_leaves_nothing_of_it(pair, open_engine, gate):
    engine, (entered, go) = open_engine(pair()), gate(Sources, "read")
    reply = start(engine, picture(), "What?", cache_salt="a")
    assert entered.wait(60)
    engine.reset(cache_salt="a")
    go.set()
    reply.result()
    assert ask(engine, picture(), "What?", cache_salt="a").usage.cached_tokens == 0
    assert encoded(engine) == 2


@pytest.mark.parametrize(("owner", "method"), [(Sources, "read"), (Projector, "encode")])
def test_closing_waits_for_media_threads_and_fails_their_replies(owner, method, pair, gate):
    entered, go = gate(owner, method)
    with BlockingEngine(pair(), n_threads=1) as engine:
        reply = start(engine, picture(), "What?")
        assert entered.wait(60)
        threading.Thread(target=lambda: (until(lambda: not engine.health()), go.set())).start()
    with pytest.raises(EngineClosedError):
        reply.result()


def test_a_failed_encoding_fails_its_request_alone(pair, open_engine, monkeypatch):
    engine = open_engine(pair())
    with monkeypatch.context() as patch:
        patch.setattr(
            worker_of(engine).session.encoder._projector.native._api,
            "mtmd_encode_chunk",
            lambda *_: 1,
        )
        with pytest.raises(WorkerError, match=r"bytes part at .* could not be encoded"):
            ask(engine, picture(), "What?")
    assert ask(engine, picture(), "What?").token_ids


def test_penalties_processors_and_drafts_pass_over_the_cells(pair, open_engine):
    engine, seen = open_engine(pair("mrope")), []
    options = {"max_tokens": 80, "ignore_eos": True}
    options["logits_processor"] = lambda ids, logits: (seen.append(ids), logits)[1]
    result = ask(engine, picture(), "?", repeat_penalty=1.1, **options)
    assert len(seen[0]) == result.usage.prompt_tokens - 24
    assert 0 <= seen[0].min() <= seen[0].max() < 400
    looping = ask(engine, picture(), "a" * 40, max_tokens=60, logit_bias={97: 100})
    assert looping.text == "a" * 60


@pytest.mark.parametrize("name", ["mrope", "hybrid"])
def test_a_conversation_keeps_what_a_file_held_and_is_saved_with_it(
    name, pair, open_engine, tmp_path
):
    engine, frame = open_engine(pair(name)), tmp_path / "frame.png"
    chat = engine.conversation(max_tokens=2, temperature=0, top_logprobs=8)
    for seed in (1, 2):
        frame.write_bytes(picture(seed))
        chat.send(user(frame, "Now?")).result()
    chat.send(user(picture(3), "And?")).result()
    frame.unlink()
    chat.save(tmp_path / "chat")
    expected = chat.send("Well?").result()
    assert encoded(engine) == 3

    fresh = open_engine(pair(name))
    result = fresh.load_conversation(tmp_path / "chat").send("Well?").result()
    assert encoded(fresh) == 0
    assert gap(result, expected) < 0.02
    blind = open_engine(pair(name), projector=False).load_conversation(tmp_path / "chat")
    with pytest.raises(InvalidRequestError, match="projector=False"):
        blind.send("Well?").result()


def test_media_go_with_documents_tool_results_and_constraints(pair, open_engine):
    engine = open_engine(pair())
    documents = engine.documents(max_tokens=1)
    documents.sync({"a": "Some text."})
    plain, shown = (documents.ask(user(*parts, "?")).result().usage for parts in ([], [picture()]))
    assert shown.prompt_tokens == plain.prompt_tokens + 36

    chat = engine.conversation(max_tokens=12, regex="yes|no", thinking=False)
    chat.send(user(picture(1), "?")).result()
    chat.messages = [*chat.messages[:1], {**chat.messages[1], "reasoning_content": "Hm."}]
    result = chat.send({"role": "tool", "content": [picture(2)]}).result()
    assert (result.text in ("yes", "no"), encoded(engine)) == (True, 3)
    assert sum(token >= spans.FIRST_CELL for token in engine.tokenize(chat.messages)) == 72


def test_media_are_served_under_a_policy_while_they_fit_and_never_dropped(pair, open_engine):
    engine = open_engine(pair())
    options = {"overflow": DropOldTurns(), "max_context": 96, **ENDLESS}
    assert ask(engine, picture(), "?", max_tokens=200, **options).usage.total_tokens == 96
    with pytest.raises(ContextOverflowError, match="cannot be dropped"):
        ask(engine, picture(), "x" * 60, **options)
    chat = engine.conversation(user(picture(), "?"), max_tokens=2, **options)
    with pytest.raises(InvalidRequestError, match="cannot be dropped"):
        chat.compact()
    chat = engine.conversation(max_tokens=2, **options)
    assert sum(chat.send("x" * 30).result().usage.dropped_tokens for _ in range(3))
    with pytest.raises(InvalidRequestError, match="has lost some"):
        chat.send(user(picture(), "?")).result()


@pytest.mark.usefixtures("ffmpeg")
def test_what_does_not_fit_is_refused_before_it_is_encoded(pair, open_engine):
    engine = open_engine(pair("noncausal"), n_batch=32)
    with pytest.raises(InvalidRequestError, match=r"49 cells .* n_batch is 32"):
        ask(engine, picture(), "?")
    engine = open_engine(pair(), n_ctx=64)
    for parts in ([picture(1), picture(2)], [film(1)]):
        with pytest.raises(ContextOverflowError, match="media take at least 72 tokens"):
            ask(engine, *parts)
    assert encoded(engine) == 0


@pytest.mark.parametrize(
    ("template", "error"),
    [("{{ 'Hi' }}", "left out by the chat template"), ("{{ messages[0].content }}", "ends in")],
)
def test_a_template_that_loses_media_or_ends_in_them_is_refused(template, error, pair, open_engine):
    with pytest.raises(InvalidRequestError, match=error):
        ask(open_engine(pair(), chat_template=template), picture())


@pytest.mark.anyio
@pytest.mark.usefixtures("ffmpeg")
async def test_an_engine_says_what_it_takes(pair, open_engine):
    async with Engine(pair(), n_threads=1) as engine:
        assert engine.media == ("image", "video")
        assert (await engine.chat(user(film(), "What?"), max_tokens=1)).usage.prompt_tokens > 144
    assert (open_engine(pair("audio")).media, open_engine().media) == (("audio",), ())


def test_a_wrong_projector_is_an_error_if_named_and_a_warning_if_found(
    tmp_path, open_engine, caplog
):
    model = write_pair("plain", tmp_path)
    wrong = write_projector("mlp", tmp_path / "mmproj-F16.gguf", output=32)
    for projector, error in ((wrong, "mismatch"), (model, "not a projector"), ("no", "not a reg")):
        with pytest.raises(ModelError, match=error):
            open_engine(model, projector=projector)
    with caplog.at_level(logging.WARNING, "llamakv"):
        assert open_engine(model).media == ()
    assert "only text" in caplog.text


def test_no_step_with_media_logs_a_warning(pair, open_engine, caplog):
    engine = open_engine(pair("hybrid"), n_batch=16)
    caplog.clear()
    ask(engine, picture(), "What?")
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_the_manuals_snippets_run(pair, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/media.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    Path("photo.jpg").write_bytes(picture())
    for code in re.findall(r"```py\n(.*?)```", page, re.DOTALL):
        exec(code.replace('"ggml-org/SmolVLM-256M-Instruct-GGUF"', f"{str(pair())!r}, n_threads=1"))
    assert re.search(r"[4-9]\d tokens cached", capsys.readouterr().out)


def test_image_max_tokens_caps_a_picture_and_is_part_of_its_key(pair, open_engine, tmp_path):
    whole = ask(engine := open_engine(pair("mrope"), cache_dir=tmp_path), LARGE, "?").usage
    engine.close()
    small = ask(
        open_engine(pair("mrope"), cache_dir=tmp_path, image_max_tokens=64), LARGE, "?"
    ).usage
    assert small.cached_tokens < 24 < small.prompt_tokens < 128 < 520 < whole.prompt_tokens


@pytest.mark.usefixtures("ffmpeg")
def test_recordings_of_browsers_and_streaming_recorders_are_heard(pair, open_engine):
    engine, wav = open_engine(pair("audio")), recording()
    streamed = wav[:40] + bytes(4) + wav[44:]
    assert gap(ask(engine, streamed, "?"), ask(engine, wav, "?")) < 0.01
    assert ask(engine, through_ffmpeg(wav, "-c:a", "flac", "-f", "matroska"), "?").token_ids
