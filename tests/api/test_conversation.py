import copy
import threading
from datetime import datetime

import anyio
import pytest

from llamakv import BusyError, ContextOverflowError, Engine, InvalidRequestError, StorageError
from llamakv.native.vocabulary import NativeVocabulary
from llamakv.worker.commands import Call
from tests.api.test_documents import SCORED, assert_same, seen
from tests.api.test_reuse import END
from tests.engines import ENDLESS, forcing, held, random_tokens, until, worker_of
from tests.prompt.test_chat import QWEN3, real_template, user
from tests.tiny_models import CHATML, KINDS, TOKENS

SPEECH = "Mars is red. It has two moons. Both are small"


def saying(text):
    return {"logits_processor": forcing([*text.encode(), END])}


def assistant(text):
    return {"role": "assistant", "content": text}


def idle(engine):
    until(lambda: not engine.stats().requests)


def computed(reply):
    usage = reply.result().usage
    return usage.prompt_tokens - usage.cached_tokens


def closing(engine, text):
    """The tokens from a user's text to the reply."""
    return len(engine.tokenize(f"{text}<|im_end|>\n<|im_start|>assistant\n"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_turn_after_a_pause_computes_only_its_own_message(open_engine, tiny_model, kind):
    chat = (engine := open_engine(tiny_model(kind))).conversation(system="Be brief.")
    for _ in range(3):
        chat.send("Hi", **saying(" hello there\n")).result()
        idle(engine)
    before = chat.token_count
    reply = (twin := chat.fork()).send("More", **SCORED)
    assert (computed(reply), reply.result().usage.cached_tokens) == (
        closing(engine, "More"),
        before,
    )
    assert_same(reply.result(), chat.send("More", cache=False, **SCORED).result())
    assert twin.messages[1:3] == [user("Hi"), assistant("hello there")]


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_idle_time_absorbs_a_template_that_rewrites_history(open_engine, tiny_model, kind):
    engine = open_engine(tiny_model(kind), chat_template=real_template(QWEN3))
    chat = engine.conversation(thinking=False)
    chat.send("Hi", **saying("hello there")).result()
    idle(engine)
    think = len(engine.tokenize("<think>\n\n</think>\n\n"))
    assert computed(chat.send("More", max_tokens=1)) == closing(engine, "More") + think


def test_a_conversation_whose_kv_is_gone_is_only_slower(engine):
    chat = engine.conversation()
    chat.send("Hi", **saying("hello")).result()
    expected = chat.fork().send("More", **SCORED).result()
    engine.reset()
    result = chat.send("More", **SCORED).result()
    assert result.usage.cached_tokens == 0
    assert_same(result, expected)


def test_the_history_is_a_copy_that_can_be_edited_forked_rewound_and_reset(engine):
    given = [{"role": "system", "content": "S"}, user("a"), assistant("b")]
    original, chat = copy.deepcopy(given), engine.conversation(given)
    chat.send(user("c"), **saying("d")).result()
    chat.messages[1]["content"] = "lost"
    twin = chat.fork()
    assert (given, chat.messages) == (original, [*original, user("c"), assistant("d")])
    chat.rewind()
    assert (chat.messages, len(twin.messages)) == (original, 5)
    chat.messages = [*original[:2], assistant("edited")]
    assert "edited<|im_end|>" in seen(engine, chat, "send", "next")
    chat.reset()
    assert chat.messages == original[:1]


def test_a_failed_turn_leaves_the_history_as_it_was(engine):
    chat = engine.conversation([user("a"), assistant("b")], max_context=64)
    with pytest.raises(ContextOverflowError, match=r"max_context is 64.*overflow=DropOldTurns\(\)"):
        chat.send("x" * 100).result()
    with pytest.raises(ZeroDivisionError):
        chat.send(
            "c", logits_processor=lambda ids, x: x * (1 / int(ids[-1] != 65)), logit_bias={65: 99}
        ).result()
    assert chat.messages == [user("a"), assistant("b")]
    assert chat.send("c", **ENDLESS).result().usage.total_tokens == 64


def test_a_second_send_is_refused_until_the_first_is_cancelled(engine):
    chat = engine.conversation()
    with held(engine):
        reply = chat.send("a")
        for call in (lambda: chat.send("b"), chat.rewind, chat.resume):
            with pytest.raises(BusyError):
                call()
        assert (chat.messages, chat.fork().messages) == ([user("a")], [])
        reply.cancel()
        second = chat.send("b", **saying("ok"))
    second.result()
    assert chat.messages == [user("a"), assistant(""), user("b"), assistant("ok")]


@pytest.mark.parametrize("finished", [False, True])
def test_a_cancelled_turn_keeps_the_text_that_was_delivered(engine, finished):
    chat = engine.conversation()
    reply = chat.send("a", **saying(SPEECH * (1 if finished else 20)))
    pieces = iter(reply)
    heard = "".join(next(pieces) for _ in range(3))
    until(lambda: not engine.stats().running or finished)
    if finished:
        idle(engine)
    reply.cancel()
    assert len(reply.result().text) > len(heard)
    assert chat.messages[-1] == assistant(heard)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize("cut", [0, 2, 5, 7, 99])
def test_truncating_keeps_what_was_heard_and_the_next_turn_stays_cheap(
    open_engine, tiny_model, kind, cut
):
    chat = (engine := open_engine(tiny_model(kind))).conversation(system="Be brief.")
    ids = [TOKENS.index(piece) for piece in ("hello", "Ġthe", "r", "e", "<|im_end|>")]
    reply = chat.send("Hi", logits_processor=forcing(ids))
    assert reply.result().text == "hello there"
    threading.Thread(target=reply.truncate, args=[cut]).run()
    assert chat.messages[-1] == assistant("hello there"[:cut])
    idle(engine)
    twin, following = chat.fork(), chat.send("More", **SCORED)
    assert computed(following) == closing(engine, "More")
    assert_same(following.result(), twin.send("More", cache=False, **SCORED).result())


def test_a_truncation_may_come_during_the_reply_or_after_the_next_has_begun(engine):
    chat = engine.conversation()
    first = chat.send("a", **saying(SPEECH * 20))
    sentence = next(sentences := first.sentences())
    first.truncate(sentence.end - 1)
    with held(engine):
        assert chat.messages[-1] == assistant("Mars is red")
        second = chat.send("b", **saying("ok"))
        first.truncate(4)
    assert (first.result().finish_reason, list(sentences)) == ("cancelled", [])
    second.result()
    assert [message["content"] for message in chat.messages] == ["a", "Mars", "b", "ok"]


@pytest.mark.anyio
async def test_a_cancelled_task_can_truncate(tiny_model):
    async with Engine(tiny_model(), n_threads=1) as engine:
        chat = engine.conversation()
        reply = chat.send("a", **saying(SPEECH))
        with anyio.CancelScope() as scope:
            try:
                async for _ in reply.sentences():
                    scope.cancel()
            finally:
                reply.truncate(7)
        assert chat.messages[-1] == assistant("Mars is")


def test_sentences_index_the_text_and_stop_at_a_cancel_even_after_the_end(engine):
    event = threading.Event()
    reply = engine.chat("a", cancel_event=event, **saying(f" {SPEECH}"))
    text = reply.result().text
    found = [(s.text, text[s.start : s.end]) for s in reply.sentences()]
    assert found == [(s, s) for s in ("Mars is red.", "It has two moons.", "Both are small")]
    next(sentences := reply.sentences())
    event.set()
    assert list(sentences) == []
    event.clear()
    assert list(sentences) == []


def test_reasoning_that_the_template_opened_is_not_spoken_even_after_a_resume(open_engine):
    template = CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}"
    chat = open_engine(chat_template=template).conversation()
    assert list(chat.send("a", max_tokens=9, **saying("Hm. So. Well.")).sentences()) == []
    assert [s.text for s in chat.resume(**saying("ell.</think>Yes.")).sentences()] == ["Yes."]


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_resuming_goes_on_as_if_the_reply_had_not_been_cut(open_engine, tiny_model, kind):
    engine = open_engine(tiny_model(kind))
    letters = {"logit_bias": dict.fromkeys(b"abcdefgh", 30), "logprobs": True, **ENDLESS}
    whole = engine.conversation().send("a", max_tokens=9, cache=False, **letters).result()
    chat = engine.conversation()
    start = chat.send("a", max_tokens=4, **letters).result()
    rest = chat.resume(max_tokens=5, **letters)
    assert (start.token_ids + rest.result().token_ids, computed(rest)) == (whole.token_ids, 1)
    assert chat.messages == [user("a"), assistant(whole.text)]


def test_resuming_keeps_the_space_between_the_parts_and_can_be_truncated(engine):
    chat = engine.conversation()
    (first := chat.send("a", max_tokens=5, **saying("Mars "))).result()
    rest = chat.resume(**saying(" is red."))
    assert (rest.result().text, chat.messages[-1]) == (" is red.", assistant("Mars is red."))
    rest.truncate(3)
    assert chat.messages == [user("a"), assistant("Mars is")]
    with held(engine):
        more = chat.resume()
        first.truncate(2)
    assert (more.result().finish_reason, chat.messages[-1]) == ("cancelled", assistant("Ma"))


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_a_warmed_transcript_is_not_computed_again(open_engine, tiny_model, kind):
    chat = (engine := open_engine(tiny_model(kind))).conversation(system="Be brief.")
    for partial in ("And", "And wet", "And what", "And what about", "And what about Venus"):
        chat.warm(partial)
        idle(engine)
    assert len(chat.messages) == 1
    unsure = "?" if kind == "llama" else " Venus?"
    assert computed(chat.send("And what about Venus?", max_tokens=1)) == closing(engine, unsure)


def test_each_warm_replaces_the_last_and_waits_for_every_real_request(open_engine):
    chat = (engine := open_engine(parallel=2, max_queue=0, speculation=False)).conversation()
    work = []

    def watch(_, logits):
        work.append(engine.stats().decoded_tokens)
        return logits

    with held(engine):
        for letter in "xyz":
            chat.warm(letter * 300)
        replies = [
            engine.complete([n], max_tokens=9, logits_processor=watch, **ENDLESS) for n in (1, 2)
        ]
    assert all(reply.result().token_ids for reply in replies)
    idle(engine)
    assert max(work) == 18
    assert engine.stats().decoded_tokens == 18 + chat.token_count + 300 + 3


def test_closing_a_turn_does_not_replace_the_users_warm(engine):
    chat = engine.conversation()
    with held(engine):
        (reply := chat.send("a")).truncate(0)
        chat.warm("And what about")
    reply.result()
    idle(engine)
    assert computed(chat.send("And what about?", max_tokens=1)) == closing(engine, "?")


def test_a_turn_tokenizes_only_what_is_new(engine, monkeypatch):
    chat = engine.conversation([user("x" * 500), assistant("y" * 500)])
    chat.send("a", max_tokens=1).result()
    encode, sizes = NativeVocabulary.encode, []
    monkeypatch.setattr(
        NativeVocabulary, "encode", lambda v, t, **k: sizes.append(len(t)) or encode(v, t, **k)
    )
    chat.send("b", max_tokens=1).result()
    assert 0 < sum(sizes) < 100


def test_a_reply_that_was_cut_inside_a_character_resumes_with_that_character(engine):
    chat = engine.conversation()
    chat.send("a", max_tokens=3, logits_processor=forcing([*"a🦙".encode()])).result()
    chat.resume(max_tokens=5, logits_processor=forcing([*"🦙b".encode()])).result()
    assert chat.messages[-1] == assistant("a🦙b")


def test_a_reply_in_parts_can_be_resumed(engine):
    chat = engine.conversation([user("a"), assistant([{"type": "text", "text": "Mars"}])])
    chat.resume(**saying(" is red.")).result()
    assert chat.messages[-1] == assistant("Mars is red.")


def test_a_cancel_event_after_the_end_leaves_what_was_spoken(engine):
    chat = engine.conversation(cancel_event=(event := threading.Event()))
    reply = chat.send("a", **saying(SPEECH))
    next(reply.sentences())
    idle(engine)
    event.set()
    assert chat.messages[-1] == assistant("Mars is red.")
    event.clear()
    assert chat.messages[-1] == assistant("Mars is red.")


def test_saving_without_the_cache_keeps_no_kv_anywhere(engine, tmp_path):
    chat = engine.conversation([user("x" * 300), assistant("y")], cache=False)
    assert engine.load_conversation(path := chat.save(tmp_path / "chat")).messages == chat.messages
    assert (engine.stats().decoded_tokens, path.stat().st_size < 2000) == (0, True)


def test_a_conversation_keeps_its_date(open_engine, monkeypatch, tmp_path):
    engine = open_engine(chat_template="{{ strftime_now('%f') }}" + CHATML)
    chat = engine.conversation()
    first = seen(engine, chat, "send", "a")
    again = engine.load_conversation(chat.save(tmp_path / "chat"))
    assert {seen(engine, c, "send", "b")[:6] for c in (chat, again)} == {first[:6]}
    assert first[:6] == f"{chat._inner._now:%f}" != f"{datetime.now():%f}"


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_conversation_goes_on_with_its_options_and_no_history_computed(
    open_engine, tiny_model, tmp_path, kind
):
    chat = open_engine(tiny_model(kind)).conversation(system="S" * 300, cache_salt="a", **SCORED)
    chat.send("Hi", max_tokens=99, ignore_eos=False, **saying("hello there")).result()
    path = chat.save(tmp_path / "new" / "chat")
    again = (engine := open_engine(tiny_model(kind))).load_conversation(path)
    assert (again.messages, engine.stats().decoded_tokens) == (chat.messages, 0)
    assert_same(again.send("More").result(), chat.send("More").result())
    with pytest.raises(InvalidRequestError, match="keeps its cache_salt"):
        again.send("More", cache_salt="b")


@pytest.mark.parametrize("n_ctx", [64, 2048])
def test_another_model_loses_no_message_even_if_they_do_not_fit(
    open_engine, tiny_model, tmp_path, n_ctx
):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"é": 1}'}}
    messages = [user("x" * 300), {"role": "assistant", "content": None, "tool_calls": [call]}]
    chat = open_engine().conversation(messages, max_context=1024)
    chat.send({"role": "tool", "tool_call_id": "1", "content": "🦙"}, max_tokens=3).result()
    other = open_engine(tiny_model("mamba"), n_ctx=n_ctx)
    assert other.load_conversation(chat.save(tmp_path / "chat")).messages == chat.messages


def test_mistakes_are_named(engine, tmp_path):
    chat = engine.conversation()
    reply = engine.complete(random_tokens(3), max_tokens=1)
    for call, words in [
        (lambda: chat.send(""), "empty"),
        (lambda: chat.send([]), "empty"),
        (lambda: chat.send(3), "list of messages"),
        (lambda: chat.send("a", system="b"), "chat.messages"),
        (lambda: chat.send("a", cache_salt="b"), "keeps its cache_salt"),
        (chat.resume, "send"),
        (lambda: chat.rewind(1), "has 0 turns"),
        (lambda: chat.warm(None), "text"),
        (lambda: setattr(chat, "messages", [{"role": "me"}]), "role"),
        (lambda: reply.truncate(-1), "from 0"),
        (lambda: engine.conversation(max_context=99_999), "2,048"),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            call()
    with pytest.raises(StorageError, match="No such file"):
        engine.load_conversation(tmp_path / "none")
    assert (chat.messages, chat.token_count) == ([], 0)


def test_counting_tokens_does_not_wait_for_anothers_tokenizing(engine):
    chat, leave = engine.conversation(system="Be brief."), threading.Event()
    worker_of(engine).intake.aside(long := Call(lambda: leave.wait(60)))
    assert chat.token_count > 0
    assert not long.done.done()
    leave.set()
