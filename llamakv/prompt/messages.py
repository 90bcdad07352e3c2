"""Check OpenAI-shaped messages, and bring them into the shape that templates expect."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llamakv.core.errors import DEEPEST, InvalidRequestError, too_deep
from llamakv.core.results import Source
from llamakv.prompt.media.parts import PARTS, Part, join, rejoin
from llamakv.prompt.pairing import in_calls_order

Message = Mapping[str, Any]
"""An OpenAI-shaped message: a mapping with `role` and `content`."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING = ("reasoning_content", "reasoning", "thinking")


@dataclass(slots=True, eq=False)
class Retrieval:
    """What a search found for a user's message. It is filled in once, when the search ends."""

    sent: Sequence[Source] = ()
    """The passages that go before the message's text, in order."""
    sources: Sequence[Source] = ()
    """Those and the passages of earlier messages, best match first."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A message of a history. It is never changed in place, so forks and threads can share it."""

    message: dict[str, Any]
    ids: list[int] | None = None
    """The tokens that a reply was sampled in."""
    replies: Mapping[str, int] = field(default_factory=dict)
    """Its place in each reply that wrote it, by id, in order: more than one after a `resume`."""
    retrieval: Retrieval | None = None
    """Its passages, in a conversation on a searched set."""


def snapshot(value: Any, depth: int = 0, *, is_content: bool = False) -> Any:
    """A copy of nested lists and dicts, so that the caller may go on changing its own."""
    if isinstance(value, str):
        return value
    if depth > DEEPEST:
        raise too_deep("The input")
    if isinstance(value, Mapping):
        return {
            key: snapshot(item, depth + 1, is_content=is_content or key == "content")
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [snapshot(item, depth + 1, is_content=is_content) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    if is_content and isinstance(value, Path):
        return Path(value).expanduser().absolute()
    if is_content and isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise InvalidRequestError(
        f"No {type(value).__name__} can be part of a prompt here. Use text, numbers, lists and "
        "dicts. Media go in a message's 'content', which is then a list, as bytes or a Path."
    )


def normalize(prompt: str | Sequence[Message], system: str | None) -> list[dict[str, Any]]:
    """Messages whose content is one string. `system` leads, unless they start with their own."""
    if not isinstance(prompt, str | list):
        raise InvalidRequestError(
            f"The prompt is a {type(prompt).__name__}. Pass a string or a list of messages."
        )
    if not prompt:
        raise InvalidRequestError("The prompt is empty. Pass some text, or at least one message.")
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = in_calls_order([_message(message, n) for n, message in enumerate(given)])
    if system is not None and not has_system(messages):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def has_system(prompt: object) -> bool:
    first = prompt[0] if isinstance(prompt, list) and prompt else None
    return isinstance(first, Mapping) and first.get("role") in ("system", "developer")


def _message(message: object, n: int) -> dict[str, Any]:
    where = f"messages[{n}]"
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise InvalidRequestError(
            f"{where} must be a dict whose 'role' is one of: {', '.join(_ROLES)}."
        )
    thought = next((message[key] for key in _REASONING if message.get(key)), "")
    if not isinstance(thought, str):
        raise InvalidRequestError(f"{where}['reasoning_content'] must be a string.")
    if "content" not in message and not (message.get("tool_calls") or thought):
        raise InvalidRequestError(f"{where} has no 'content'. Put the message's text there.")
    result = {key: value for key, value in message.items() if value is not None and key != PARTS}
    result["content"], parts = _content(message, n)
    for part in parts.values():
        if message["role"] == "assistant":
            raise part.error("is in an assistant's message. Move it to a user's")
        result[PARTS] = parts
    if thought:
        result["reasoning_content"] = thought
    if not isinstance(result.get("tool_call_id", ""), str):
        raise InvalidRequestError(f"{where}['tool_call_id'] must be a string.")
    calls = result.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise InvalidRequestError(f"{where}['tool_calls'] must be a list.")
    if calls:
        result["tool_calls"] = [_tool_call(call, where) for call in calls]
    return result


def _content(message: Message, n: int) -> tuple[str, dict[str, Part]]:
    content = message.get("content")
    if content is None or isinstance(content, str):
        return rejoin(content or "", message.get(PARTS), n)
    if isinstance(content, dict) and message["role"] == "tool":
        with contextlib.suppress(TypeError):  # It holds media.
            return json.dumps(content, ensure_ascii=False), {}
    if not isinstance(content, list):
        raise InvalidRequestError(
            f"messages[{n}]['content'] must be a string, a list of parts or None."
        )
    return join(content, n)


def _tool_call(call: object, where: str) -> dict[str, Any]:
    """Templates want arguments as a dict. Text that is not one, such as a cut call, stays text."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise InvalidRequestError(f"Each tool call of {where} needs a 'function' with a 'name'.")
    if not (isinstance(function.get("name"), str) and isinstance(call.get("id", ""), str)):
        raise InvalidRequestError(f"Each tool call of {where} needs a 'name' and an 'id' of text.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments)
        except (ValueError, RecursionError):
            parsed = None
        arguments = snapshot(parsed) if isinstance(parsed, dict) else arguments
    return {**call, "function": {**function, "arguments": arguments}}
