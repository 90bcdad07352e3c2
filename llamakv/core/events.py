"""What `Reply.events()` yields."""

from dataclasses import dataclass
from typing import Any

from llamakv.core.results import Logprob, Result, ToolCall

__all__ = ["Done", "Event", "Partial", "Reasoning", "Sentence", "Text", "ToolCall", "ToolResult"]


@dataclass(frozen=True, slots=True)
class Text:
    """Whole characters, with the tokens sampled since the last event.

    `text` is empty only for last tokens that show nothing.
    """

    text: str
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] | None = None


@dataclass(frozen=True, slots=True)
class Reasoning:
    """Like `Text`, for what the model writes before it answers."""

    text: str
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] | None = None


@dataclass(frozen=True, slots=True)
class ToolResult:
    """A function has ended. `content` is what the model is told, also about an `error`."""

    call: ToolCall
    content: str
    value: Any = None
    error: BaseException | None = None


@dataclass(frozen=True, slots=True)
class Partial:
    """The JSON so far, with its open strings and brackets closed. It is not validated."""

    value: Any


@dataclass(frozen=True, slots=True)
class Done:
    """The last event of a reply that did not fail."""

    result: Result


@dataclass(frozen=True, slots=True)
class Sentence:
    """`result.text[start:end]`, without the whitespace around it."""

    text: str
    start: int
    end: int

    def __str__(self) -> str:
        return self.text


Event = Text | Reasoning | ToolCall | ToolResult | Partial | Done
