"""Run a job on an engine, and send its answer whole or as a stream."""

import asyncio
from functools import partial
from typing import Any

from llamakv.api.engine import Engine
from llamakv.api.reply import Reply
from llamakv.core.options import RANDOM_SEEDS
from llamakv.core.results import Result
from llamakv.protocol.job import Job, Writer
from llamakv.server.exchange import Exchange
from llamakv.server.long_chats import LongChats
from llamakv.server.streaming import Stream, result_of

_TOKENIZING = ("add_bos", "parse_special", "suffix", "files")


async def answer(
    exchange: Exchange, engine: Engine, job: Job, writer: Writer, long_chats: LongChats
) -> list[Result]:
    """However this ends, every reply is cancelled."""
    if job.wants_prompt_ids:
        writer.prompt_ids = [await prompt_ids(engine, job, prompt) for prompt in job.prompts]
    replies: list[Reply] = []
    try:
        start: Any = engine.chat if job.chat else engine.complete
        if long_chats.takes(job):
            start = partial(long_chats.send, engine)
        seed = job.options.get("seed", engine.config.defaults.get("seed"))
        for prompt in job.prompts:
            for choice in range(job.n):  # With one seed, all choices would be the same.
                own = {} if seed in RANDOM_SEEDS else {"seed": seed + choice * (-1) ** (seed < 0)}
                replies.append(start(prompt, **job.options | own))
                # One at a time, so that a bad prompt is copied once, and other streams go on.
                await replies[-1].__aenter__()
        if job.stream:
            stream = Stream(engine, job, replies, writer)
            await exchange.stream(stream.events(), writer.fail)
            return stream.results()
        # Together, so that the first to fail ends them all.
        results = await asyncio.gather(*map(result_of, replies))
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
    options = {name: job.options[name] for name in _TOKENIZING if name in job.options}
    return await engine.tokenize(prompt, **options)
