"""Request options: their names and ranges, their defaults, and how layers of them combine."""

import functools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from inspect import iscoroutinefunction
from types import EllipsisType, UnionType
from typing import Annotated, Any, Generic, _SpecialForm

from pydantic import (
    ConfigDict,
    Field,
    GetPydanticSchema,
    SkipValidation,
    TypeAdapter,
    ValidationError,
    with_config,
)
from typing_extensions import TypedDict

from llamakv.core.errors import InvalidRequestError
from llamakv.core.mcp import McpSession
from llamakv.core.results import Parsed
from llamakv.core.schema import MOST_CHARACTERS, Schema
from llamakv.core.tools import McpServer, Tool, checked_sources, tools_of
from llamakv.core.view import Policy

LogitsProcessor = Callable[[Any, Any], Any]
"""A function from numpy arrays of all token ids so far and of the next logits, to logits."""

MOST_FORCED = 64
"""The most tokens that one step adds to a request. Only a grammar makes it more than one."""

RANDOM_SEEDS = (None, -1, 2**32 - 1)
"""No seed, and llama.cpp's two spellings of that."""

Scope = str | EllipsisType | None
"""What a reset covers: one salt, None for requests with no salt, or `...` for all."""

_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Breaker = Annotated[str, Field(min_length=1, max_length=40)]
_Probability = Annotated[float, Field(ge=0, le=1)]
Scale = Annotated[float, Field(ge=-100, le=100)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(le=1e6, allow_inf_nan=True)]
_Source = Annotated[str, Field(min_length=1, max_length=MOST_CHARACTERS)]
_AS_LIST = GetPydanticSchema(lambda _, schema_of: schema_of(list[_Source]))
"""Pydantic reads a set, an array or an enum as a list, but as no sequence."""


@with_config(ConfigDict(extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False))
class RequestOptions(TypedDict, Generic[Parsed], total=False):
    """The keywords of `chat`, `complete` and `prefill`. None is the same as leaving one out."""

    system: str | None
    """A system message to put first.

    As a default, it yields to messages that have their own.
    """
    thinking: bool | None
    """Whether a reasoning model thinks first. Default: as its template decides.

    See [reasoning](tools.md#reasoning).
    """
    thinking_budget: Annotated[int, Field(ge=0)] | None
    """The most tokens of reasoning."""
    chat_template_kwargs: Mapping[str, Any] | None
    """More variables for the chat template.

    They are merged with those in `defaults`.
    """
    continue_final_message: bool | None
    """Go on from the last message, an assistant's. The result has only the new text.

    End it without a space, which a model would write as part of its next word.
    """
    tools: (
        Sequence[SkipValidation[Callable[..., Any] | Mapping[str, Any] | Tool | McpSession]] | None
    )
    """What the model may call: [functions or descriptions](tools.md), or [MCP sessions](mcp.md)."""
    tool_choice: str | Mapping[str, Any] | None
    """`auto`, `none`, `required`, or the tool that must be called."""
    parallel_tool_calls: bool | None
    """Whether one message may hold several calls."""
    max_steps: Annotated[int, Field(ge=1)] | None
    """The most rounds in a tool loop."""
    tool_timeout: Annotated[float, Field(gt=0)] | None
    """The seconds that one round's tools may take."""
    schema: SkipValidation[type[Parsed] | Mapping[str, Any] | UnionType | _SpecialForm | None]
    """A JSON Schema that the answer must fit.

    A type will do too. Each [constraint](typed-output.md) replaces any that is a default.
    """
    show_schema: bool | None
    """Show `schema` to the model, with its descriptions, after the last user's message."""
    regex: _Source | None
    """A regular expression that the whole answer must match."""
    choices: Annotated[Collection[_Source], _AS_LIST, Field(min_length=1, max_length=10_000)] | None
    """The answers that are allowed. They are [compared whole](scores.md#choices-and-enums)."""
    grammar: _Source | None
    """A Lark or GBNF grammar that the answer must follow."""
    max_tokens: Annotated[int, Field(ge=1)] | None
    """The most tokens in a reply. Default: the room left in the context."""
    temperature: Annotated[float, Field(ge=0, le=100)] | None
    """Randomness. 0 always takes the likeliest token."""
    top_k: Annotated[int, Field(ge=0)] | None
    """Draw from this many of the likeliest tokens. 0 is all."""
    top_p: _Probability | None
    """Keep the likeliest tokens, up to this probability."""
    min_p: _Probability | None
    """Drop tokens less likely than this share of the likeliest one."""
    min_keep: Annotated[int, Field(ge=0)] | None
    """The fewest tokens that `typical_p`, `top_p`, `min_p` and XTC leave."""
    typical_p: _Probability | None
    """Keep the tokens whose surprise is nearest to the expected one, up to this probability."""
    xtc_probability: _Probability | None
    """How often XTC drops all but the last of the likeliest tokens, for more varied text."""
    xtc_threshold: _Probability | None
    """The probability from which XTC counts a token among the likeliest."""
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None
    """Above 1, makes recent tokens less likely.

    It divides their positive logits, and multiplies the negative ones.
    """
    frequency_penalty: _Penalty | None
    """Lowers a recent token's logit for each time it has occurred. From -2 to 2."""
    presence_penalty: _Penalty | None
    """Lowers a recent token's logit once. From -2 to 2."""
    penalty_last_n: Annotated[int, Field(ge=-1)] | None
    """How many tokens are recent, the prompt's included. -1 is all."""
    dry_multiplier: Annotated[float, Field(ge=0, le=100)] | None
    """Above 0, turns on DRY, which lowers the logit of a token that would extend a repeated run.

    0.8 is usual. The penalty is `dry_multiplier * dry_base ** (run - dry_allowed_length)`.
    """
    dry_base: Annotated[float, Field(ge=1, le=100)] | None
    """How fast DRY's penalty grows with the run."""
    dry_allowed_length: Annotated[int, Field(ge=0)] | None
    """The longest run of tokens that DRY lets repeat for free."""
    dry_penalty_last_n: Annotated[int, Field(ge=-1)] | None
    """How many tokens DRY looks back, the prompt's included. -1 is all."""
    dry_sequence_breakers: Annotated[Sequence[_Breaker], Field(max_length=256)] | None
    """Texts that end a run for DRY."""
    seed: int | None
    """Fixes the random draws. Default, or with -1: a random one.

    See [reproducibility](cache.md#reuse-and-the-answer).
    """
    logit_bias: Mapping[int, _Bias] | None
    """Numbers to add to logits, by token id.

    `-math.inf` bans the token.
    """
    logits_processor: LogitsProcessor | None
    """`f(token_ids, logits) -> logits`, on numpy arrays. It runs on the worker, so it delays every
    stream.
    """
    stop: _Stop | Annotated[Sequence[_Stop], Field(max_length=256)] | None
    """Texts that end the reply. No part of one is streamed.

    A [constraint](typed-output.md) overrides them.
    """
    ignore_eos: bool | None
    """Never sample an end-of-generation token."""
    skip_special_tokens: bool | None
    """Leave control tokens out of the text."""
    logprobs: bool | None
    """Report each token's log-probability, before any bias, penalty or temperature.

    A token that ends the reply is among them.
    """
    top_logprobs: Annotated[int, Field(ge=0, le=100)] | None
    """Report this many alternatives with each, up to 100."""
    adapter: str | Mapping[str, Scale] | None
    """One of the engine's adapters by its name, or a mapping of names to scales."""
    cache: bool | None
    """Reuse computed tokens, and keep new ones."""
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None
    """Share cached tokens only with requests that have this salt."""
    explain_cache: bool | None
    """Show the text around a miss in `result.cache`."""
    max_context: Annotated[int, Field(ge=8)] | None
    """The most tokens that the request may hold at once. Default: `n_ctx`, up to the model's
    context.
    """
    overflow: Policy | None
    """A policy that [drops tokens](dropping.md) at `max_context`."""
    priority: int | None
    """Higher starts first, and has its prompt read first.

    Below 0, it [yields](typed-output.md#batches) to others.
    """
    timeout: Annotated[float, Field(gt=0)] | None
    """The most seconds for a reply, with its wait in the queue. Default: no limit.

    Its tools and later rounds count too. After that it fails with `RequestTimeoutError`.
    """
    cancel_event: threading.Event | None
    """A `threading.Event` that cancels the reply. It is checked between decode calls."""


CHAT_ONLY = (
    "system", "thinking", "thinking_budget", "chat_template_kwargs", "continue_final_message",
    "tools", "tool_choice", "parallel_tool_calls", "max_steps", "tool_timeout", "show_schema",
)  # fmt: skip
CONSTRAINTS = ("schema", "regex", "choices", "grammar")


@dataclass(frozen=True, slots=True)
class Settings:
    """One request's options, with every layer applied. The values here are the last resort."""

    system: str | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    tools: tuple[Tool, ...] = ()
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    max_steps: int = 8
    tool_timeout: float = 60.0
    schema: Schema | None = None
    show_schema: bool = False
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None
    max_tokens: int | None = None
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 0.9
    min_p: float = 0.0
    min_keep: int = 1
    typical_p: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_last_n: int = 64
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logits_processor: LogitsProcessor | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    adapter: str | Mapping[str, float] | None = None
    cache: bool = True
    cache_salt: str | None = None
    explain_cache: bool = False
    max_context: int | None = None
    overflow: Policy | None = None
    priority: int = 0
    timeout: float | None = None
    cancel_event: threading.Event | None = None
    now: datetime | None = None
    """The time that the template sees. A conversation keeps its own, or midnight would miss."""
    tool_sources: tuple[Tool | McpServer, ...] = ()
    """What `tools` was given as, if that has MCP servers."""

    def decides(self, name: str) -> bool:
        """Whether its value of an option is the one that applies. A server has defaults too."""
        return True

    @property
    def cancel_is_set(self) -> bool:
        return self.cancel_event is not None and self.cancel_event.is_set()

    @property
    def constrained(self) -> bool:
        return bool(self.schema or self.regex or self.choices or self.grammar)

    @property
    def mcp_servers(self) -> list[McpServer]:
        return [source for source in self.tool_sources if isinstance(source, McpServer)]

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        if self.tool_choice in ("auto", "required"):
            return self.tools
        return tuple(tool for tool in self.tools if tool.name == self.tool_choice != "none")


_VARIABLES = "chat_template_kwargs"
_NO_POLICY = "overflow takes a policy, as in DropOldTurns(), or a plain `def`."


@functools.cache
def _adapter() -> TypeAdapter[RequestOptions]:
    """Slow to build, so not at import. Loading a model builds it, on the worker thread."""
    return TypeAdapter(RequestOptions)


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, validated and ready to be passed to `Settings`."""
    try:
        valid = _adapter().validate_python(options)
    except ValidationError as error:
        raise InvalidRequestError(explain(error, RequestOptions.__annotations__)) from None
    checked: dict[str, Any] = {name: value for name, value in valid.items() if value is not None}
    if (stop := checked.get("stop")) is not None:
        checked["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
    if isinstance(policy := checked.get("overflow"), type) or iscoroutinefunction(policy):
        raise InvalidRequestError(_NO_POLICY)
    if len(given := [name for name in CONSTRAINTS if name in checked]) > 1:
        raise InvalidRequestError(f"{' and '.join(given)} each constrain the text. Pass one.")
    if sum(map(len, checked.get("choices", ()))) > MOST_CHARACTERS:
        raise InvalidRequestError(f"choices has over {MOST_CHARACTERS:,} characters. Use fewer.")
    for name, convert in _CONVERSIONS.items():
        if name in checked:
            checked[name] = convert(checked[name])
    return checked


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Checked options, of which each layer overrides those before it.

    A constraint replaces one of any kind, and the template's variables add up.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        if not layer.keys().isdisjoint(CONSTRAINTS):
            merged = {name: value for name, value in merged.items() if name not in CONSTRAINTS}
        variables = {**merged.get(_VARIABLES, {}), **layer.get(_VARIABLES, {})}
        merged |= {**layer, _VARIABLES: variables} if variables else layer
    return merged


def combine(*layers: Mapping[str, Any]) -> Settings:
    merged = merge(*layers)
    if not merged.keys().isdisjoint(CONSTRAINTS):
        merged.pop("stop", None)  # It would cut the answer where the constraint does not end.
    if any(isinstance(source, McpServer) for source in merged.get("tools", ())):
        sources = merged.pop("tools")
        return Settings(**merged, tools=tools_of(sources), tool_sources=sources)
    return _with_known_choice(Settings(**merged))


def with_listed_tools(settings: Settings) -> Settings:
    """After its MCP servers have been asked."""
    return _with_known_choice(replace(settings, tools=tools_of(settings.tool_sources)))


def _with_known_choice(settings: Settings) -> Settings:
    if settings.tool_choice not in ("auto", "none") and not settings.callable_tools:
        names = ", ".join(tool.name for tool in settings.tools) or "none"
        raise InvalidRequestError(
            f"tool_choice is {settings.tool_choice!r:.80}, but the tools are: {names:.400}. "
            "Pass 'auto', 'none', 'required', or one of the tools' names."
        )
    return settings


def _choice(given: str | Mapping[str, Any]) -> str:
    named = given if isinstance(given, str) else given.get("function", given)
    if not isinstance(name := named.get("name") if isinstance(named, Mapping) else named, str):
        raise InvalidRequestError("tool_choice names no function. Pass a tool's name.")
    return name


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "tools": checked_sources,
    "tool_choice": _choice,
    "schema": Schema.of,
    "choices": tuple,
    "dry_sequence_breakers": tuple,
}


_ELSEWHERE = {
    "stream": "Iterate the reply to stream it.",
    "response_format": "Pass schema=, with a pydantic model or a JSON Schema.",
    "chat_format": "None is needed. To replace the model's own, give the engine chat_template=.",
    "chat_handler": "None is needed. For media, give the engine projector=.",
    "embedding": "None is needed. Call embed().",
    "lora_path": "Give the engine adapters={name: path}.",
    "verbose": "Set the level of the 'llamakv' logger.",
}
"""What to do about the names that people bring from `llama_cpp.Llama`."""


def _instead_of(name: str, known: Collection[str]) -> str:
    if name in _ELSEWHERE:
        return _ELSEWHERE[name]
    import difflib

    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    return f"Did you mean {close[0]!r}?" if close else f"Options: {', '.join(known)}."


def explain(error: ValidationError, known: Collection[str]) -> str:
    """One sentence for each bad option in a pydantic error."""
    sentences: dict[str, str] = {}
    # Of a union's errors, the one about a value's type says the least.
    for detail in sorted(error.errors(), key=lambda d: d["type"].endswith(("_type", "_str"))):
        name = str(detail["loc"][0]) if detail["loc"] else ""
        if detail["type"] == "extra_forbidden":
            sentences[name] = f"Unknown option {name!r}. {_instead_of(name, known)}"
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
