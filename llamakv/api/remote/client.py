"""Send requests from a thread of our own, so that callers need no particular event loop."""

import asyncio
import contextlib
import contextvars
import json
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import httpx2

from llamakv.api.remote.answer import Answer
from llamakv.api.remote.chunks import error_of
from llamakv.api.remote.events import read_events
from llamakv.core.errors import EngineClosedError, InvalidRequestError, LlamaKVError, RemoteError
from llamakv.core.feed import Feed
from llamakv.core.options import Settings

_RETRIED = (408, 429, 500, 502, 503, 504)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30
_POLL_SECONDS = 0.02
_OPTIONAL = ("return_token_ids", "stream_options")
"""Fields that only add to a result. A server that refuses one is asked without it."""


@dataclass(frozen=True, slots=True)
class Server:
    """Where a server is, and how patient to be with it."""

    url: httpx2.URL
    headers: Mapping[str, str]
    connect_timeout: float
    stall_timeout: float
    retries: int


class _Again(Exception):
    """An attempt has failed in a way that another may not."""

    def __init__(self, error: LlamaKVError, pause: float | None = None) -> None:
        self.error = error
        self.pause = pause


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
    """An HTTP client on a thread and an event loop of its own."""

    def __init__(self, server: Server) -> None:
        self.ended: Future[None] = Future()
        self._server = server
        self._loop = asyncio.new_event_loop()
        self._generations: set[RemoteGeneration] = set()
        self._refused: set[str] = set()
        self._closed = False
        self._closing = asyncio.Event()
        self._lock = threading.RLock()
        threading.Thread(target=self._run, name="llamakv-remote", daemon=True).start()

    def check(self) -> None:
        if self._closed:
            raise EngineClosedError("The engine is closed. Open a new one.")

    def begin(
        self, path: str, body: dict[str, Any], settings: Settings, feed: Feed
    ) -> RemoteGeneration:
        try:
            json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"The request cannot be sent as JSON: {error}.") from None
        generation = RemoteGeneration(
            feed, Answer(feed, settings, chat="messages" in body), self._loop
        )
        with self._lock:
            self.check()
            self._generations.add(generation)
            # The caller's context may say that this is trio, which the HTTP client would believe.
            work = self._serve(generation, path, body, settings)
            contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)
        return generation

    def close(self) -> None:
        """Begin to close, without waiting."""
        with self._lock:
            if not self._closed:
                self._closed = True
                for generation in list(self._generations):
                    generation.cancel()
                self._loop.call_soon_threadsafe(self._closing.set)

    def _run(self) -> None:
        server = self._server
        self._http: httpx2.AsyncClient | Exception
        try:
            self._http = httpx2.AsyncClient(
                headers=server.headers,
                timeout=httpx2.Timeout(server.stall_timeout, connect=server.connect_timeout),
                limits=httpx2.Limits(max_connections=None),
            )
        except Exception as error:  # From the environment's proxy or certificates.
            self._http = error
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_closed())
        self.ended.set_result(None)

    async def _until_closed(self) -> None:
        await self._closing.wait()
        while self._generations:
            await asyncio.sleep(0.001)
        if not isinstance(self._http, Exception):
            await self._http.aclose()

    async def _serve(
        self, generation: RemoteGeneration, path: str, body: dict[str, Any], settings: Settings
    ) -> None:
        event = settings.cancel_event
        work, stop = (
            asyncio.create_task(self._ask(generation, path, body)),
            asyncio.create_task(generation.stop.wait()),
        )
        try:
            while not (work.done() or generation.stop.is_set() or settings.cancel_is_set):
                await asyncio.wait(
                    (work, stop),
                    timeout=_POLL_SECONDS if event else None,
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

    async def _ask(self, generation: RemoteGeneration, path: str, body: dict[str, Any]) -> None:
        failures = 0
        while True:
            sent = {key: value for key, value in body.items() if key not in self._refused}
            try:
                return await self._attempt(generation, path, sent)
            except InvalidRequestError as error:
                named = {key for key in _OPTIONAL if key in sent and key in str(error)}
                if not named or generation.answer.first_output_at is not None:
                    raise
                self._refused |= named
            except _Again as again:
                if (
                    failures == self._server.retries
                    or generation.answer.first_output_at is not None
                ):
                    raise again.error from again.__cause__
                pause = _FIRST_PAUSE_SECONDS * 2**failures if again.pause is None else again.pause
                await asyncio.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
                failures += 1

    async def _attempt(self, generation: RemoteGeneration, path: str, body: dict[str, Any]) -> None:
        url = self._server.url
        answer = generation.answer
        if isinstance(self._http, Exception):
            raise RemoteError(
                f"No HTTP client can be made: {self._http}. Check the proxy settings."
            )
        try:
            async with self._http.stream(
                "POST", url.copy_with(path=url.path + path), json=body
            ) as response:
                if response.status_code != 200:
                    raise await _refusal(response)
                generation.feed.accept()
                async with contextlib.aclosing(read_events(response)) as events:
                    async for event in events:
                        answer.read(event)
                        generation.feed.notify()
        except (httpx2.ReadTimeout, httpx2.WriteTimeout) as error:
            if answer.reason is None:  # Asking again would double the wait.
                raise RemoteError(
                    f"The server sent nothing for {self._server.stall_timeout:g} seconds. If it "
                    "reads long prompts slowly, raise stall_timeout."
                ) from error
        except httpx2.HTTPError as error:
            if answer.reason is None:
                cause = str(error) or type(error).__name__
                message = f"The connection to {url.netloc.decode()} failed: {cause}."
                raise _Again(RemoteError(f"{message} Check that the server runs.")) from error
        if answer.reason is None:
            raise _Again(
                RemoteError("The server's stream ended before the reply did. Send it again.")
            )


async def _refusal(response: httpx2.Response) -> Exception:
    body = b""
    async for data in response.aiter_bytes():
        if len(body := body + data) > 1 << 16:
            break
    error = error_of(response.status_code, body)
    after = response.headers.get("retry-after", "")
    if response.status_code not in _RETRIED:
        return error
    return _Again(error, float(after) if after.isascii() and after.isdigit() else None)
