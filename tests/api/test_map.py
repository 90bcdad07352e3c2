import itertools

import anyio
import pytest

from llamakv import BusyError, ContextOverflowError, Engine, InvalidRequestError, OutputError, Rows
from tests.engines import ENDLESS, held, until, worker_of
from tests.fakes import Rig

SHORT = {"max_tokens": 4, **ENDLESS}


def test_rows_come_in_order_each_with_its_own_result_or_error(engine):
    inputs = ["a", "", "b" * 3000, [{"role": "user", "content": "c"}], 5]
    rows = list(engine.map(inputs, choices=["x"], thinking=False))
    assert [(row.index, row.input) for row in rows] == list(enumerate(inputs))
    assert [row.result and row.result.text for row in rows] == ["x", None, None, "x", None]
    assert [type(row.error) for row in rows[1:3]] == [InvalidRequestError, ContextOverflowError]
    [cut] = engine.map(["a"], schema=list[bool], max_tokens=1, thinking=False)
    assert isinstance(cut.error, OutputError)
    with pytest.raises(InvalidRequestError, match="list of prompts"):
        engine.map("abc")


def test_the_batch_stays_full_and_shared_instructions_are_computed_once(open_engine):
    engine = open_engine(parallel=8, speculation=False)
    context = worker_of(engine).session.loaded.context
    decode, unread = context.decode, [f"{n:03}" for n in range(64)]

    def decode_once_fed(runs):
        """A tiny model's steps can outrun the thread that reads the inputs."""
        until(lambda: len(engine.stats().requests) >= 8 or not unread)
        return decode(runs)

    context.decode = decode_once_fed
    inputs = (unread.pop(0) for _ in range(64))
    rows = list(engine.map(inputs, system="Do. " * 100, max_tokens=30, **ENDLESS))
    computed = sum(r.result.usage.prompt_tokens - r.result.usage.cached_tokens for r in rows)
    assert computed < rows[0].result.usage.prompt_tokens + 64 * 20
    assert engine.stats().steps < 64 * 30 / 4


def test_an_endless_source_is_read_lazily_and_dropping_the_rows_cancels_them(open_engine):
    engine, numbers = open_engine(parallel=2, max_queue=1), itertools.count()
    rows = engine.map(map(str, numbers), ordered=False, **SHORT)
    assert next(rows).result.usage.completion_tokens == 4
    assert next(numbers) < 40
    del rows
    until(lambda: not engine.stats().requests)


def test_a_full_queue_only_delays_rows(open_engine):
    engine = open_engine(parallel=1, max_queue=0)
    with held(engine):
        other = engine.chat("a", max_tokens=300, **ENDLESS)
    assert [row.error for row in engine.map(["a", "b"], **SHORT)] == [None, None]
    assert other.result().finish_reason == "length"


@pytest.mark.anyio
@pytest.mark.parametrize("awaited", [False, True], ids=["a list", "an async source"])
async def test_rows_wait_for_a_full_queue_without_spinning(awaited):
    attempts = []

    def ask(given):
        attempts.append(given)
        raise BusyError("The queue is full.")

    async def source():
        yield "a"

    with anyio.move_on_after(0.3):
        await anext(Rows(source() if awaited else ["a"], ask, 2, ordered=True))
    assert 0 < len(attempts) < 20


def test_rows_before_a_failing_source_are_not_lost(engine):
    def source():
        yield from "ab"
        raise OSError("gone")

    rows = engine.map(source(), **SHORT)
    assert [next(rows).input, next(rows).input] == ["a", "b"]
    with pytest.raises(OSError, match="gone"):
        next(rows)


@pytest.mark.anyio
async def test_a_slow_async_source_holds_no_finished_row_back(tiny_model):
    seen = anyio.Event()

    async def source():
        yield "a"
        await seen.wait()
        for n in range(50):
            yield str(n)

    async with Engine(tiny_model(), n_threads=1) as engine:
        inputs = []
        async for row in engine.map(source(), **SHORT):
            seen.set()
            inputs.append(row.input)
    assert inputs == ["a", *map(str, range(50))]


def test_rows_give_their_place_and_their_steps_to_an_interactive_request():
    rig = Rig(parallel=2)
    rows = [rig.add([n, 1, 2], max_tokens=200, priority=-1) for n in range(3)]
    rig.step()
    urgent, before = rig.add([3, 3], max_tokens=20), len(rig.context.steps)
    rig.drain()
    assert [list(step) for step in rig.context.steps[before : before + 20]] == [[urgent]] * 20
    assert [len(row.sampled) for row in rows] == [200] * 3
