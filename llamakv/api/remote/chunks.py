"""The bytes that a server sends, as chunks and errors. There is no I/O here."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, Field

from llamakv.core.errors import (
    BusyError,
    ContextOverflowError,
    InvalidRequestError,
    LlamaKVError,
    RemoteError,
)
from llamakv.core.results import Logprob

MOST_BYTES = 64 << 20
"""In one event, or in a body that is not streamed."""
_OVERFLOW = re.compile(r"context[_ ](length|size|window)", re.IGNORECASE)
_Count = Annotated[int | None, Field(ge=0, lt=1 << 53)]


class EventSplitter:
    """Server-sent events. A body that is plain JSON comes out as one, at the end."""

    def __init__(self) -> None:
        self._line, self._data, self._other = bytearray(), bytearray(), bytearray()
        self._after_return = False

    def push(self, data: bytes, *, last: bool = False) -> Iterator[bytes]:
        data = data.removeprefix(b"\n") if self._after_return else data
        self._after_return = data.endswith(b"\r")
        *ends, rest = re.split(rb"\r\n?|\n", data + b"\n\n" * last)
        for end in ends:
            line, self._line = bytes(self._line + end).removeprefix(b"\xef\xbb\xbf"), bytearray()
            name, _, value = line.partition(b":")
            if name in (b"data", b"error"):  # Older llama-servers have a field for errors.
                self._data += value + b"\n" if name == b"data" else b'{"error": %s}' % value
            elif not line and (event := bytes(self._data).strip()):
                self._data.clear()
                yield event
            elif name not in (b"", b"event", b"id", b"retry"):
                self._other += line
        self._line += rest
        if len(self._line) + len(self._data) + len(self._other) > MOST_BYTES:
            raise RemoteError(
                f"The server sent an event of over {MOST_BYTES >> 20} MiB. Check its log."
            )
        if last and self._other.strip():
            yield bytes(self._other)


class Function(BaseModel):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallDelta(BaseModel):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Delta(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[CallDelta] | None = None


class Token(BaseModel):
    token: str = ""
    id: int | None = None
    logprob: float | None = None
    data: list[int] | None = Field(default=None, alias="bytes")
    top_logprobs: list["Token"] | None = None


class Logprobs(BaseModel):
    content: list[Token] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None

    def entries(self) -> list[Token]:
        tokens = self.tokens or []
        rows = zip(
            tokens,
            self.token_logprobs or (),
            self.top_logprobs or [None] * len(tokens),
            strict=False,
        )
        return self.content or [
            Token(
                token=token,
                logprob=own,
                top_logprobs=[Token(token=t, logprob=p) for t, p in (top or {}).items()],
            )
            for token, own, top in rows
        ]


class Choice(BaseModel):
    text: str | None = None
    delta: Delta | None = None
    message: Delta | None = None
    token_ids: list[int] | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class Details(BaseModel):
    cached_tokens: _Count = None
    reasoning_tokens: _Count = None


class Counts(BaseModel):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None


class Chunk(BaseModel):
    choices: list[Choice] | None = None
    usage: Counts | None = None
    error: Any = None


def logprob_of(entry: Token, token_id: int = -1) -> Logprob:
    named = re.fullmatch(r"token_id:([0-9]{1,9})", entry.token)
    own = entry.id if entry.id is not None else int(named[1]) if named else token_id
    data = bytes(n & 255 for n in entry.data) if entry.data else entry.token.encode()
    top = tuple(logprob_of(other) for other in entry.top_logprobs or ())
    return Logprob(own, entry.token, entry.logprob or 0.0, top, data)


def error_of(status: int | None, body: bytes) -> LlamaKVError:
    """For an HTTP error, or with no status for an error event."""
    try:
        said = json.loads(body)
    except (ValueError, RecursionError):
        said = body[:300].decode(errors="replace")
    said = said.get("error") or said if isinstance(said, dict) else said
    details = said if isinstance(said, dict) else {}
    if status is None and isinstance(details.get("code"), int):
        status = details["code"]
    text = " ".join(str(details.get("message") or details.get("detail") or said)[:600].split())
    message = f"The server answered{f' {status}' if status else ''}: {text}"
    if status in (400, 413, 422) or (
        status is None and details.get("type") == "invalid_request_error"
    ):
        overflows = _OVERFLOW.search(f"{details.get('code')} {details.get('type')} {text}")
        return (ContextOverflowError if overflows else InvalidRequestError)(message)
    if status == 429:
        return BusyError(message)
    advice = {401: " Check api_key.", 403: " Check api_key.", 404: " Check base_url and model."}
    return RemoteError(message + advice.get(status or 0, ""), status)
