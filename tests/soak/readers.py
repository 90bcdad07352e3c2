"""Every way to read a reply, or to stop reading it."""

import asyncio

from llamakv import Done, Text
from tests.soak.scene import expect, perhaps_cancelled


async def read(scene, dice, reply):
    """The result, after reading or cancelling the reply in some way."""
    way = dice.choice(_WAYS)
    async with reply:
        await way(scene, dice, reply)
        result = await reply
    pieces = [text async for text in reply]
    expect("".join(pieces) == result.text, "Streamed text is the whole text", pieces, result)
    expect(result.usage.completion_tokens == len(result.token_ids), "Usage adds up", result)
    if way not in (_cancel, _cancel_task, _stall):
        expect(result.finish_reason != "cancelled", "Only a cancel cancels", result)
    scene.seen[f"finish {result.finish_reason}"] += 1
    return result


async def _wait(scene, dice, reply):
    await reply


async def _stream(scene, dice, reply):
    events = [event async for event in reply.events()]
    result, text = await reply, "".join(e.text for e in events if isinstance(e, Text))
    expect(text == result.text, "Streamed text is the whole text", events)
    expect([e for e in events if isinstance(e, Done)] == events[-1:], "Done comes last", events)


async def _speak(scene, dice, reply):
    sentences = [sentence async for sentence in reply.sentences()]
    text = (await reply).text
    right = all(text[s.start : s.end] == s.text for s in sentences)
    expect(right, "Sentences index the text", sentences, text)


async def _cancel(scene, dice, reply):
    await asyncio.sleep(dice.moment())
    await asyncio.to_thread(reply.cancel)


async def _cancel_task(scene, dice, reply):
    await perhaps_cancelled(scene, dice, _stream(scene, dice, reply), 1)


async def _stall(scene, dice, reply):
    """Stop reading until the engine has noticed. Then go on, wait for the result, or leave."""
    view = aiter(reply)
    await anext(view, None)
    while own := [r for r in scene.engine.stats().requests if r.id == reply.id]:
        if own[0].state == "parked":
            scene.seen["parked reader"] += 1
            break
        await asyncio.sleep(0.005)
    await asyncio.sleep(dice.moment())
    if dice.chance(0.3):
        reply.cancel()
    elif dice.chance(0.5):
        await reply
    async for _ in view:
        pass


_WAYS = (_wait, _wait, _stream, _stream, _speak, _cancel, _cancel_task, _stall)
