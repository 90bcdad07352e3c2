"""The parts that a fake's answers are made of, and the requests that it records."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from llamakv.core.events import Reasoning
from llamakv.prompt.media.parts import PLACEHOLDER
from llamakv.prompt.messages import normalize


@dataclass(frozen=True, slots=True)
class Call:
    """A call of one of the request's tools. A function is run, and the next answer follows."""

    name: str
    """The tool's name."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Its arguments, which may be as wrong as a model's."""


@dataclass(frozen=True, slots=True)
class Value:
    """A value that is written as JSON, for `schema`. A dict or a pydantic model is one already."""

    value: Any
    """Anything that pydantic can write."""


@dataclass(frozen=True, slots=True)
class Delay:
    """A wait, which a cancel or a timeout ends. What comes before it has been streamed."""

    seconds: float = math.inf
    """How long. By default it lasts until it is ended."""


@dataclass(frozen=True, slots=True, kw_only=True)
class FakeRequest:
    """What a fake was asked, in one round."""

    method: str
    """`chat`, also for conversations and `map`, or else the name of the method."""
    prompt: Any
    """Messages, with any system text and tool results. Or the text, ids, texts or query."""
    options: Mapping[str, Any]
    """The keywords as they were given, over those of the conversation and the defaults. Any
    `texts`, `labels` or `continuations` are among them.
    """

    @property
    def text(self) -> str:
        """The last message's text, or a prompt that is text. Otherwise it is empty."""
        if isinstance(self.prompt, str):
            return self.prompt
        is_messages = bool(self.prompt) and isinstance(self.prompt[0], Mapping)
        content: str = normalize(self.prompt, None)[-1]["content"] if is_messages else ""
        return PLACEHOLDER.sub("", content)


Part = str | Reasoning | Call | Delay | Exception
Given = Part | Value | BaseModel | Mapping[str, Any]
Answer = Given | Sequence[Given] | Callable[[FakeRequest], Given | Sequence[Given]]


def parts_of(answer: Given | Sequence[Given]) -> list[Part]:
    """With each value as its text."""
    return list(map(_part, answer if isinstance(answer, list | tuple) else [answer]))


def _part(given: object) -> Part:
    if isinstance(given, Delay) and not isinstance(given.seconds, int | float):
        raise TypeError(f"{given!r:.60} cannot be part of an answer. Pass a number of seconds.")
    if isinstance(given, str | Reasoning | Call | Delay | Exception):
        return given
    if isinstance(given, Value | BaseModel | Mapping):
        value = given.value if isinstance(given, Value) else given
        return to_json(dict(value) if isinstance(value, Mapping) else value, by_alias=True).decode()
    raise TypeError(
        f"{given!r:.60} cannot be part of an answer. Pass text, Reasoning, Call, Value, Delay, or "
        "an exception with its message."
    )
