"""Operations that are plain calls of the engine."""

import asyncio
import contextlib
import gc
import threading
import weakref

import numpy as np

from llamakv import ContextOverflowError, Engine, OutputError, StorageError
from tests.engines import worker_of
from tests.soak.readers import read
from tests.soak.scene import N_CTX, SALTS, Verdict, expect, perhaps_cancelled


def _options(scene, dice):
    return dice.options() | scene.scope(dice) | {"cache": dice.chance(0.95)}


async def chat(scene, dice):
    reply = scene.engine.chat(dice.words(2), system=scene.prompt(dice), **_options(scene, dice))
    await read(scene, dice, reply)


async def complete(scene, dice):
    await read(scene, dice, scene.engine.complete(scene.prompt(dice), **_options(scene, dice)))


async def prefill(scene, dice):
    reply = scene.engine.prefill(scene.prompt(dice), **scene.scope(dice))
    await perhaps_cancelled(scene, dice, reply)


async def long_reply(scene, dice):
    options = _options(scene, dice) | {"max_tokens": dice.randint(20, 40), "ignore_eos": True}
    await read(scene, dice, scene.engine.complete(scene.prompt(dice), **options))


async def crowd(scene, dice):
    """Several arrive together with one new prefix."""
    system, salt = scene.prompt(dice), dice.choice(SALTS)

    async def one():
        options = dice.options() | {"system": system, "cache_salt": salt}
        await read(scene, dice, scene.engine.chat(dice.words(1), **options))

    outcomes = await asyncio.gather(*(one() for _ in range(4)), return_exceptions=True)
    # A full queue must not hide another's fault.
    for error in sorted(filter(None, outcomes), key=lambda e: "queue is full" in str(e)):
        raise error


async def abandon(scene, dice):
    """Leave a reply that has no limit: by dropping it, or through its event."""
    event = threading.Event()
    options = _options(scene, dice) | {"max_tokens": None, "stop": None, "ignore_eos": True}
    reply = scene.engine.complete(scene.prompt(dice), cancel_event=event, **options)
    await asyncio.sleep(dice.moment() / 4)
    if dice.chance(0.5):
        event.set()
        result = await reply
        full = result.usage.total_tokens >= N_CTX
        expect(result.finish_reason == "cancelled" or full, "An event cancels", result)


async def fill_the_pool(scene, dice):
    tokens = await scene.engine.tokenize(scene.stems[-1])
    count = N_CTX + dice.randint(-3, 1)
    try:
        await read(
            scene, dice, scene.engine.complete((tokens * N_CTX)[:count], **_options(scene, dice))
        )
    except ContextOverflowError:
        expect(count >= N_CTX, "A prompt that fits is served", count)
    else:
        expect(count < N_CTX, "A prompt that is too long is refused", count)


async def drop(scene, dice):
    """Drop tokens in a prompt, or in mid-reply."""
    prompt = await scene.engine.tokenize(f"{scene.prompt(dice)} {scene.stems[2]}")
    limit = max(24, len(prompt) + dice.randint(-20, 4))
    options = _options(scene, dice) | {"max_context": limit, "overflow": scene.policy(dice)}
    with refusable(scene):
        result = await read(scene, dice, scene.engine.complete(prompt, **options))
        held = result.usage.total_tokens - result.usage.dropped_tokens
        expect(held <= limit + 1 or not result.token_ids, "max_context holds", limit, result)


@contextlib.contextmanager
def refusable(scene):
    """A history may outgrow its context, and a policy may find nothing to drop."""
    try:
        yield
    except ContextOverflowError:
        scene.seen["overflow"] += 1


async def typed(scene, dice):
    most = 60 if dice.chance(0.8) else 3
    options = _options(scene, dice) | {"max_tokens": most, "stop": None, "schema": Verdict}
    options["thinking"] = False
    try:
        result = await read(scene, dice, scene.engine.chat(scene.prompt(dice), **options))
    except OutputError as error:
        expect(len(error.result.token_ids) >= most, "Only a cut-off output is invalid", error)
    else:
        if result.finish_reason != "cancelled":
            expect(result.parsed == Verdict.model_validate_json(result.text), "It parses", result)


async def tools(scene, dice):
    options = dice.tools(scene)
    result = await read(scene, dice, scene.engine.chat(dice.words(2), **options))
    cut_off = result.finish_reason == "length" and len(result.messages) == 1
    if result.finish_reason != "cancelled" and not cut_off:
        expect(len(result.messages) > 2, "A required call is made", result)
        scene.seen["tool run"] += 1
        call, answer, *_ = result.messages
        expect(answer["tool_call_id"] == call["tool_calls"][0]["id"], "A call is run", result)
        expect(answer["content"].endswith(("Oslo", "Rome")), "Its result comes back", result)


async def map_rows(scene, dice):
    texts, ordered = [dice.words(2) for _ in range(dice.randint(0, 6))], dice.chance(0.5)
    options, got = _options(scene, dice) | {"system": dice.choice(scene.stems[1:])}, []

    async def slowly():
        for text in texts:
            await asyncio.sleep(0)
            yield text

    async def take():
        inputs = texts if dice.chance(0.5) else slowly()
        async for row in scene.engine.map(inputs, ordered=ordered, **options):
            expect(row.error is None and row.input == texts[row.index], "A row is served", row)
            got.append(row.index)

    if await perhaps_cancelled(scene, dice, take()):
        expect((got if ordered else sorted(got)) == [*range(len(texts))], "Each row comes", got)


async def embed(scene, dice):
    texts = dice.choices(scene.stems[1:], k=dice.randint(1, 3))

    async def check():
        for text, vector in zip(texts, (await scene.engine.embed(texts)).vectors, strict=True):
            cosine = np.dot(vector, scene.vectors.setdefault(text, vector))
            expect(cosine > 0.99, "A text has one embedding", text, cosine)

    await perhaps_cancelled(scene, dice, check())


async def fail_alone(scene, dice):
    def broken(tokens, logits):
        raise ZeroDivisionError

    with contextlib.suppress(ZeroDivisionError):
        result = await scene.engine.complete(scene.prompt(dice), logits_processor=broken)
        expect(False, "A processor's error reaches its caller", result)


async def stranger(scene, dice):
    """A new tenant finds nothing of a prompt that others send all the time, nor after its reset."""
    salt, prompt = f"tenant {dice.random()}", dice.choice(scene.stems[2:5])
    options = scene.scope(dice) | {"cache_salt": salt, "max_tokens": 1}
    for promise in ("Salts never share", "A reset leaves nothing"):
        result = await scene.engine.complete(prompt, **options)
        expect(result.usage.cached_tokens == result.cache.matched_tokens == 0, promise, result)
        if dice.chance(0.7) or not await try_reset(scene, cache_salt=salt):
            return


async def reset(scene, dice):
    scope = {} if dice.chance(0.3) else {"cache_salt": dice.choice(SALTS)}
    await perhaps_cancelled(scene, dice, try_reset(scene, **scope))


async def try_reset(scene, **scope):
    try:
        await scene.engine.reset(**scope)
    except StorageError as error:
        broken = "own cache" in str(error) or "valkey cache" in str(error)
        expect(scope and broken, "Only a broken tier fails a reset", error)
        return False
    return True


async def second_engine(scene, dice):
    """One that comes and goes takes its vocabulary along, also after it has compiled a grammar."""
    async with Engine(scene.model, n_ctx=256, n_threads=1, parallel=1) as engine:
        await engine.complete("Say", regex="yes|no")
        tokenizer = weakref.ref(worker_of(engine).session.prompts.tokenizer)
    del engine
    for _ in range(20):  # Another thread may be about to let go of it.
        gc.collect()
        if tokenizer() is None:
            return
        await asyncio.sleep(0.02)
    expect(False, "A closed engine is freed")


async def check_pool(scene, dice):
    """Between any two steps, and not only at rest."""
    await asyncio.sleep(dice.moment())
    await scene.engine.run(scene.engine._port._worker.session.scheduler.pool.check)


WEIGHTS = {
    chat: 10,
    complete: 10,
    prefill: 2,
    long_reply: 3,
    crowd: 1,
    abandon: 3,
    fill_the_pool: 0.3,
    drop: 3,
    typed: 2,
    tools: 0.7,
    map_rows: 1,
    embed: 0.5,
    fail_alone: 1,
    stranger: 3,
    reset: 1,
    second_engine: 0.1,
    check_pool: 5,
}
