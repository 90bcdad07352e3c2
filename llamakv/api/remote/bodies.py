"""A request as a server is sent it. Options that the caller has not set are left to the server."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from llamakv.api.remote.connection import Post
from llamakv.api.scores import operation_of
from llamakv.api.stateless import Prompt
from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import Settings
from llamakv.core.view import Policy
from llamakv.prompt.inputs import TextInput
from llamakv.prompt.scored import ScoredInput

_AS_THEY_ARE = [
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repeat_penalty",
    "frequency_penalty",
    "presence_penalty",
    "typical_p",
    "xtc_probability",
    "xtc_threshold",
    "dry_multiplier",
    "dry_base",
    "dry_allowed_length",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "seed",
    "stop",
    "ignore_eos",
    "skip_special_tokens",
    "adapter",
    "cache_salt",
    "regex",
    "grammar",
]
_LLAMAKV_ONLY = [
    "overflow",
    "max_context",
    "priority",
    "cache",
    "min_keep",
    "penalty_last_n",
    "thinking_budget",
]
_FOR_SCORING = ["adapter", "cache", "cache_salt", "max_context", "priority", "top_logprobs"]
_TRANSLATED = [
    "system",
    "thinking",
    "chat_template_kwargs",
    "continue_final_message",
    "tools",
    "tool_choice",
    "schema",
    "show_schema",
    "choices",
    "parallel_tool_calls",
    "max_steps",
    "tool_timeout",
    "logit_bias",
    "logprobs",
    "top_logprobs",
    "cancel_event",
    "timeout",
]


@dataclass(frozen=True, slots=True)
class RemoteSettings(Settings):
    """Settings that know which options were given, because only those are sent."""

    given: frozenset[str] = frozenset()
    is_row: bool = False
    """Whether the request is one of `map`'s."""

    def decides(self, name: str) -> bool:
        return name in self.given

    @classmethod
    def of(cls, settings: Settings, *layers: Mapping[str, Any]) -> "RemoteSettings":
        given = frozenset(name for layer in layers for name in layer)
        for name in sorted(given.difference(_AS_THEY_ARE, _LLAMAKV_ONLY, _TRANSLATED)):
            raise InvalidRequestError(
                f"{name} is not part of the protocol. Remove it, or use a local Engine."
            )
        if settings.overflow is not None:
            _described(settings.overflow)
        return cls(**{f.name: getattr(settings, f.name) for f in fields(Settings)}, given=given)


def chat_post(messages: list[dict[str, Any]], settings: Settings) -> Post:
    body = {"messages": [_message(message) for message in messages], **_common(settings)}
    switch = {} if settings.thinking is None else {"enable_thinking": settings.thinking}
    if kwargs := {**switch, **settings.chat_template_kwargs}:
        body["chat_template_kwargs"] = kwargs
    if settings.show_schema:
        body["show_schema"] = True
    if settings.continue_final_message:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    if settings.logprobs or settings.top_logprobs:
        body |= {"logprobs": True, "top_logprobs": settings.top_logprobs}
    if settings.tools:
        # llama-server ignores a choice by name, but every server can require its only tool.
        named = settings.tool_choice not in ("auto", "none", "required")
        body["tools"] = [
            t.description for t in (settings.callable_tools if named else settings.tools)
        ]
        body["tool_choice"] = "required" if named else settings.tool_choice
        body["parallel_tool_calls"] = settings.parallel_tool_calls and not named
    return _post("/chat/completions", body, settings)


def completion_post(prompt: str | list[int], suffix: str | None, settings: Settings) -> Post:
    wanted = settings.logprobs or settings.top_logprobs
    logprobs = {"logprobs": max(1, settings.top_logprobs)} if wanted else {}
    texts = {"prompt": prompt} if suffix is None else {"prompt": prompt, "suffix": suffix}
    body = {**texts, "return_token_ids": True, **_common(settings), **logprobs}
    body.pop("thinking_budget", None)  # A default, which only chats have a use for.
    return _post("/completions", body, settings)


def scoring_post(prompt: Prompt, scored: ScoredInput, settings: Settings) -> Post:
    given = filter(settings.decides, _FOR_SCORING)
    body = {name: getattr(settings, name) for name in given}
    if isinstance(text := scored.prompt, TextInput):
        body["prompt"] = prompt
        if not scored.classifies:
            body |= {"add_bos": text.add_bos, "parse_special": text.parse_special}
    else:
        messages: Any = prompt
        body |= {
            "messages": list(map(_message, messages)),
            "chat_template_kwargs": settings.chat_template_kwargs or None,
            "continue_final_message": settings.continue_final_message or None,
            "tools": [tool.description for tool in settings.tools] or None,
        }
    body["labels" if scored.classifies else "continuations"] = scored.continuations
    method = operation_of(scored)
    return replace(_post(f"/{method}", body, settings), needs=(f"{method}()",))


def _post(path: str, body: dict[str, Any], settings: Settings) -> Post:
    assert isinstance(settings, RemoteSettings)
    needs = tuple(name for name in _LLAMAKV_ONLY if name in body)
    return Post(path, body, needs, {"priority": -1} if settings.is_row else {}, settings.is_row)


def _common(settings: Settings) -> dict[str, Any]:
    given = filter(settings.decides, (*_AS_THEY_ARE, *_LLAMAKV_ONLY))
    body = {name: value for name in given if (value := getattr(settings, name)) is not None}
    if settings.overflow is not None:
        body["overflow"] = _described(settings.overflow)
    if settings.logit_bias:
        body["logit_bias"] = {
            str(token): -100 if bias == -math.inf else bias
            for token, bias in settings.logit_bias.items()
        }
    if settings.schema is not None:
        described = {"name": "answer", "schema": settings.schema.json}
        body["response_format"] = {"type": "json_schema", "json_schema": described}
    if settings.choices is not None:
        body["grammar"] = "root ::= " + " | ".join(
            json.dumps(c, ensure_ascii=False) for c in settings.choices
        )
    return body | {"stream": True, "stream_options": {"include_usage": True}}


def _described(policy: Policy) -> dict[str, Any]:
    from llamakv.cache.policies import BUILT_IN  # It imports numpy, which few callers need.

    built_in: Any = policy
    if BUILT_IN.get(name := type(policy).__name__) is not type(built_in):
        raise InvalidRequestError(
            "A policy of your own cannot be sent to a server. Use a local Engine, or one of: "
            f"{', '.join(BUILT_IN)}."
        )
    return {"policy": name, **asdict(built_in)}


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """With arguments as text, as they are on the wire."""
    calls = []
    for call in message.get("tool_calls") or ():
        given = call["function"].get("arguments") or {}
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        calls.append(
            {"type": "function", **call, "function": {**call["function"], "arguments": text}}
        )
    return {**message, "tool_calls": calls} if calls else message
