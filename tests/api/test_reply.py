"""The async facade, on asyncio and on trio."""

import asyncio
import threading

import anyio
import pytest

from llamakv import ContextOverflowError, Engine, EngineClosedError
from llamakv.core.feed import MAX_LAG
from tests.engines import ENDLESS, held, random_tokens, worker_of

pytestmark = pytest.mark.anyio
LETTERS = {"logit_bias": dict.fromkeys(range(97, 123), 99), "seed": 0}


@pytest.fixture
async def engine(tiny_model):
    async with Engine(tiny_model(), n_threads=1, speculation=False) as engine:
        yield engine
        if engine.health():
            await engine.run(worker_of(engine).session.scheduler.pool.check)


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.002)


async def parked(engine):
    """An endless reply that has paused for its one reader."""
    reply = engine.complete("Go", **LETTERS)
    view = aiter(reply)
    await until(lambda: [r.state for r in engine.stats().requests] == ["parked"])
    return reply, view


async def test_every_view_starts_at_the_beginning_and_they_run_together(engine):
    reply, texts = engine.complete("Go", max_tokens=600, **LETTERS), []

    async def read():
        texts.append("".join([text async for text in reply]))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(read)
        tasks.start_soon(read)
    await read()
    result = await reply
    assert texts == [result.text] * 3
    assert (reply.token_ids, reply.token_count) == (result.token_ids, 600)
    assert 0 <= result.timings.queued < result.timings.first_token < result.timings.total


async def test_the_work_starts_at_the_call(engine):
    reply = engine.complete("Go", max_tokens=600, **LETTERS)
    await until(lambda: reply.token_count == 600)


async def test_generation_pauses_only_while_every_reader_lags(engine):
    reply, slow = await parked(engine)
    assert MAX_LAG <= reply.token_count < 2000
    assert (engine.stats().queued, engine.stats().running) == (1, 0)
    assert (await reply).finish_reason == "length"
    assert "".join([text async for text in slow]) == (await reply).text


async def test_a_reader_that_leaves_does_not_hold_the_reply_up(engine):
    reply, view = await parked(engine)
    del view
    await until(lambda: not engine.stats().requests)
    assert reply.token_count > 2000


@pytest.mark.parametrize("way", ["call", "thread", "with", "drop"])
async def test_ways_to_cancel(engine, way):
    reply, view = await parked(engine)
    count = reply.token_count
    if way == "call":
        reply.cancel()
    elif way == "thread":
        await anyio.to_thread.run_sync(reply.cancel)
    elif way == "with":
        async with reply:
            pass
    else:
        del reply, view
    await until(lambda: not engine.stats().requests)
    assert engine.stats().completion_tokens == count
    if way != "drop":
        result = await reply
        assert (result.finish_reason, len(result.text)) == ("cancelled", count)


async def test_a_cancel_event_stops_a_reply_within_a_step(engine):
    event = threading.Event()

    def set_at_ten(tokens, logits):
        if len(tokens) == 10:
            event.set()
        return logits

    result = await engine.complete([1], cancel_event=event, logits_processor=set_at_ten, **ENDLESS)
    assert (result.finish_reason, len(result.token_ids)) == ("cancelled", 10)


@pytest.mark.parametrize("wait", [lambda reply: reply.result(), lambda reply: anext(aiter(reply))])
async def test_queued_requests_whose_callers_have_left_decode_nothing(engine, wait):
    with held(engine):
        replies = [engine.complete(random_tokens(50, n)) for n in range(5)]
        for reply in replies:
            with anyio.move_on_after(0.01):
                await wait(reply)
    assert [(await reply).finish_reason for reply in replies] == ["cancelled"] * 5
    assert engine.stats().decoded_tokens == 0


async def test_a_cancelled_task_gets_no_more_text_even_if_some_is_waiting(engine):
    reply, view = await parked(engine)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await anext(view)
    assert scope.cancelled_caught
    assert (await reply).finish_reason == "cancelled"


async def test_entering_a_reply_raises_its_own_error(engine):
    reply = engine.complete(random_tokens(3000))
    with pytest.raises(ContextOverflowError):
        await reply.__aenter__()
    with pytest.raises(ContextOverflowError):
        await anext(aiter(reply))


async def test_the_users_exceptions_come_out_as_they_are(tiny_model):
    async def fail_inside():
        async with Engine(tiny_model()) as engine, engine.chat("Hi"):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await fail_inside()


async def test_run_uses_the_worker_and_returns_or_raises(engine):
    assert (await engine.run(threading.current_thread)).name == "llamakv-worker"
    assert await engine.run(pow, 2, 5) == 32
    with pytest.raises(SystemExit):
        await engine.run(exit_now)
    assert engine.health().ok


def exit_now():
    raise SystemExit


async def test_closing_fails_what_is_pending_even_from_a_cancelled_task(tiny_model):
    engine = await Engine.open(tiny_model(), parallel=1)
    reply, _view = await parked(engine)

    async def close():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await engine.aclose()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(close)
    assert worker_of(engine).ended.done()
    await engine.aclose()
    assert engine.health().state == "closed"
    for use in (lambda: reply, lambda: engine.chat("Hi"), engine.reset, engine.__aenter__):
        with pytest.raises(EngineClosedError, match="closed"):
            await use()


async def test_an_engine_that_is_not_open_says_how_to_open_it(tiny_model):
    with pytest.raises(EngineClosedError, match="async with"):
        Engine(tiny_model()).chat("Hi")


async def test_the_loop_runs_during_a_load_and_can_cancel_it(tiny_model):
    reached, go_on, stages = threading.Event(), threading.Event(), []

    def on_progress(progress):
        stages.append(progress.stage)
        reached.set()
        go_on.wait()

    engine = Engine(tiny_model(), on_progress=on_progress)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(engine.__aenter__)
        await until(reached.is_set)
        assert engine.health().state == "loading"
        tasks.cancel_scope.cancel()
    go_on.set()
    await engine.aclose()
    assert stages == ["load"]


async def test_prompts_are_rendered_on_neither_the_loop_nor_the_worker(engine, monkeypatch):
    template, threads = worker_of(engine).session.prompts._chat._template, []
    monkeypatch.setattr(
        template, "render", lambda _: threads.append(threading.current_thread().name) or "Hi"
    )
    await engine.chat("Hi", max_tokens=1)
    assert set(threads) == {"llamakv-prompts"}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_eight_threads_and_eight_tasks_each_get_their_own_answer(engine):
    async def ask(n):
        prompt = await engine.tokenize(f"Caller {n} asks")
        return (await engine.complete(prompt, max_tokens=12, **ENDLESS)).token_ids

    alone = [await ask(n) for n in range(16)]
    await engine.reset()
    in_threads = [asyncio.to_thread(asyncio.run, ask(n)) for n in range(8)]
    assert await asyncio.gather(*in_threads, *map(ask, range(8, 16))) == alone
    assert len(set(map(tuple, alone))) > 8


def test_a_request_is_accepted_before_the_worker_can_fail_it(open_engine, monkeypatch):
    """Or a server would answer the same failure now with a status, and now with an event."""
    engine, accepted = open_engine(), []
    intake = worker_of(engine).intake
    send = intake._send

    def spy(command):
        accepted.append(command.request.feed.accepted.done())
        send(command)

    with monkeypatch.context() as patch:
        patch.setattr(intake, "_send", spy)
        engine.chat("a", max_tokens=1).result()
    assert accepted == [True]
