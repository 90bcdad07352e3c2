"""Whom a full queue refuses, and that nobody waits for another's prompt to be tokenized."""

import contextlib
import threading

import pytest

from llamakv import BusyError, ContextOverflowError, SlidingWindow
from llamakv.core.salts import key_salt, salt_under
from llamakv.core.threads import spawn
from llamakv.worker.request.state import Status
from tests.engines import ENDLESS, held, until, worker_of

ANN, BOB = key_salt("ann"), key_salt("bob")
ONE = {"max_tokens": 1}


@pytest.fixture
def small(open_engine):
    return open_engine(parallel=1, max_queue=2, defaults=ONE)


def outcomes(replies):
    def outcome(reply):
        try:
            return reply.result().finish_reason
        except BusyError:
            return "refused"

    return [outcome(reply) for reply in replies]


@pytest.mark.parametrize(
    ("queued", "newcomer", "refused"),
    [
        ([("a", 0)] * 3, ("b", 0), 2),
        ([("a", 0), ("a", 0), ("b", 0)], ("c", 0), 1),
        ([("a", 0), ("a", 0), ("b", 0)], ("b", 0), 3),
        ([("a", 0), ("b", 0), ("c", 0)], ("d", 0), 3),
        ([(salt_under(ANN, name), 0) for name in "xyz"], (BOB, 0), 2),
        ([(salt_under(ANN, "x"), 0)] * 3, (salt_under(ANN, "y"), 0), 2),
        ([(ANN, 0), (ANN, 0), (BOB, 0)], (salt_under(ANN, "y"), 0), 1),
        ([(None, 0), (None, -1), (None, 0)], (None, 0), 1),
        ([("a", 0), ("b", -1), ("a", 0)], ("c", 0), 1),
        ([("a", 0)] * 3, ("b", -1), 3),
    ],
)
def test_a_full_queue_refuses_the_lowest_priority_and_then_the_heaviest_user(
    small, queued, newcomer, refused
):
    replies = []
    with held(small), contextlib.suppress(BusyError):
        for salt, priority in [*queued, newcomer]:
            replies.append(small.complete("Go", cache_salt=salt, priority=priority, **ENDLESS))
    got = [*outcomes(replies), "refused"][:4]
    assert got == ["refused" if n == refused else "length" for n in range(4)]


def test_replies_that_nobody_reads_give_way_to_another_user(small):
    stalled = [small.complete("Go", max_tokens=400, cache_salt="a", **ENDLESS) for _ in range(3)]
    readers = [iter(reply) for reply in stalled]
    requests = worker_of(small).intake._requests
    until(lambda: [request.status for request in list(requests)] == [Status.PAUSED] * 3)
    with pytest.raises(BusyError):
        small.complete("Go", cache_salt="a")
    assert small.complete("Go", cache_salt="b").result().token_ids
    with pytest.raises(BusyError, match="a user with fewer requests"):
        list(readers[-1])


def test_a_row_that_loses_its_place_is_sent_again(open_engine):
    engine = open_engine(parallel=1, max_queue=2)
    with held(engine):
        rows = spawn("test", lambda: list(engine.map(["a", "b", "c"], **ONE)))
        until(lambda: len(engine.stats().requests) == 2)
        others = [engine.complete("Go", **ONE, **ENDLESS) for _ in range(3)]
    assert [(row.input, row.error) for row in rows.result(60)] == [(t, None) for t in "abc"]
    assert outcomes(others) == ["length"] * 3


@contextlib.contextmanager
def tokenizing(engine, stalls):
    """Yields the texts that reach llama.cpp. Meanwhile it never finishes those that stall."""
    vocabulary = worker_of(engine).session.loaded.model.vocabulary
    encode, seen, go_on = vocabulary.encode, [], threading.Event()

    def slow(text, **options):
        seen.append(text)
        if stalls(text):
            go_on.wait()
        return encode(text[:2000], **options)

    vocabulary.encode = slow
    try:
        yield seen, go_on.set
    finally:
        go_on.set()


def chat_turn(engine, text, **options):
    return engine.conversation(**options).send(text).result()


WAYS = {
    "complete": lambda engine, text, **options: engine.complete(text, **options).result(),
    "chat": lambda engine, text, **options: engine.chat(text, **options).result(),
    "conversation": chat_turn,
    "tokenize": lambda engine, text, **_: engine.tokenize(text),
    "count": lambda engine, text, **_: engine.tokenize([{"role": "user", "content": text}]),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_huge_prompts_delay_nobody_elses_tokenizing(open_engine, way):
    engine = open_engine(defaults={**ONE, "overflow": SlidingWindow()})
    with tokenizing(engine, lambda text: len(text) > 100_000) as (seen, _):
        huge = [spawn("test", lambda: way(engine, "a b " * 150_000)) for _ in range(5)]
        until(lambda: any(len(text) > 100_000 for text in seen))
        for text in ("hi", "a b " * 10_000):
            assert spawn("test", lambda text=text: way(engine, text)).result(60)
        assert not any(each.done() for each in huge)
    assert all(each.result(60) for each in huge)


def test_users_take_turns_to_be_tokenized_and_a_reset_holds_back_only_its_own(engine):
    with tokenizing(engine, lambda text: text == "a0") as (seen, go_on):
        replies = [engine.complete(f"a{n}", cache_salt="a", **ONE) for n in range(4)]
        until(lambda: seen)
        reset = spawn("test", lambda: engine.reset(cache_salt="a"))
        until(lambda: worker_of(engine).intake._control)
        replies.append(engine.complete("a0 again", cache_salt="a", **ONE))
        replies += [engine.complete(f"b{n}", cache_salt="b", **ONE) for n in range(2)]
        go_on()
        cached = [reply.result().usage.cached_tokens for reply in replies]
    reset.result(60)
    assert seen == ["a0", "a1", "b0", "a2", "b1", "a3", "a0 again"]
    assert cached[4] == 0


@pytest.mark.parametrize("way", ["complete", "chat", "conversation"])
@pytest.mark.parametrize("words", ["word after word. ", "没有空格的句子"], ids=["spaces", "none"])
def test_a_prompt_far_over_the_limit_is_refused_from_samples(engine, way, words):
    refusal = pytest.raises(ContextOverflowError, match=r"and over [\d,]+ tokens")
    with tokenizing(engine, lambda text: False) as (seen, _), refusal:
        WAYS[way](engine, words * (3_000_000 // len(words)), overflow=SlidingWindow())
    assert sum(map(len, seen)) < 20_000
