"""What `Reply.events()` yields."""

from dataclasses import dataclass
from typing import Any

from llamakv.core.results import Logprob, Result, ToolCall

__all__ = [
    "Done",
    "Event",
    "Partial",
    "Reasoning",
    "Sentence",
    "Text",
    "ToolCall",
    "ToolCallDelta",
    "ToolResult",
]


@dataclass(frozen=True, slots=True)
class Text:
    """Whole characters, with the tokens sampled since the last event.

    `text` is empty only for last tokens that show nothing.
    """

    text: str
    """The new characters."""
    token_ids: tuple[int, ...] = ()
    """The tokens sampled since the last event."""
    logprobs: tuple[Logprob, ...] | None = None
    """One for each of those, if they were asked for."""


@dataclass(frozen=True, slots=True)
class Reasoning:
    """Like `Text`, for what the model writes before it answers."""

    text: str
    """The new characters."""
    token_ids: tuple[int, ...] = ()
    """The tokens sampled since the last event."""
    logprobs: tuple[Logprob, ...] | None = None
    """One for each of those, if they were asked for."""


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """More of a call that is still being written. Only `events(deltas=True)` gives these.

    A call's first delta comes as soon as its tool is named, and its `ToolCall` follows the last.
    A call that is cut off has deltas and no `ToolCall`.
    """

    id: str
    """The id that its `ToolCall` will have."""
    name: str
    """The tool's name."""
    arguments: str
    """New characters. Joined, a call's deltas are its arguments in JSON, whatever the format."""
    index: int = 0
    """The call's position among those of one assistant message."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The end of a function that the model called."""

    call: ToolCall
    """The call that it answers."""
    content: str
    """What the model is told, also about an error."""
    value: Any = None
    """What the function returned."""
    error: BaseException | None = None
    """What it raised, if anything."""


@dataclass(frozen=True, slots=True)
class Partial:
    """The JSON so far, with its open strings and brackets closed. It is not validated."""

    value: Any
    """Plain lists, dicts and scalars."""


@dataclass(frozen=True, slots=True)
class Done:
    """The last event of a reply that did not fail."""

    result: Result
    """The whole result."""


@dataclass(frozen=True, slots=True)
class Sentence:
    """One sentence of a reply."""

    text: str
    """`result.text[start:end]`, without the whitespace around it."""
    start: int
    """Where it begins in the reply's text."""
    end: int
    """Where it ends. Pass this to `Reply.truncate` once it has been heard."""

    def __str__(self) -> str:
        return self.text


Event = Text | Reasoning | ToolCall | ToolResult | Partial | Done
"""Anything that `Reply.events` yields, unless it is asked for deltas too."""
