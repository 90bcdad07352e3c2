"""Operations on conversations and document sets, each checked against what the manual says."""

import asyncio
import contextlib

from llamakv import BusyError, ContextOverflowError
from tests.soak.calls import refusable
from tests.soak.readers import read
from tests.soak.scene import borrowed, expect, perhaps_cancelled

_MOST_CHATS, _MOST_SETS, _MOST_MESSAGES = 8, 2, 16


@contextlib.contextmanager
def _chat(scene, dice):
    def make():
        options = {"system": dice.choice(scene.stems[1:4])} | scene.scope(dice)
        if dice.chance(0.5):
            options |= {
                "max_context": dice.randint(80, 140),
                "overflow": scene.policy(dice, turns=True),
            }
        return scene.engine.conversation(**options)

    with borrowed(scene.chats, dice, make, _MOST_CHATS) as chat, refusable(scene):
        if len(chat.messages) > _MOST_MESSAGES:
            chat.reset()
        yield chat


@contextlib.contextmanager
def _undone_on_failure(chat):
    before = chat.messages
    try:
        yield before
    except (BusyError, ContextOverflowError):
        # A turn that has run a tool stays.
        added = [message["role"] for message in chat.messages[len(before) :]]
        kept = chat.messages == before or "tool" in added
        expect(kept, "A failed turn leaves nothing", before, chat.messages)
        raise


async def send(scene, dice):
    with _chat(scene, dice) as chat, _undone_on_failure(chat) as before:
        asked = [*before, {"role": "user", "content": dice.words(2)}]
        reply = chat.send(asked[-1]["content"], **dice.options())
        result = await read(scene, dice, reply)
        *start, last = chat.messages
        expect(start == asked, "A turn only adds to the history", asked, start)
        expect(last["content"] == result.text, "The history has the reply", last, result)
        await _check_prompt(scene, chat, reply, asked)


async def _check_prompt(scene, chat, reply, messages):
    """However a history came about, the model reads what a plain chat would give it."""
    prompt, engine = reply._tool_loop.generations[0]._request.prompt, scene.engine
    if prompt is not None and chat._frame is None:
        token_map, plain = prompt.token_map, await engine.tokenize(messages, cache_salt="nobody")
        tokens = prompt.tokens if token_map is None else token_map.logical
        # Sampled ids bring back the outer whitespace of replies.
        ours, whole = ["".join((await engine.detokenize(t)).split()) for t in (tokens, plain)]
        right = whole.endswith(ours) if token_map and token_map.base else whole == ours
        expect(right, "The prompt spells the history", ours, whole)


async def send_tools(scene, dice):
    with _chat(scene, dice) as chat, _undone_on_failure(chat):
        await read(scene, dice, chat.send(dice.words(2), **dice.tools(scene)))


async def interrupt(scene, dice):
    """Truncate a reply, at any time up to the middle of the next one."""
    with _chat(scene, dice) as chat:
        at, heard, later = len(chat.messages) + 1, dice.randint(0, 6), None
        async with chat.send(dice.words(2), **dice.options()) as reply:
            await asyncio.sleep(dice.moment())
            if late := dice.chance(0.4):
                await reply
                later = chat.send(dice.words(1), **dice.options())
            least = reply._feed.text()[:heard]
            await asyncio.to_thread(reply.truncate, heard)
        if late:
            await later
        most, kept = (await reply).text[:heard], chat.messages[at]["content"]
        expect(most.startswith(kept) and kept.startswith(least), "What was heard stays", kept, most)


async def resume(scene, dice):
    with _chat(scene, dice) as chat, _undone_on_failure(chat) as before:
        if before and before[-1]["role"] == "assistant" and "tool_calls" not in before[-1]:
            result = await read(scene, dice, chat.resume(**dice.options()))
            *start, last = chat.messages
            whole = before[-1]["content"].removesuffix("\ufffd") + result.text
            expect((start, last["content"]) == (before[:-1], whole), "It goes on", before, last)


async def fork(scene, dice):
    """Also in mid-reply, which the copy must not see."""
    with _chat(scene, dice) as chat:
        before = chat.messages
        reply = chat.send(dice.words(1), **dice.options())
        await asyncio.sleep(dice.moment())
        copied = (copy := chat.fork()).messages
        await read(scene, dice, reply)
        apart = copy.messages == copied and copied in (before, chat.messages)
        expect(apart, "A fork is a copy", before, copied, chat.messages)
        scene.chats.append(copy)


async def edit(scene, dice):
    with _chat(scene, dice) as chat:
        messages = chat.messages
        if turns := [n for n, message in enumerate(messages) if message["role"] == "user"]:
            back = dice.randint(1, len(turns))
            if dice.chance(0.5):
                chat.rewind(back)
                del messages[turns[-back] :]
            else:
                messages[turns[-back]]["content"] = dice.words(2)
                chat.messages = messages
        expect(chat.messages == messages, "An edit holds", messages, chat.messages)


async def warm(scene, dice):
    with _chat(scene, dice) as chat:
        for count in (1, 3):
            chat.warm(dice.words(count))
            await asyncio.sleep(dice.moment())


async def compact(scene, dice):
    with _chat(scene, dice) as chat:
        before = chat.messages
        await perhaps_cancelled(scene, dice, chat.compact(scene.policy(dice, turns=True)))
        expect(chat.messages == before, "A drop keeps the messages", before, chat.messages)


async def save_and_load(scene, dice):
    path = scene.folder / f"{dice.random()}.llamakv"

    async def both(chat):
        loaded = await scene.engine.load_conversation(await chat.save(path))
        messages = loaded.messages[bool(chat._frame) :]  # Documents become a first message.
        expect(messages == chat.messages, "A file keeps the messages", messages, chat.messages)
        counts = loaded.token_count, chat.token_count
        expect(counts[0] == counts[1] or chat._frame, "And the drops", counts, chat.messages)
        scene.chats.append(loaded)

    with _chat(scene, dice) as chat:
        await perhaps_cancelled(scene, dice, both(chat))
    path.unlink(missing_ok=True)


async def save_twice(scene, dice):
    """A save of the whole history is still under way when that of a cleared one begins."""
    path = scene.folder / f"{dice.random()}.llamakv"
    with _chat(scene, dice) as chat:
        copy = chat.fork()
    copy.messages = [*copy.messages, {"role": "user", "content": scene.prompt(dice)}]
    first = asyncio.create_task(copy.save(path))
    try:
        await asyncio.sleep(dice.moment() / 8)
        copy.reset()
        await copy.save(path)
    finally:
        await first
    messages = (await scene.engine.load_conversation(path)).messages[bool(copy._frame) :]
    expect(messages == copy.messages, "A file keeps the last save", messages, copy.messages)
    path.unlink()


async def _documents(scene, dice):
    if len(scene.sets) < _MOST_SETS:
        options = {"system": "Answer."} | scene.scope(dice)
        if dice.chance(0.3):
            options |= {"max_context": 200, "overflow": scene.policy(dice)}
        docs = await scene.engine.documents(**options)
        await docs.add("a", scene.stems[3])
        scene.sets.append(docs)
    return scene.sets.pop(dice.randrange(len(scene.sets)))


async def change_documents(scene, dice):
    with refusable(scene):
        docs = await _documents(scene, dice)
        texts = {name: dice.choice(scene.stems[1:4]) for name in dice.sample("abc", 2)}
        before, changed = docs.texts, False
        try:
            changed = await perhaps_cancelled(scene, dice, docs.sync(texts))
        finally:
            expect(docs.texts == (texts if changed else before), "A change is whole", docs.texts)
        scene.sets.append(docs)


async def ask_documents(scene, dice):
    with refusable(scene):
        scene.sets.append(docs := await _documents(scene, dice))
        if dice.chance(0.2):
            scene.chats.append(docs.conversation())
        await read(scene, dice, docs.ask(dice.words(2), **dice.options()))


async def reopen_documents(scene, dice):
    path = scene.folder / f"{dice.random()}.llamakv"
    with refusable(scene):
        docs = await _documents(scene, dice)
        again = await scene.engine.documents(await docs.save(path), create=False)
        same = again.texts == docs.texts and again.token_count == docs.token_count
        expect(same, "A file keeps the set", again, docs)
        scene.sets.append(again)
    path.unlink(missing_ok=True)


WEIGHTS = {
    send: 12,
    send_tools: 0.3,
    interrupt: 4,
    resume: 3,
    fork: 3,
    edit: 4,
    warm: 3,
    compact: 2,
    save_and_load: 1,
    save_twice: 1,
    change_documents: 1,
    ask_documents: 3,
    reopen_documents: 0.5,
}
