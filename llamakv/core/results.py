"""What a finished request returns."""

import json
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, cast

from typing_extensions import TypeVar

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
"""Why a reply ended."""
Parsed = TypeVar("Parsed", default=Any)


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """A reply's token counts."""

    prompt_tokens: int
    """The tokens of the prompt."""
    cached_tokens: int
    """The part of `prompt_tokens` that was not computed for this request."""
    completion_tokens: int
    """The tokens that were sampled."""
    dropped_tokens: int = 0
    """Tokens that the overflow policy removed during this request."""
    reasoning_tokens: int = 0
    """The part of `completion_tokens` that was spent on reasoning."""

    @property
    def total_tokens(self) -> int:
        """The prompt's and the completion's together."""
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Timings:
    """A reply's times, in seconds since the call."""

    queued: float
    """Until it began to run."""
    first_token: float | None
    """Until its first token. None if nothing was generated."""
    total: float
    """Until it ended."""
    tokens_per_second: float | None
    """The speed from the first token on. None for fewer than two tokens."""


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, before any bias, penalty or temperature."""

    token_id: int
    """The token's id."""
    token: str
    """Its text, with U+FFFD for a part of a character."""
    logprob: float
    """The natural logarithm of its probability."""
    top_logprobs: tuple["Logprob", ...] = ()
    """The likeliest tokens at its position, best first."""
    bytes: bytes = b""
    """The token's own bytes, which may be part of a character."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call of a tool by the model."""

    id: str
    """What its result must give as `tool_call_id`."""
    name: str
    """The tool's name."""
    arguments: dict[str, Any]
    """The arguments, parsed."""
    index: int = 0
    """Its position among the calls of one assistant message."""
    token_ids: tuple[int, ...] = field(default=(), repr=False, compare=False)
    """As an event, the tokens sampled since the last one."""
    logprobs: tuple[Logprob, ...] | None = field(default=None, repr=False, compare=False)
    """One for each of those, if they were asked for."""
    error: str | None = field(default=None, repr=False, compare=False)
    """In a result, why the arguments do not fit the tool's schema. None if they do."""

    def to_openai(self) -> dict[str, Any]:
        """The call as an entry of an OpenAI-shaped message's `tool_calls`."""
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
class Source:
    """A passage of a document set that was in a prompt, or a whole document if the set fits."""

    document: str
    """The document's name."""
    text: str = field(repr=False)
    """The passage, which is `docs.texts[document][start:end]`."""
    start: int
    """The offset of its first character in the document's text."""
    end: int
    """The offset after its last."""
    page: int | None = None
    """Its page, counted from 1. None for a whole document, or one that has no pages."""
    score: float | None = None
    """How well it matched the question: higher is better. None for a whole document."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Result(Generic[Parsed]):
    """A whole reply."""

    text: str
    """The answer, without reasoning and calls."""
    finish_reason: FinishReason
    """Why it ended."""
    token_ids: list[int]
    """Every sampled token, including one that ended the reply."""
    messages: list[dict[str, Any]]
    """The new OpenAI-shaped messages, to append to the history. Empty except for `chat`."""
    logprobs: list[Logprob] | None
    """One for each of `token_ids`, if they were asked for."""
    usage: Usage
    """Token counts, summed over the rounds of a tool loop."""
    timings: Timings
    """How long it took."""
    cache: CacheReport
    """Why its prompt hit or missed the cache."""
    reasoning: str = ""
    """What the model wrote before it answered."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that are left for the caller. Those that were run are in `messages`."""
    parsed: Parsed = cast(Any, None)  # noqa: RUF009
    """The validated value for `schema`. None if the reply was cancelled or ends in calls."""
    stop_string: str | None = None
    """The one of `stop` that ended the reply."""
    sources: list[Source] = field(default_factory=list)
    """For a question to a document set, what the prompt had of it, best match first."""

    def __str__(self) -> str:
        return self.text
