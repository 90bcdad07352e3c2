"""Operations with pictures in their prompts."""

from tests.soak.calls import refusable
from tests.soak.readers import read
from tests.soak.scene import SALTS, expect
from tests.tiny_projectors import picture

_PICTURES = [picture(seed, 48, 32 + 16 * (seed % 2)) for seed in range(4)]


def _parts(dice):
    parts = [*dice.choices(_PICTURES, k=dice.choice((1, 1, 2))), dice.words(2)]
    return parts[::-1] if dice.chance(0.2) else parts


async def look(scene, dice):
    messages = [{"role": "user", "content": _parts(dice)}]
    reply = scene.engine.chat(messages, **dice.options(), **scene.scope(dice))
    scene.pictured[reply.id] = messages
    await read(scene, dice, reply)


async def discuss(scene, dice):
    """A conversation that starts with a picture, and may be forked or go through a file."""
    chat = scene.engine.conversation(cache_salt=dice.choice(SALTS))
    with refusable(scene):
        for content in (_parts(dice), dice.words(2)):
            reply = chat.send({"role": "user", "content": content}, **dice.options())
            await read(scene, dice, reply)
            scene.pictured[reply.id] = (messages := chat.messages)[:-1]
            if dice.chance(0.3):
                path = await chat.save(scene.folder / f"{dice.random()}.llamakv")
                chat = await scene.engine.load_conversation(path)
                path.unlink()
            elif dice.chance(0.3):
                chat = chat.fork()
            # Under another salt, remembered replies could come and go between the two calls.
            both = (chat.messages, messages)
            kept, sent = [await scene.engine.tokenize(m, cache_salt="nobody") for m in both]
            expect(kept == sent, "A copy keeps the pictures", chat.messages)


WEIGHTS = {look: 4, discuss: 1}
