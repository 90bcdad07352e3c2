"""What every protocol's request comes down to, and what writes its answer."""

import base64
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llamakv.core.events import Event, ToolCall, ToolCallDelta
from llamakv.core.results import Logprob, Result
from llamakv.protocol.failures import WireError
from llamakv.protocol.fields import with_whole_characters

Json = dict[str, Any]

# ASCII only: some clients split a stream's lines at U+2028 and U+0085 too.
dumps = json.JSONEncoder(separators=(",", ":")).encode

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
_PACKED = "llamakv:"
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """What one HTTP request asks an engine for.

    `n` replies to each prompt. A prompt is messages if `chat`, or else text or token ids.
    """

    prompts: list[Any]
    options: Json
    chat: bool = True
    n: int = 1
    stream: bool = False
    wants_prompt_ids: bool = False
    wants_progress: bool = False


@dataclass(frozen=True, slots=True)
class PromptProgress:
    """How far one reply's prompt has been read, in tokens."""

    total: int
    cached: int
    processed: int
    """With the cached ones."""
    seconds: float

    def shape(self) -> Json:
        """As llama-server gives it."""
        counts = {"total": self.total, "cache": self.cached, "processed": self.processed}
        return {"prompt_progress": counts | {"time_ms": round(1000 * self.seconds)}}


class Writer:
    """Renders one job's answer: whole, or as server-sent events. Replies are known by index."""

    prompt_ids: Sequence[list[int]] = ()
    """For each prompt. Set before anything is written, if the job wants them."""

    def whole(self, results: list[Result]) -> Json:
        raise NotImplementedError

    def start(self) -> str:
        raise NotImplementedError

    def progress(self, index: int, progress: PromptProgress) -> str:
        """If the job wants it: as a prompt is read, and at least once before its reply's events."""
        raise NotImplementedError

    def keep_alive(self) -> str:
        """An event that says nothing. A comment would not do: clients time out between events."""
        raise NotImplementedError

    def event(self, index: int, event: Event | ToolCallDelta) -> str:
        raise NotImplementedError

    def end(self, results: list[Result]) -> str:
        raise NotImplementedError

    def fail(self, error: WireError) -> str:
        raise NotImplementedError


def data(value: Json) -> str:
    return f"data: {dumps(value)}\n\n"


def named(value: Json) -> str:
    return f"event: {value['type']}\ndata: {dumps(value)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + os.urandom(16).hex()


def arguments_of(call: ToolCall) -> str:
    return str(call.to_openai()["function"]["arguments"])


def call_shape(call_id: str, name: str, arguments: str | Json) -> Json:
    function = {"name": name, "arguments": whole_arguments(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def whole_arguments(arguments: Any) -> Any:
    """Arguments are JSON inside JSON, so half a character in them outlasts the body's repair."""
    suspect = isinstance(arguments, str) and _SURROGATE.search(arguments)
    return with_whole_characters(arguments) if suspect else arguments


def pack_reasoning(text: str) -> str:
    """For the opaque field that a client sends back when it keeps no reasoning as text."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(opaque: str) -> str:
    """Empty for what another server has encrypted, for its own models."""
    if not opaque.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(opaque.removeprefix(_PACKED)).decode()
    except ValueError:
        return ""


def token_name(entry: Logprob, as_id: bool) -> str:
    return f"token_id:{entry.token_id}" if as_id else entry.token


def finite(entry: Logprob) -> float:
    return max(_LEAST_LOGPROB, entry.logprob)


def logprob_shapes(entries: Sequence[Logprob], as_ids: bool = False) -> list[Json]:
    def shape(entry: Logprob) -> Json:
        token = token_name(entry, as_ids)
        return {"token": token, "logprob": finite(entry), "bytes": list(entry.bytes)}

    return [{**shape(each), "top_logprobs": [*map(shape, each.top_logprobs)]} for each in entries]


def without_billing_line(messages: list[Json]) -> list[Json]:
    """Some agents lead the system text with a line for billing, which differs in every request."""
    if not messages or messages[0].get("role") not in ("system", "developer"):
        return messages
    match content := messages[0].get("content"):
        case str():
            kept: Any = _BILLING_LINE.sub("", content)
        case [{"text": str(text)} as first, *rest] if _BILLING_LINE.match(text):
            text = _BILLING_LINE.sub("", text)
            kept = [{**first, "text": text}, *rest] if text else rest
        case _:
            return messages
    return (
        [{**messages[0], "content": kept}, *messages[1:]] if kept or not content else messages[1:]
    )
