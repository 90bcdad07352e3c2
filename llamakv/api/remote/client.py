"""Send requests from a thread of our own, so that callers need no particular event loop."""

import asyncio
import contextlib
import contextvars
import json
import threading
from collections.abc import Coroutine, Mapping
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from typing import Any, TypeVar

from llamakv.api.remote.answer import Answer
from llamakv.api.remote.connection import Connection, Post, Server
from llamakv.api.tracing import trace_headers
from llamakv.core.errors import EngineClosedError, InvalidRequestError
from llamakv.core.feed import Feed
from llamakv.core.options import Settings
from llamakv.core.waiting import result_of

T = TypeVar("T")

_POLL_SECONDS = 0.02


class RemoteGeneration:
    """One request to a server. Implements `llamakv.api.tool_loop.loop.Generation`."""

    def __init__(self, feed: Feed, answer: Answer, loop: asyncio.AbstractEventLoop) -> None:
        self.feed = feed
        self.answer = answer
        self._loop = loop
        self.continued: list[int] = []
        self.stop = asyncio.Event()

    @property
    def sampled(self) -> list[int]:
        return self.answer.token_ids[:]

    def cancel(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            if not self.feed.outcome.done():
                self._loop.call_soon_threadsafe(self.stop.set)

    def resume(self) -> None:
        """It never pauses: a server would give up on a reader that does."""


class Client:
    """A connection on a thread and an event loop of its own. `extra` goes into every body."""

    def __init__(self, server: Server, extra: Mapping[str, Any]) -> None:
        self.ended: Future[None] = Future()
        self._server = server
        self._extra = extra
        self._loop = asyncio.new_event_loop()
        self._generations: set[RemoteGeneration] = set()
        self._fetches: set[Future[bytes]] = set()
        self._closed = False
        self._closing = asyncio.Event()
        self._lock = threading.RLock()
        threading.Thread(target=self._run, name="llamakv-remote", daemon=True).start()

    def check(self) -> None:
        if self._closed:
            raise EngineClosedError("The engine is closed. Open a new one.")

    def begin(self, post: Post, answer: Answer, settings: Settings, feed: Feed) -> RemoteGeneration:
        post = self._completed(post)
        generation = RemoteGeneration(feed, answer, self._loop)
        with self._lock:
            self.check()
            self._generations.add(generation)
            self._start(self._serve(generation, post, settings))
        return generation

    async def fetch(self, post: Post) -> bytes:
        """The body of an answer that is not streamed. A cancel ends the request."""
        post = self._completed(post)

        async def work() -> bytes:
            return await self._connection.fetch(post)

        with self._lock:
            self.check()
            self._fetches.add(fetched := self._start(work()))
        try:
            return await result_of(fetched)
        except CancelledError:
            self.check()
            raise
        finally:
            fetched.cancel()
            self._fetches.discard(fetched)

    def close(self) -> None:
        """Begin to close, without waiting."""
        with self._lock:
            if not self._closed:
                self._closed = True
                for generation in list(self._generations):
                    generation.cancel()
                for fetched in list(self._fetches):
                    fetched.cancel()
                self._loop.call_soon_threadsafe(self._closing.set)

    def _completed(self, post: Post) -> Post:
        body = {**post.body, **self._extra}
        try:
            json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"The request cannot be sent as JSON: {error}.") from None
        return replace(post, body=body, headers=trace_headers())

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        # The caller's context may say that this is trio, which the HTTP client would believe.
        return contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)

    def _run(self) -> None:
        self._connection = Connection(self._server)
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_closed())
        self.ended.set_result(None)

    async def _until_closed(self) -> None:
        await self._closing.wait()
        while self._generations:
            await asyncio.sleep(0.001)
        await self._connection.aclose()

    async def _serve(self, generation: RemoteGeneration, post: Post, settings: Settings) -> None:
        work = asyncio.create_task(
            self._connection.stream(post, generation.answer, generation.feed)
        )
        stop = asyncio.create_task(generation.stop.wait())
        try:
            while not (work.done() or generation.stop.is_set() or settings.cancel_is_set):
                await asyncio.wait(
                    (work, stop),
                    timeout=_POLL_SECONDS if settings.cancel_event else None,
                    return_when="FIRST_COMPLETED",
                )
            stop.cancel()
            if cancelled := work.cancel():
                await asyncio.wait((work,))
                self.check()
            if not work.cancelled():
                work.result()
            generation.feed.finish(generation.answer.result(cancelled=cancelled))
        except Exception as error:
            generation.feed.fail(error)
        finally:
            self._generations.discard(generation)
