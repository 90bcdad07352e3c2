"""HTTP clients that call the app directly: no socket, yet they stream and cancel."""

import asyncio
import contextlib
import contextvars
import threading
import weakref
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar

import httpx2
from starlette.types import ASGIApp, Message

from llamakv.api.engine import Engine
from llamakv.core.waiting import block, result_of
from llamakv.server.app import create_app
from llamakv.server.pool import ModelPool

T = TypeVar("T")

# A long prompt on a CPU outlasts any usual timeout.
_CLIENT: dict[str, Any] = {"base_url": "http://llamakv", "timeout": None, "trust_env": False}


def async_client(engine: Engine) -> httpx2.AsyncClient:
    """Every request goes to `engine`, whatever its host, key and model name."""
    return httpx2.AsyncClient(transport=_Transport(engine), **_CLIENT)


def blocking_client(engine: Engine) -> httpx2.Client:
    """The same for code with no event loop. Threads may share it."""
    return httpx2.Client(transport=_Transport(engine), **_CLIENT)


class _AppCall:
    """One request to the app, on one asyncio loop."""

    def __init__(self, app: ASGIApp, request: httpx2.Request) -> None:
        self._request = request
        url = request.url
        self._content: bytes | None = request.content
        self._sent: asyncio.Queue[Message] = asyncio.Queue(2)
        scope = {
            "type": "http",
            "method": request.method,
            "scheme": url.scheme,
            "path": url.path,
            "query_string": url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }
        self.task = asyncio.create_task(self._run(app, scope))
        self.task.add_done_callback(self._wake_reader)

    async def next(self) -> Message:
        try:
            async with asyncio.timeout(self._request.extensions.get("timeout", {}).get("read")):
                message = await self._sent.get()
        except BaseException as error:
            self.task.cancel()
            if isinstance(error, TimeoutError):
                raise httpx2.ReadTimeout("No output in time.", request=self._request) from None
            raise
        if "error" in message:
            raise message["error"]
        return message

    def cancel(self) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self.task.get_loop().call_soon_threadsafe(self.task.cancel)

    def _wake_reader(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            if self._sent.full():
                self._sent.get_nowait()
            self._sent.put_nowait({"error": httpx2.ReadError("The response has been closed.")})

    async def _run(self, app: ASGIApp, scope: dict[str, Any]) -> None:
        try:
            await app(scope, self._receive, self._sent.put)
        except Exception as error:
            await self._sent.put({"error": error})

    async def _receive(self) -> Message:
        content = self._content
        self._content = None
        if content is None:  # A caller that leaves cancels the task, so there is no more to tell.
            await asyncio.Event().wait()
        return {"type": "http.request", "body": content}


class _Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """Runs the app on the caller's asyncio loop. Without one, it starts a loop on a thread."""

    def __init__(self, engine: Engine) -> None:
        self._app = create_app(ModelPool.of(engine, any_name=True), allowed_hosts="*")
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop: weakref.finalize[Any, Any] | None = None

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        return block(self._respond(request, self._own_loop()))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        loop = None
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            loop = self._own_loop()
        return await self._respond(request, loop)

    def close(self) -> None:
        if self._stop is not None:
            self._stop()

    async def aclose(self) -> None:
        self.close()

    async def _respond(
        self, request: httpx2.Request, loop: asyncio.AbstractEventLoop | None
    ) -> httpx2.Response:
        async def begin() -> httpx2.Response:
            call = _AppCall(self._app, request)
            start = await call.next()
            body = _Body(call, loop, self)
            return httpx2.Response(start["status"], headers=start["headers"], stream=body)

        return await _on(loop, begin())

    def _own_loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = loop = asyncio.new_event_loop()
                threading.Thread(target=_run, args=[loop], name="llamakv-http", daemon=True).start()
                self._stop = weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
            return self._loop


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Closing it, or dropping it, cancels the request. It keeps its transport's loop alive."""

    def __init__(
        self, call: _AppCall, loop: asyncio.AbstractEventLoop | None, transport: _Transport
    ) -> None:
        self._call = call
        self._loop = loop
        self._transport = transport
        self._more = True
        self._cancel = weakref.finalize(self, call.cancel)

    def __iter__(self) -> Iterator[bytes]:
        while self._more:
            yield block(self._read())

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if not self._more:
            raise StopAsyncIteration
        return await self._read()

    def close(self) -> None:
        self._cancel()

    async def aclose(self) -> None:
        self._cancel()

    async def _read(self) -> bytes:
        message = await _on(self._loop, self._call.next())
        self._more = message.get("more_body", False)
        return bytes(message["body"])


async def _on(loop: asyncio.AbstractEventLoop | None, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` here, or on another thread's loop."""
    if loop is None:
        return await work
    try:
        # The caller's context says how the caller waits: by blocking, or on trio.
        future = contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, loop)
    except RuntimeError:
        work.close()
        raise httpx2.ReadError("The client has been closed.") from None
    try:
        return await result_of(future)
    except BaseException:
        with contextlib.suppress(RuntimeError):
            future.cancel()
        raise


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # Its exit cancels what is left.
        runner.get_loop().run_forever()
