"""A job's replies as one stream of server-sent events, which is never silent for long."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import replace

from llamakv.api.engine import Engine
from llamakv.api.reply import Reply
from llamakv.core.errors import OutputError
from llamakv.core.events import Done, Event, ToolCallDelta
from llamakv.core.results import Result
from llamakv.protocol.job import Job, PromptProgress, Writer

# Proxies and clients give up on a silent stream, and a long prompt is silent for minutes.
KEEP_ALIVE_SECONDS = 15.0
TICK_SECONDS = 1.0
"""How often a stream looks at its prompts' progress, and at how long it has been silent."""
# A client that stops reading fills this queue, and the engine then pauses its reply.
_MOST_WAITING = 256

_Item = tuple[int, Event | ToolCallDelta | Exception] | None
"""A reply's index with its event or its error, or None for a tick."""


class Stream:
    """The events of replies as they come, in the wire's form."""

    def __init__(self, engine: Engine, job: Job, replies: list[Reply], writer: Writer) -> None:
        self._engine = engine
        self._replies = replies
        self._writer = writer
        self._waiting = asyncio.Queue[_Item](_MOST_WAITING)
        self._results: dict[int, Result] = {}
        self._reading = set(range(len(replies)) if job.wants_progress else ())
        """The replies whose progress is wanted, and which have had no event yet."""
        self._began_at = self._sent_at = time.monotonic()

    def results(self) -> list[Result]:
        return [self._results[index] for index in sorted(self._results)]

    async def events(self) -> AsyncGenerator[str, None]:
        tasks = [asyncio.create_task(self._forward(n)) for n in range(len(self._replies))]
        tasks.append(asyncio.create_task(self._tick()))
        try:
            text = self._writer.start()
            while len(self._results) < len(self._replies):
                if text and self._waiting.empty():  # Events that have come go out in one send.
                    yield text
                    text = ""
                    self._sent_at = time.monotonic()
                if (item := await self._waiting.get()) is None:
                    text += await self._progress(sorted(self._reading))
                    if not text and time.monotonic() - self._sent_at >= KEEP_ALIVE_SECONDS:
                        text = self._writer.keep_alive()
                    continue
                index, event = item
                if isinstance(event, Exception):
                    yield text
                    raise event
                if index in self._reading:
                    self._reading.remove(index)
                    text += await self._progress([index])
                text += self._writer.event(index, event)
                if isinstance(event, Done):
                    self._results[index] = event.result
            yield text + self._writer.end(self.results())
        finally:
            for task in tasks:
                task.cancel()

    async def _progress(self, indices: list[int]) -> str:
        if not indices:
            return ""
        unfinished = {request.id: request for request in self._engine.stats().requests}
        seconds = time.monotonic() - self._began_at
        text = ""
        for index in indices:
            reply = self._replies[index]
            if request := unfinished.get(reply.id):
                counts = request.prompt_tokens, request.cached_tokens, request.prefilled_tokens
            else:
                usage = (await result_of(reply)).usage
                counts = usage.prompt_tokens, usage.cached_tokens, usage.prompt_tokens
            text += self._writer.progress(index, PromptProgress(*counts, seconds))
        return text

    async def _forward(self, index: int) -> None:
        try:
            async for event in self._replies[index].events(partials=False, deltas=True):
                await self._waiting.put((index, event))
        except OutputError as error:
            await self._waiting.put((index, Done(_unfinished(error))))
        except Exception as error:
            await self._waiting.put((index, error))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            with contextlib.suppress(asyncio.QueueFull):
                self._waiting.put_nowait(None)


async def result_of(reply: Reply) -> Result:
    try:
        return await reply
    except OutputError as error:
        return _unfinished(error)


def _unfinished(error: OutputError) -> Result:
    """Neither protocol has an error for output that misses its schema."""
    return replace(error.result, finish_reason="length")
