"""One HTTP request and its response, with what every route needs around Starlette's own."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, Callable, Iterator

import anyio
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from llamakv.protocol.failures import WireError
from llamakv.protocol.fields import Fields, parse_json
from llamakv.protocol.job import Json, dumps, new_id
from llamakv.server.access import Caller
from llamakv.server.ignoring import HEADER, Ignoring

STALL_SECONDS = 30.0
"""How long a client may leave a request half sent, or its answer unread."""
_SLOWEST_BYTES_PER_SECOND = 1000

_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_STREAM_HEADERS = {
    "cache-control": "no-store",
    "x-accel-buffering": "no",  # Or nginx holds events back.
}


async def read_body(request: Request, limit: int) -> bytes:
    """The whole body. Raises `WireError` past `limit` or on a stall, and `ClientDisconnect`."""
    too_large = WireError(
        413, f"The body is over {limit:,} bytes. Send less, or see --max-body-size."
    )
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit:
        raise too_large
    body = bytearray()
    with anyio.move_on_after(STALL_SECONDS) as patience:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
            earned = patience.deadline + len(chunk) / _SLOWEST_BYTES_PER_SECOND
            patience.deadline = min(earned, anyio.current_time() + STALL_SECONDS)
    if patience.cancelled_caught:
        raise WireError(
            408, f"The body stalled after {len(body):,} bytes. Send it whole, with its true length."
        )
    return bytes(body)


def json_response(value: Json, status: int = 200) -> Response:
    return Response(dumps(value), status, media_type="application/json")


class Exchange:
    """A request, and the way to answer it. A handler answers while it still holds its engine."""

    caller: Caller
    """Set on the routes that need a key."""
    body: Fields

    def __init__(self, request: Request, send: Send, ignoring: Ignoring) -> None:
        self.request = request
        self._send = send
        self._ignoring = ignoring
        self._ignored = ""
        given = request.headers.get("x-request-id", "")
        self.id = given if _REQUEST_ID.fullmatch(given) else new_id("req-")
        self.status: int | None = None
        """None until the response has begun."""

    async def read(self, limit: int) -> None:
        content = await read_body(self.request, limit)
        self.body = Fields(parse_json(content) if content else {})

    def refuse_unknown(self) -> None:
        """To be called once the handler has read every field that it knows.

        Only a strict server refuses the rest. Another names them in its response.
        """
        self._ignored = self._ignoring.check(self.body)

    @contextlib.contextmanager
    def until_disconnect(self) -> Iterator[None]:
        """Cancels the block when the client leaves, also while nothing is being sent."""

        async def watch() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            scope.cancel()

        with anyio.CancelScope() as scope:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()

    async def respond(self, response: Response) -> None:
        self._begin(response)
        await response(self.request.scope, self.request.receive, self._send)

    async def json(self, value: Json, status: int = 200) -> None:
        await self.respond(json_response(value, status))

    async def stream(
        self, events: AsyncGenerator[str, None], error_event: Callable[[WireError], str]
    ) -> None:
        """Send server-sent events. An error becomes the last of them, and is then raised."""
        failure: Exception | None = None

        async def body() -> AsyncGenerator[str, None]:
            nonlocal failure
            try:
                async for text in events:
                    yield text
            except Exception as error:
                failure = error
                yield error_event(WireError.of(error))

        async with contextlib.aclosing(events), contextlib.aclosing(body()) as content:
            response = StreamingResponse(content, 200, _STREAM_HEADERS, "text/event-stream")
            self._begin(response)
            await response.stream_response(self._send)  # `until_disconnect` does the listening.
        if failure is not None:
            raise failure

    async def fail(self, error: WireError, **headers: str) -> None:
        """Answer with an error, unless a stream has begun, which has told of it already."""
        if self.status is not None:
            return
        if error.status == 429:
            headers["retry-after"] = "1"
        elif error.status == 408:
            headers["connection"] = "close"
        elif error.status == 401:
            headers["www-authenticate"] = "Bearer"
        body = error.body(self.request.scope["path"], self.request.headers)
        if "type" in body:  # Anthropic's shape.
            body["request_id"] = self.id
        response = json_response(body, error.status)
        response.headers.update(headers)
        await self.respond(response)

    def _begin(self, response: Response) -> None:
        self.status = response.status_code
        response.headers["x-request-id"] = self.id
        response.headers["request-id"] = self.id  # Anthropic's client reads this one.
        response.headers["x-content-type-options"] = "nosniff"
        if self._ignored:
            response.headers[HEADER] = self._ignored
