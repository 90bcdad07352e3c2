"""HTTP exchanges with one server, and when to try them again. It runs on the client's loop."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import httpx2

from llamakv.api.remote.answer import Answer
from llamakv.api.remote.chunks import error_of, is_llamakv
from llamakv.api.remote.events import read_events
from llamakv.core.errors import (
    BusyError,
    InvalidRequestError,
    LlamaKVError,
    RemoteError,
    RequestTimeoutError,
)
from llamakv.core.feed import Feed

T = TypeVar("T")

_RETRIED = (408, 429, 500, 502, 503, 504)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30
_MOST_BYTES = 1 << 30
_OPTIONAL = ("return_token_ids", "stream_options")
"""Fields that only add to a result. A server that refuses one is asked without it."""
_IGNORED_HEADER = "x-llamakv-ignored"


@dataclass(frozen=True, slots=True)
class Server:
    """Where a server is, and how patient to be with it."""

    url: httpx2.URL
    headers: Mapping[str, str]
    connect_timeout: float
    stall_timeout: float
    retries: int


@dataclass(frozen=True, slots=True)
class Post:
    """One request to a server."""

    path: str
    body: Mapping[str, Any]
    needs: tuple[str, ...] = ()
    """The fields, or the method, that only `llamakv serve` has."""
    hints: Mapping[str, Any] = field(default_factory=dict)
    """Fields that `llamakv serve` gets too, and that other servers do without."""
    is_row: bool = False
    """A row of `map` waits for room in the queue of `llamakv serve`."""
    headers: Mapping[str, str] = field(default_factory=dict)


class _Again(Exception):
    """An attempt has failed in a way that another may not."""

    def __init__(self, error: LlamaKVError, pause: float | None = None) -> None:
        self.error = error
        self.pause = pause


class Connection:
    """An HTTP client, and what it has learnt about its server."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._refused: set[str] = set()
        self._is_llamakv: bool | None = None
        self._http: httpx2.AsyncClient | Exception
        try:
            self._http = httpx2.AsyncClient(
                headers=server.headers,
                timeout=httpx2.Timeout(server.stall_timeout, connect=server.connect_timeout),
                limits=httpx2.Limits(max_connections=None),
            )
        except Exception as error:  # From the environment's proxy or certificates.
            self._http = error

    async def aclose(self) -> None:
        if not isinstance(self._http, Exception):
            await self._http.aclose()

    async def fetch(self, post: Post) -> bytes:
        """The whole body of the answer."""
        post = await self._fitted(post)
        return await self._retrying(functools.partial(self._whole, "POST", post))

    async def stream(self, post: Post, answer: Answer, feed: Feed) -> None:
        """Give the answer each event, until the reply has ended."""
        post = await self._fitted(post)
        waits = post.is_row and bool(self._is_llamakv)
        while True:
            body = {key: value for key, value in post.body.items() if key not in self._refused}
            attempt = functools.partial(self._events, replace(post, body=body), answer, feed)
            try:
                return await self._retrying(attempt, answer, waits_for_room=waits)
            except InvalidRequestError as error:
                named = {key for key in _OPTIONAL if key in body and key in str(error)}
                if not named or answer.first_output_at is not None:
                    raise
                self._refused |= named

    async def _fitted(self, post: Post) -> Post:
        """Most servers ignore a field that they do not know, and would answer without it."""
        if post.needs and not await self._ask_if_llamakv():
            raise InvalidRequestError(
                f"{post.needs[0]} is not part of OpenAI's protocol, and {self._address} is not "
                "`llamakv serve`. Do without it, or if this server has a field for it, pass "
                "RemoteEngine(..., extra_body={...})."
            )
        with contextlib.suppress(RemoteError):  # The request itself will say what is wrong.
            if post.hints and await self._ask_if_llamakv():
                return replace(post, body={**post.hints, **post.body})
        return post

    async def _ask_if_llamakv(self) -> bool:
        """It is asked until it has answered."""
        if self._is_llamakv is None:
            try:
                listing = functools.partial(self._whole, "GET", Post("/models", {}))
                self._is_llamakv = is_llamakv(await self._retrying(listing))
            except RemoteError as error:
                if error.status not in (404, 405, 501):
                    raise
                return False  # For now: a proxy may say so while its server starts.
        return self._is_llamakv

    async def _retrying(
        self,
        attempt: Callable[[], Awaitable[T]],
        answer: Answer | None = None,
        *,
        waits_for_room: bool = False,
    ) -> T:
        failures = 0
        while True:
            try:
                return await attempt()
            except _Again as again:
                counts = not (waits_for_room and isinstance(again.error, BusyError))
                has_begun = answer is not None and answer.first_output_at is not None
                if has_begun or (counts and failures == self._server.retries):
                    raise again.error from again.__cause__
                pause = _FIRST_PAUSE_SECONDS * 2**failures if again.pause is None else again.pause
                await asyncio.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
                failures += counts

    async def _whole(self, method: str, post: Post) -> bytes:
        try:
            async with self._response(method, post) as response:
                body = await _read(response, _MOST_BYTES)
        except httpx2.HTTPError as error:
            raise self._failure(error) from error
        if len(body) > _MOST_BYTES:
            raise RemoteError(f"The server has sent over {_MOST_BYTES:,} bytes. Ask for less.")
        return body

    async def _events(self, post: Post, answer: Answer, feed: Feed) -> None:
        try:
            async with self._response("POST", post) as response:
                feed.accept()
                async with contextlib.aclosing(read_events(response)) as events:
                    async for event in events:
                        answer.read(event)
                        feed.notify()
        except httpx2.HTTPError as error:
            if answer.reason is None:
                raise self._failure(error) from error
        if answer.reason is None:
            raise _Again(
                RemoteError("The server's stream ended before the reply did. Send it again.")
            )

    @contextlib.asynccontextmanager
    async def _response(self, method: str, post: Post) -> AsyncIterator[httpx2.Response]:
        """One whose status is 200."""
        if isinstance(self._http, Exception):
            raise RemoteError(
                f"No HTTP client can be made: {self._http}. Check the proxy settings."
            )
        url = self._server.url.copy_with(path=self._server.url.path + post.path)
        body = post.body if method == "POST" else None
        async with self._http.stream(method, url, json=body, headers=post.headers) as response:
            if response.status_code != 200:
                raise await _refusal(response)
            for name in response.headers.get(_IGNORED_HEADER, "").split(", "):
                if name.partition(".")[0] in post.needs:
                    raise InvalidRequestError(
                        f"The server has ignored {name}. Give it this version of llamakv."
                    )
            yield response

    def _failure(self, error: httpx2.HTTPError) -> Exception:
        if isinstance(error, httpx2.ReadTimeout | httpx2.WriteTimeout):
            return RemoteError(  # Asking again would double the wait.
                f"The server sent nothing for {self._server.stall_timeout:g} seconds. If it "
                "reads long prompts slowly, raise stall_timeout."
            )
        message = f"The connection to {self._address} failed: {str(error) or type(error).__name__}."
        return _Again(RemoteError(f"{message} Check that the server runs."))

    @property
    def _address(self) -> str:
        return self._server.url.netloc.decode()


async def _read(response: httpx2.Response, most: int) -> bytes:
    """The body, or a little more than `most` bytes of it."""
    body = bytearray()
    async for data in response.aiter_bytes():
        body += data
        if len(body) > most:
            break
    return bytes(body)


async def _refusal(response: httpx2.Response) -> Exception:
    error = error_of(response.status_code, await _read(response, 1 << 16))
    after = response.headers.get("retry-after", "")
    if response.status_code not in _RETRIED or isinstance(error, RequestTimeoutError):
        return error
    return _Again(error, float(after) if after.isascii() and after.isdigit() else None)
