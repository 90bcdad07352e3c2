"""What a finished request returns."""

import json
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, cast

from typing_extensions import TypeVar

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
Parsed = TypeVar("Parsed", default=Any)


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """Token counts. `cached_tokens` are prompt tokens that were not computed for this request."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    dropped_tokens: int = 0
    """Tokens that the overflow policy removed during this request."""
    reasoning_tokens: int = 0
    """The part of `completion_tokens` that was spent on reasoning."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Timings:
    """Seconds since the call. `first_token` is None if nothing was generated."""

    queued: float
    first_token: float | None
    total: float
    tokens_per_second: float | None
    """The speed from the first token on. None for fewer than two tokens."""


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, before any bias, penalty or temperature."""

    token_id: int
    token: str
    logprob: float
    top_logprobs: tuple["Logprob", ...] = ()
    bytes: bytes = b""
    """The token's own bytes, which may be part of a character."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call. `index` counts the calls of one assistant message."""

    id: str
    name: str
    arguments: dict[str, Any]
    index: int = 0
    token_ids: tuple[int, ...] = field(default=(), repr=False, compare=False)
    logprobs: tuple[Logprob, ...] | None = field(default=None, repr=False, compare=False)

    def to_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheReport:
    """Why a prompt hit or missed the cache."""

    tier: str | None
    """Where most cached tokens came from: `pool`, `ram`, `disk`, `valkey`, or a store's name."""
    matched_tokens: int
    """The position at which the prompt left the nearest cached one under the same salt."""
    prompt_text: str | None = None
    """How this prompt goes on from there. Only with `explain_cache=True`."""
    cached_text: str | None = None
    """How the cached one goes on, if it is in the pool. Only with `explain_cache=True`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Result(Generic[Parsed]):
    """A whole reply."""

    text: str
    finish_reason: FinishReason
    token_ids: list[int]
    """Every sampled token, including one that ended the reply."""
    messages: list[dict[str, Any]]
    """The new OpenAI-shaped messages, to append to the history. Empty except for `chat`."""
    logprobs: list[Logprob] | None
    usage: Usage
    timings: Timings
    cache: CacheReport
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that are left for the caller. Those that were run are in `messages`."""
    parsed: Parsed = cast(Any, None)  # noqa: RUF009
    """The validated value for `schema`. None if the reply was cancelled or ends in calls."""
    stop_string: str | None = None
    """The one of `stop` that ended the reply."""

    def __str__(self) -> str:
        return self.text
