"""One HTTP request and its response, on plain ASGI."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping

import anyio
from starlette.types import Receive, Scope, Send

from llamakv.protocol.failures import WireError
from llamakv.protocol.fields import Fields, parse_json
from llamakv.protocol.job import Json, data, dumps, new_id
from llamakv.server.access import Caller

_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store",
    "x-accel-buffering": "no",  # Or nginx holds events back.
}


class Exchange:
    caller: Caller
    """Set on the routes that need a key."""
    body: Fields

    def __init__(self, scope: Scope, receive: Receive, send: Send, lenient: bool) -> None:
        self.scope, self._receive, self._send, self._lenient = scope, receive, send, lenient
        self.headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        given = self.headers.get("x-request-id", "")
        self.id = given if _REQUEST_ID.fullmatch(given) else new_id("req-")
        self.status: int | None = None
        """None until the response has begun."""
        self._error_event: Callable[[WireError], str] = lambda error: data(error.openai())

    async def read(self, limit: int) -> bool:
        """Take in the body. False if the client has left."""
        declared, content = self.headers.get("content-length", ""), bytearray()
        too_large = declared.isdecimal() and float(declared) > limit
        while not too_large:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return False
            content += message.get("body", b"")
            too_large = len(content) > limit
            if not too_large and not message.get("more_body"):
                self.body = Fields(parse_json(content) if content else {})
                return True
        raise WireError(
            413, f"The body is over {limit:,} bytes. Send less, or see --max-body-size."
        )

    def refuse_unknown(self) -> None:
        """To be called once the handler has read every field that it knows."""
        if not self._lenient:
            self.body.refuse_unknown()

    @contextlib.contextmanager
    def until_disconnect(self) -> Iterator[None]:
        """Cancels the block when the client leaves, also while nothing is being sent."""

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            scope.cancel()

        with anyio.CancelScope() as scope:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()

    async def respond(self, status: int, content: bytes, headers: Mapping[str, str]) -> None:
        await self._start(status, {**headers, "content-length": str(len(content))})
        await self._send({"type": "http.response.body", "body": content})

    async def json(self, value: Json, status: int = 200, **headers: str) -> None:
        headers["content-type"] = "application/json"
        await self.respond(status, dumps(value).encode(), headers)

    async def begin_events(self, error_event: Callable[[WireError], str]) -> None:
        self._error_event = error_event
        await self._start(200, _STREAM_HEADERS)

    async def write(self, events: str, *, last: bool = False) -> None:
        if events or last:
            message = {"type": "http.response.body", "body": events.encode(), "more_body": not last}
            await self._send(message)

    async def fail(self, error: WireError, **headers: str) -> None:
        if self.status is not None:
            await self.write(self._error_event(error), last=True)
            return
        if error.status == 429:
            headers["retry-after"] = "1"
        elif error.status == 401:
            headers["www-authenticate"] = "Bearer"
        body = error.body(self.scope["path"], self.headers)
        if "type" in body:  # Anthropic's shape.
            body["request_id"] = self.id
        await self.json(body, error.status, **headers)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        # Anthropic's client reads `request-id`.
        common = {"x-request-id": self.id, "request-id": self.id}
        pairs = (*headers.items(), *common.items(), ("x-content-type-options", "nosniff"))
        encoded = [(name.encode(), value.encode()) for name, value in pairs]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
