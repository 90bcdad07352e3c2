"""Ctrl-C, wherever on the caller's thread Python raises it, leaves all in order."""

import contextlib
import itertools
import os
import signal
import sqlite3
import threading

import pytest

from llamakv.core.threads import SharedFuture, spawn
from tests.engines import ENDLESS, held, until, worker_of
from tests.faults import interrupted

SHORT = {"max_tokens": 2, **ENDLESS}


def stream(engine, chat):
    with chat.send("Hi", **SHORT) as reply:
        list(reply)


USES = {
    "result": lambda engine, chat: engine.chat("Hi", **SHORT).result(),
    "stream": stream,
    "map": lambda engine, chat: list(engine.map(["a"], **SHORT)),
    "look": lambda engine, chat: (engine.stats(), chat.messages, chat.token_count),
    "reset": lambda engine, chat: engine.reset(),
}


@pytest.mark.parametrize(
    ("use", "stride"), [("result", 2), ("stream", 3), ("map", 5), ("look", 17), ("reset", 2)]
)
def test_the_engine_works_after_an_interrupt_at_any_point(open_engine, use, stride):
    """The soak tries the points that the stride leaves out."""
    engine = open_engine(parallel=1, max_queue=0)
    chat = engine.conversation([{"role": "system", "content": "Be."}], cache=False)

    def work_elsewhere():
        """On another thread, as the caller's could take its own locks again."""
        until(lambda: not engine.stats().requests)
        chat.reset()
        return chat.send("Hi", max_tokens=1).result()

    for moment in itertools.count(0, stride):
        if not interrupted(lambda: USES[use](engine, chat), moment):
            break
        assert spawn("test", work_elsewhere).result(60).token_ids
    assert moment > 20
    until(lambda: not worker_of(engine).intake._requests)


def test_an_interrupt_leaves_no_future_locked():
    for moment in itertools.count():
        future = SharedFuture()
        if not interrupted(lambda f=future: (f.done(), f.add_done_callback(id)), moment):
            break
        spawn("test", lambda f=future: f.set_result(None)).result(60)
    assert moment > 4


def test_an_interrupted_submission_keeps_no_place(open_engine):
    engine = open_engine(parallel=1, max_queue=0)
    engine.complete("Go", max_tokens=1).result()
    intake = worker_of(engine).intake
    submit = intake.submit
    for moment in itertools.count():
        made = []

        def faulty(*arguments, moment=moment, made=made):
            if interrupted(lambda: made.append(submit(*arguments)), moment) and not made:
                raise KeyboardInterrupt
            return made[0]

        intake.submit = faulty
        try:
            engine.complete("Go", max_tokens=1).result()
            break
        except KeyboardInterrupt:
            until(lambda: not engine.stats().requests)
    assert moment > 20


def test_a_real_signal_cancels_the_reply_that_is_waited_for(engine):
    with held(engine):
        reply = engine.complete("Go", **ENDLESS)

        def press():
            until(lambda: reply._reply._feed.cursors)
            os.kill(os.getpid(), signal.SIGINT)

        usual = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                (threading.Thread(target=press).start(), reply.result())
        finally:
            signal.signal(signal.SIGINT, usual)
    assert reply.result().finish_reason == "cancelled"


def test_lazy_inputs_are_read_on_the_callers_thread(engine):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:

        def texts():
            yield from (text for (text,) in database.execute("VALUES ('a'), ('b')"))

        assert [row.input for row in engine.map(texts(), **SHORT)] == ["a", "b"]
        assert len(engine.embed(texts()).vectors) == 2


def test_an_interrupt_before_a_read_begins_leaves_no_coroutine_to_warn_of(engine, monkeypatch):
    steps = []

    def interrupted(step):
        steps.append(step)
        raise KeyboardInterrupt

    pieces = iter(engine.chat("Hi", max_tokens=2))
    monkeypatch.setattr("llamakv.api.blocking.block_here", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(pieces)
    assert [step.cr_frame for step in steps] == [None]
