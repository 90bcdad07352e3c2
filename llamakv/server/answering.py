"""Run a job on an engine, and send its answer whole or as a stream."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from llamakv.api.engine import Engine
from llamakv.api.reply import Reply
from llamakv.core.errors import OutputError
from llamakv.core.events import Done, Event
from llamakv.core.results import Result
from llamakv.protocol.job import Job, Writer
from llamakv.server.exchange import Exchange

# Proxies and clients give up on a silent stream, and a long prompt is silent for minutes.
KEEP_ALIVE_SECONDS = 15.0
# A client that stops reading fills this queue, and the engine then pauses its reply.
_MOST_WAITING = 256

_Item = tuple[int, Event | Exception | None]


async def answer(exchange: Exchange, engine: Engine, job: Job, writer: Writer) -> list[Result]:
    """However this ends, every reply is cancelled."""
    if job.wants_prompt_ids:
        writer.prompt_ids = [await prompt_ids(engine, job, prompt) for prompt in job.prompts]
    replies: list[Reply] = []
    try:
        start: Any = engine.chat if job.chat else engine.complete
        seed = job.options.get("seed", engine.config.defaults.get("seed"))
        for prompt in job.prompts:
            for choice in range(job.n):  # With one seed, all choices would be the same.
                own = {} if seed is None else {"seed": seed + choice}
                replies.append(start(prompt, **job.options | own))
                # One at a time, so that a bad prompt is copied once, and other streams go on.
                await replies[-1].__aenter__()
        if job.stream:
            results: list[Result] = []
            await exchange.stream(_events(replies, writer, results), writer.fail)
            return results
        results = [await _result(reply) for reply in replies]
        await exchange.json(writer.whole(results))
        return results
    finally:
        for reply in replies:
            reply.cancel()


async def prompt_ids(engine: Engine, job: Job, prompt: Any) -> list[int]:
    if job.chat:
        return await engine.tokenize(prompt, **job.options)
    if not isinstance(prompt, str):
        return list(prompt)
    add_bos, parse_special = job.options["add_bos"], job.options["parse_special"]
    return await engine.tokenize(prompt, add_bos=add_bos, parse_special=parse_special)


async def _result(reply: Reply) -> Result:
    try:
        return await reply
    except OutputError as error:
        return _unfinished(error)


def _unfinished(error: OutputError) -> Result:
    """Neither protocol has an error for output that misses its schema."""
    return replace(error.result, finish_reason="length")


async def _events(
    replies: list[Reply], writer: Writer, ordered: list[Result]
) -> AsyncGenerator[str, None]:
    """The replies' events as they come, in the wire's form. `ordered` gets their results."""
    waiting: asyncio.Queue[_Item] = asyncio.Queue(_MOST_WAITING)
    tasks = [asyncio.create_task(_forward(n, reply, waiting)) for n, reply in enumerate(replies)]
    tasks.append(asyncio.create_task(_keep_alive(waiting)))
    results: dict[int, Result] = {}
    try:
        text = writer.start()
        while len(results) < len(replies):
            if text and waiting.empty():  # Events that have already come go out in one send.
                yield text
                text = ""
            index, item = await waiting.get()
            if item is None:
                text += ": keep-alive\n\n"
            elif isinstance(item, Exception):
                yield text
                raise item
            else:
                text += writer.event(index, item)
                if isinstance(item, Done):
                    results[index] = item.result
        ordered += [results[index] for index in range(len(replies))]
        yield text + writer.end(ordered)
    finally:
        for task in tasks:
            task.cancel()


async def _forward(index: int, reply: Reply, waiting: asyncio.Queue[_Item]) -> None:
    try:
        async for event in reply.events(partials=False):
            await waiting.put((index, event))
    except OutputError as error:
        await waiting.put((index, Done(_unfinished(error))))
    except Exception as error:
        await waiting.put((index, error))


async def _keep_alive(waiting: asyncio.Queue[_Item]) -> None:
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        with contextlib.suppress(asyncio.QueueFull):
            waiting.put_nowait((0, None))
