"""Callers that are not on asyncio: trio, and blocking code, which Ctrl-C may stop anywhere."""

import functools

import trio

from llamakv import BlockingEngine
from llamakv.core.threads import spawn
from llamakv.core.waiting import result_of
from tests.faults import interrupted
from tests.soak.scene import expect, weather

_MOST_POINTS = 300


def _on_a_thread(work):
    @functools.wraps(work)
    async def operation(scene, dice):
        await result_of(spawn("soak", lambda: work(scene, dice)))

    return operation


def _blocking(scene):
    engine = BlockingEngine.__new__(BlockingEngine)
    engine._inner = scene.engine
    return engine


def _check_turn(chat, pieces, result):
    expect("".join(pieces) == result.text, "Streamed text is the whole text", pieces, result)
    expect(chat.messages[-1]["content"] == result.text, "The history has the reply", result)


@_on_a_thread
def on_trio(scene, dice):
    trio.run(
        dice.choice((_trio_turn, _trio_turn, _trio_cancel, _trio_rows, _trio_tool)), scene, dice
    )


async def _trio_turn(scene, dice):
    chat = scene.engine.conversation(system=scene.prompt(dice), **scene.scope(dice))
    async with chat.send(dice.words(2), **dice.options()) as reply:
        _check_turn(chat, [text async for text in reply], await reply)


async def _trio_cancel(scene, dice):
    options = scene.scope(dice) | {"max_tokens": 40, "ignore_eos": True}
    reply = scene.engine.complete(scene.prompt(dice), **options)
    with trio.move_on_after(dice.moment()) as scope:
        await reply
    expect(reply._tool_loop.cancelled == scope.cancelled_caught, "A cancel scope cancels")
    await reply


async def _trio_rows(scene, dice):
    texts = [dice.words(2) for _ in range(3)]

    async def slowly():
        for text in texts:
            await trio.sleep(0)
            yield text

    rows = [row async for row in scene.engine.map(slowly(), **dice.options())]
    expect([row.input for row in rows if not row.error] == texts, "Each row comes", rows)


async def _trio_tool(scene, dice):
    @functools.wraps(weather)
    async def on_this_loop(city):
        await trio.sleep(0)
        return weather(city)

    options = dice.tools(scene) | {"tools": [on_this_loop]}
    result = await scene.engine.chat(dice.words(2), **options)
    answers = [message["content"] for message in result.messages if message["role"] == "tool"]
    expect(all(text.startswith("snow") for text in answers), "A tool runs on trio", answers)


def _use(engine, chat, scene, dice):
    """One of the ways to use the blocking API."""
    options = dice.options() | {"priority": 0}
    match dice.randrange(5):
        case 0:
            engine.complete(scene.prompt(dice), **options).result()
        case 1:
            texts = [dice.words(1), dice.words(2)]
            rows = list(engine.map(texts, **options))
            expect([row.input for row in rows if not row.error] == texts, "Each row comes", rows)
        case 2:
            expect(engine.stats() and chat.token_count and chat.messages, "It reports")
        case _:
            with chat.send(dice.words(2), **options) as reply:
                _check_turn(chat, list(reply), reply.result())


@_on_a_thread
def blocking(scene, dice):
    engine = _blocking(scene)
    _use(engine, engine.conversation(system=scene.prompt(dice), **scene.scope(dice)), scene, dice)


async def ctrl_c(scene, dice):
    """It blocks the event loop, because only the main thread is ever interrupted."""
    engine = _blocking(scene)
    chat = engine.conversation(system=dice.choice(scene.stems[1:3]), **scene.scope(dice))
    moment = dice.randrange(dice.choice((_MOST_POINTS, 4 * _MOST_POINTS)))
    scene.seen["interrupted"] += interrupted(lambda: _use(engine, chat, scene, dice), moment)

    def go_on():
        chat.reset()
        chat.send("Hi", max_tokens=1).result()

    await result_of(spawn("soak", go_on))


WEIGHTS = {on_trio: 3, blocking: 3, ctrl_c: 2}
