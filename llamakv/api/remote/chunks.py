"""The JSON that a server sends, as chunks and errors. There is no I/O here."""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, Field

from llamakv.core.errors import (
    BusyError,
    ContextOverflowError,
    InvalidRequestError,
    LlamaKVError,
    RemoteError,
    RequestTimeoutError,
)
from llamakv.core.results import Logprob

_OVERFLOW = re.compile(r"context[_ ](length|size|window)", re.IGNORECASE)
_Count = Annotated[int | None, Field(ge=0, lt=1 << 53)]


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
    dropped_tokens: _Count = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None


class Chunk(BaseModel):
    choices: list[Choice] | None = None
    usage: Counts | None = None
    error: Any = None


def logprob_of(entry: Token, token_id: int = -1, most: int | None = None) -> Logprob:
    """`most` limits the alternatives, to which text completions add the token itself."""
    named = re.fullmatch(r"token_id:([0-9]{1,9})", entry.token)
    own = entry.id if entry.id is not None else int(named[1]) if named else token_id
    data = bytes(n & 255 for n in entry.data) if entry.data else entry.token.encode()
    top = sorted(map(logprob_of, entry.top_logprobs or ()), key=lambda other: -other.logprob)
    return Logprob(own, entry.token, entry.logprob or 0.0, tuple(top[:most]), data)


def is_llamakv(listing: bytes) -> bool:
    """Whether a list of models is that of `llamakv serve`."""
    try:
        return bool(json.loads(listing)["data"][0]["owned_by"] == "llamakv")
    except (ValueError, RecursionError, LookupError, TypeError):
        return False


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
    if details.get("code") == "request_timeout":
        return RequestTimeoutError(message)
    if status == 429:
        return BusyError(message)
    advice = {401: " Check api_key.", 403: " Check api_key.", 404: " Check base_url and model."}
    return RemoteError(message + advice.get(status or 0, ""), status)
