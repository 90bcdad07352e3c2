"""A timeout covers the queue, the model and the tools, and leaves the engine as it was."""

import pickle
import socket
import threading

import pytest

from llamakv import InvalidRequestError, RemoteEngine, RequestTimeoutError
from llamakv.core.waiting import block
from llamakv.testing import Call, Delay, FakeEngine
from tests.engines import ENDLESS, held, until


def no_timers():
    return all(thread.name != "llamakv-timeout" for thread in threading.enumerate())


def test_a_reply_fails_on_time_though_the_worker_is_stuck_and_leaves_no_trace(engine):
    chat = engine.conversation()
    with held(engine):
        late = chat.send("Hi", timeout=0.02, **ENDLESS)
        with pytest.raises(RequestTimeoutError, match=r"0\.02 seconds"):
            late.result()
        assert chat.messages == []
        again = chat.send("Hi again", max_tokens=2, timeout=1e300, **ENDLESS)
    assert again.result().usage.completion_tokens == 2
    assert (late.token_count, chat.messages[0]["content"]) == (0, "Hi again")
    until(no_timers)


@pytest.mark.parametrize("where", ["call", "engine"])
def test_embedding_fails_on_time_though_the_worker_is_stuck(open_engine, where):
    limit = {"timeout": 0.02}
    engine = open_engine(defaults=limit if where == "engine" else {})
    with held(engine), pytest.raises(RequestTimeoutError, match=r"0\.02 seconds"):
        engine.embed("late", **(limit if where == "call" else {}))
    assert len(engine.embed(["a", "b"], timeout=1e300).vectors) == 2
    until(no_timers)
    with pytest.raises(InvalidRequestError, match="timeout"):
        engine.embed("a", timeout=0)


@pytest.mark.anyio
async def test_a_server_that_never_answers_does_not_outlast_a_reranks_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with RemoteEngine(f"http://127.0.0.1:{silent.getsockname()[1]}/v1", "m") as remote:
            with pytest.raises(RequestTimeoutError, match="fewer texts"):
                await remote.rerank("query", ["text"], timeout=0.05)


def test_a_reply_that_has_begun_is_stopped_though_nobody_waits_for_it(engine):
    leave = threading.Event()

    def stall(tokens, logits):
        if len(tokens) > 3:
            leave.wait()
        return logits

    reply = engine.complete([1], logits_processor=stall, timeout=0.05, **ENDLESS)
    until(no_timers)
    leave.set()
    until(lambda: not engine.stats().requests)
    assert reply.token_count <= 4
    with pytest.raises(TimeoutError):
        list(reply)


def test_the_error_has_the_text_so_far_and_reaches_a_reader_of_sentences():
    reply = FakeEngine(["One. Two. Th", Delay()]).chat("a", timeout=0.02)
    sentences = reply.sentences()
    assert block(anext(sentences)).text == "One."
    until(no_timers)

    async def rest():
        return [sentence async for sentence in sentences]

    with pytest.raises(RequestTimeoutError) as raised:
        block(rest())
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.text, str(copy)) == ("One. Two. Th", str(raised.value))


@pytest.mark.anyio
async def test_tools_count_and_what_they_did_stays_in_the_history():
    leave = threading.Event()

    def pay():
        """Pay."""
        return "paid"

    def ship():
        """Ship."""
        leave.wait()

    engine = FakeEngine(Call("pay"), Call("ship"), "Never said.")
    chat = engine.conversation(tools=[pay, ship])
    with pytest.raises(RequestTimeoutError):
        await chat.send("Buy it.", timeout=0.5)
    leave.set()
    until(lambda: all(thread.name != "llamakv-run" for thread in threading.enumerate()))
    told = [m["content"] for m in chat.messages if m["role"] == "tool"]
    assert (told[0], len(told), list(engine.answers)) == ("paid", 2, ["Never said."])


def test_each_row_has_a_timeout_of_its_own():
    engine = FakeEngine(Delay(), "Fine.", defaults={"timeout": 0.02})
    rows = engine.map(["a", "b"])
    slow, fast = block(anext(rows)), block(anext(rows))
    assert (type(slow.error), fast.result.text) == (RequestTimeoutError, "Fine.")


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "soon"])
def test_a_timeout_is_a_positive_number(timeout):
    with pytest.raises(InvalidRequestError, match="Bad timeout"):
        FakeEngine("a").chat("a", timeout=timeout)
