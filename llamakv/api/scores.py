"""Requests that score continuations or choose a label. Their replies' `parsed` has the answer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from enum import Enum
from typing import Any, TypeVar

from llamakv.api.reply import Reply
from llamakv.api.requests import settings_for, start_reply
from llamakv.core.bounds import MOST_TO_TOKENIZE, at_most, is_collection
from llamakv.core.errors import InvalidRequestError, OutputError
from llamakv.core.options import Settings
from llamakv.core.scores import Score, Verdict
from llamakv.prompt.inputs import ChatInput, TextInput
from llamakv.prompt.scored import ScoredInput
from llamakv.worker.port import Port

T = TypeVar("T")

_MOST_CONTINUATIONS = 10_000
_OPTIONS = (
    "system", "thinking", "chat_template_kwargs", "continue_final_message", "tools", "top_logprobs",
    "adapter", "cache", "cache_salt", "explain_cache", "max_context", "priority", "cancel_event",
    "timeout",
)  # fmt: skip
"""Those that shape a prompt or its place in the queue. The others are about sampling."""


def start_score(
    port: Port,
    prompt: ChatInput | TextInput,
    continuations: Iterable[str | Iterable[int]],
    options: Mapping[str, Any],
) -> Reply[list[Score]]:
    settings = _settings(port, options)
    return _start(port, settings, ScoredInput(prompt, check_continuations(continuations), False))


def classifier(
    port: Port, labels: Iterable[str], options: Mapping[str, Any]
) -> Callable[[ChatInput | TextInput], Reply[Verdict]]:
    """Check the labels and the options once, for any number of prompts."""
    settings, checked = _settings(port, options), check_labels(labels)
    return lambda prompt: _start(port, settings, ScoredInput(prompt, checked, True))


async def answer_of(reply: Reply[T]) -> T:
    result = await reply
    if result.finish_reason == "cancelled":
        raise OutputError("Scoring was cancelled before it had finished. Ask again.", result)
    return result.parsed


def _start(port: Port, settings: Settings, scored: ScoredInput) -> Reply[Any]:
    return start_reply(port, settings, lambda _: scored, chat=False, operation=operation_of(scored))


def operation_of(scored: ScoredInput) -> str:
    return "classify" if scored.classifies else "score"


def _settings(port: Port, options: Mapping[str, Any]) -> Settings:
    return for_scoring(settings_for(port, options), options)


def for_scoring(settings: Settings, options: Mapping[str, Any]) -> Settings:
    """`options` are the call's own. Defaults that are about sampling do not apply."""
    for name, value in options.items():
        if value is not None and name not in _OPTIONS:
            raise InvalidRequestError(
                f"{name} has no effect on scores, since nothing is sampled. Remove it."
            )
    if options.get("thinking"):
        raise InvalidRequestError(
            "Scores are of an answer with no reasoning before it. Remove thinking=True, or use "
            "chat() with choices=."
        )
    return replace(
        settings,
        thinking=False,
        tool_choice="none",
        max_tokens=1,
        overflow=None,
        stop=(),
        schema=None,
        regex=None,
        choices=None,
        grammar=None,
    )


def check_continuations(given: Iterable[str | Iterable[int]]) -> tuple[str | list[int], ...]:
    continuations: list[str | list[int]] = []
    room = MOST_TO_TOKENIZE
    for each in _listed(given, "continuations"):
        if not is_collection(each):
            raise InvalidRequestError(
                f"A continuation is {each!r:.40}. Pass a list of texts, or of lists of token ids."
            )
        continuations.append(each if isinstance(each, str) else at_most(each, room, "token ids"))
        if (room := room - len(continuations[-1])) < 0:
            raise InvalidRequestError(
                f"The continuations have over {MOST_TO_TOKENIZE:,} characters. Pass fewer."
            )
    return tuple(continuations)


def check_labels(given: Iterable[str]) -> tuple[str | list[int], ...]:
    labels = [each.value if isinstance(each, Enum) else each for each in _listed(given, "labels")]
    seen = set()
    for label in labels:
        if not isinstance(label, str) or not label:
            raise InvalidRequestError(f"A label is {label!r:.40}. Pass texts that are not empty.")
        if label in seen:
            raise InvalidRequestError(f"The label {label!r:.40} is given twice. Pass each once.")
        seen.add(label)
    return check_continuations(labels)


def _listed(given: Iterable[T], name: str) -> list[T]:
    if isinstance(given, str) or not is_collection(given):
        raise InvalidRequestError(f"{name} is {given!r:.40}. Pass a list, even of one.")
    if not (items := at_most(given, _MOST_CONTINUATIONS, name)):
        raise InvalidRequestError(f"There are no {name}. Pass at least one.")
    return items
