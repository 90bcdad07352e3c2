"""Request options: their names and ranges, their defaults, and how layers of them combine."""

import difflib
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from inspect import iscoroutinefunction
from types import EllipsisType
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from llamakv.errors import InvalidRequestError
from llamakv.view import Policy

LogitsProcessor = Callable[[Any, Any], Any]
"""Takes numpy arrays of all token ids so far and of the next token's logits. Returns logits."""

Scope = str | EllipsisType | None
"""What a reset covers: one salt, None for requests with no salt, or `...` for all."""

_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Probability = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(le=1e6, allow_inf_nan=True)]


@with_config(ConfigDict(extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False))
class RequestOptions(TypedDict, total=False):
    """The keywords of `chat`, `complete` and `prefill`. None means the same as leaving one out."""

    system: str | None
    thinking: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    max_tokens: Annotated[int, Field(ge=1)] | None
    temperature: Annotated[float, Field(ge=0, le=100)] | None
    top_k: Annotated[int, Field(ge=0)] | None
    top_p: _Probability | None
    min_p: _Probability | None
    min_keep: Annotated[int, Field(ge=0)] | None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None
    frequency_penalty: _Penalty | None
    presence_penalty: _Penalty | None
    penalty_last_n: Annotated[int, Field(ge=-1)] | None
    seed: int | None
    logit_bias: Mapping[int, _Bias] | None
    logits_processor: LogitsProcessor | None
    stop: _Stop | Annotated[Sequence[_Stop], Field(max_length=256)] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    logprobs: bool | None
    top_logprobs: Annotated[int, Field(ge=0, le=100)] | None
    cache: bool | None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None
    explain_cache: bool | None
    max_context: Annotated[int, Field(ge=8)] | None
    overflow: Policy | None
    priority: int | None
    cancel_event: threading.Event | None


CHAT_ONLY = ("system", "thinking", "chat_template_kwargs")


@dataclass(frozen=True, slots=True)
class Settings:
    """One request's options, with every layer applied. The values here are the last resort."""

    system: str | None = None
    thinking: bool | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 0.9
    min_p: float = 0.0
    min_keep: int = 1
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_last_n: int = 64
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logits_processor: LogitsProcessor | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    cache: bool = True
    cache_salt: str | None = None
    explain_cache: bool = False
    max_context: int | None = None
    overflow: Policy | None = None
    priority: int = 0
    cancel_event: threading.Event | None = None
    now: datetime | None = None
    """The time that the template sees. A conversation keeps its own, or midnight would miss."""


_NO_POLICY = "overflow takes a policy, as in DropOldTurns(), or a plain `def`."
_adapter = TypeAdapter(RequestOptions)


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, validated and ready to be passed to `Settings`."""
    try:
        valid = _adapter.validate_python(options)
    except ValidationError as error:
        raise InvalidRequestError(explain(error, RequestOptions.__annotations__)) from None
    checked: dict[str, Any] = {name: value for name, value in valid.items() if value is not None}
    if (stop := checked.get("stop")) is not None:
        checked["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
    if isinstance(policy := checked.get("overflow"), type) or iscoroutinefunction(policy):
        raise InvalidRequestError(_NO_POLICY)
    return checked


def explain(error: ValidationError, known: Collection[str]) -> str:
    """One sentence for each bad option in a pydantic error."""
    sentences: dict[str, str] = {}
    # Of a union's errors, the one about a value's type says the least.
    for detail in sorted(error.errors(), key=lambda d: d["type"].endswith(("_type", "_str"))):
        name = str(detail["loc"][0]) if detail["loc"] else ""
        if detail["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            fix = f"Did you mean {close[0]!r}?" if close else f"Options: {', '.join(known)}."
            sentences[name] = f"Unknown option {name!r}. {fix}"
        elif name == "cancel_event":
            sentences[name] = (
                "cancel_event must be a threading.Event. In a task, use reply.cancel()."
            )
        elif name == "overflow":
            sentences[name] = _NO_POLICY
        elif detail["type"] == "value_error":
            sentences[name] = str(detail["ctx"]["error"])
        else:
            sentences.setdefault(name, f"Bad {name} {detail['input']!r:.60}: {detail['msg']}.")
    return " ".join(sentences.values())
