"""Derive the flags from `EngineConfig` and `RequestOptions`, and read their values back."""

import inspect
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from cyclopts import Group, Parameter
from docstring_parser import parse_from_object
from pydantic import ByteSize

from llamakv.cli.cache import default_folder
from llamakv.cli.decoding import decode
from llamakv.cli.usage import UsageError
from llamakv.core.config import EngineConfig, make_config
from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import RequestOptions, Settings, check_options

Command = TypeVar("Command", bound=Callable[..., int])
Verbose = Annotated[bool, Parameter(help="Show the log.", negative=(), show_default=False)]

_NO_FLAG = {
    # Not text.
    "logits_processor",
    "cancel_event",
    "overflow",
    "cache_store",
    # No command runs a tool, or takes an assistant's message.
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "max_steps",
    "tool_timeout",
    "continue_final_message",
    # Other users could read it in the list of processes. There is LLAMAKV_CACHE_SECRET.
    "cache_secret",
    # The request flags are the defaults.
    "defaults",
    # They only fill in parts of a result that no command prints, so they would do nothing.
    "logprobs",
    "top_logprobs",
    "explain_cache",
}
_IN_A_FILE = "Or a file that holds it."
_REPEATED = "Repeat the flag for each."
_FLAG_NOTES = {
    "schema": _IN_A_FILE,
    "grammar": _IN_A_FILE,
    "chat_template": _IN_A_FILE,
    "choices": _REPEATED,
    "stop": _REPEATED,
    "dry_sequence_breakers": f"{_REPEATED} In bash, a line break is $'\\n', and '' is none.",
    "logit_bias": """As in '{"42": -5}'.""",
    "adapter": """As in '{"sql": 0.5}'.""",
    "projector": "'none' turns media off.",
    "cache_dir": "Default: the user's, and none on Ray.",
}
_DESCRIPTIONS = {
    attribute.arg_name: attribute.description or ""
    for options in (EngineConfig, RequestOptions)
    for attribute in parse_from_object(options).params
}
_REQUEST_GROUP = Group("Request options", sort_key=1)
_ENGINE_GROUP = Group("Engine options", sort_key=2)
_TYPES = {
    name: hint
    for name, hint in (
        get_type_hints(RequestOptions)
        | {name: field.annotation for name, field in EngineConfig.model_fields.items()}
    ).items()
    if name not in _NO_FLAG
} | dict.fromkeys(("schema", "reply_format"), Mapping[str, Any])


def with_option_flags(command: Command) -> Command:
    """Replace a command's `**flags` with one keyword for each option, for cyclopts to read."""
    signature = inspect.signature(command)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    parameters = own + [_parameter(name) for name in _TYPES]
    setattr(command, "__signature__", signature.replace(parameters=parameters))  # noqa: B010
    command.__annotations__ = {p.name: p.annotation for p in parameters}
    return command


def make_engine_config(flags: Mapping[str, Any], *, on_disk: bool = True) -> EngineConfig:
    """The given flags, checked before anything is downloaded, with request flags as `defaults`."""
    try:
        values = {name: _value(name, given) for name, given in flags.items() if given is not None}
        engine = {name: values.pop(name) for name in EngineConfig.model_fields if name in values}
        if on_disk:
            engine.setdefault("cache_dir", default_folder())
        return make_config(None, engine | {"defaults": check_options(values)})
    except InvalidRequestError as error:
        raise UsageError(str(error)) from None


def _parameter(name: str) -> inspect.Parameter:
    kinds = dict(_kinds(_TYPES[name]))
    is_list = Sequence in kinds or Collection in kinds
    parsed: Any = str
    metavar = None
    if is_list:
        parsed = list[str]
        metavar = "TEXT"
    elif Mapping in kinds:
        metavar = "NAME" if name == "adapter" else "JSON"
    elif ByteSize in kinds:
        metavar = "SIZE"
    elif Path in kinds:
        metavar = "PATH"
    elif tuple in kinds:
        metavar = "A,B,..."
    else:
        parsed = next(iter(kinds.values()))
        metavar = "TEXT" if parsed is str else "CHOICE" if Literal in kinds else None
    flag = Parameter(
        help=_help(name),
        group=_ENGINE_GROUP if name in EngineConfig.model_fields else _REQUEST_GROUP,
        metavar=metavar,
        show_default=False,
        negative=None if parsed is bool else (),
        # `--stop ---` is a stop string, and `--stop "[1]"` is no list.
        allow_leading_hyphen=str in kinds or is_list,
        json_list=False,
        json_dict=False,
    )
    annotation = Annotated[parsed | None, flag]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _kinds(hint: Any) -> Iterator[tuple[Any, Any]]:
    """Each alternative of a type except None, as its origin and itself."""
    origin = get_origin(hint)
    if origin in (Union, UnionType):
        for alternative in get_args(hint):
            yield from _kinds(alternative)
    elif hint is not NoneType:
        yield origin or hint, hint


def _help(name: str) -> str:
    """The first paragraph of the option's docstring, and what only its flag needs."""
    text = re.sub(r"\[([^]]+)]\(\S+\.md\S*\)", r"\1", _DESCRIPTIONS[name].partition("\n\n")[0])
    if field := EngineConfig.model_fields.get(name):
        default = field.default
    else:
        default = getattr(Settings(), name)
    if default is True:
        default = "on"
    elif isinstance(default, ByteSize):
        default = default.human_readable()
    elif isinstance(default, tuple):
        default = ", ".join(map(json.dumps, default))
    elif name in ("temperature", "top_p"):
        default = f"the model's, or {default}"
    parts = (text, _FLAG_NOTES.get(name), default and f"Default: {default}.")
    return " ".join(filter(None, parts))


def _value(name: str, given: Any) -> Any:
    kinds = dict(_kinds(_TYPES[name]))
    if name == "chat_template":
        return _source(name, given, "Jinja source", is_inline="{{" in given or "{%" in given)
    if name == "dry_sequence_breakers":
        return [breaker for breaker in given if breaker]
    if name == "projector":
        return given != "none" and given
    if name == "adapter" and not given.lstrip().startswith("{"):
        return given
    if tuple in kinds:
        return given.split(",")
    if name == "grammar":
        return _source(name, given, "a grammar", is_inline=":" in given)
    if Mapping in kinds:
        try:
            is_inline = given.lstrip().startswith(("{", "["))
            return json.loads(_source(name, given, "a JSON object", is_inline=is_inline))
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"--{name.replace('_', '-')} is not JSON: {error}. "
                """Write an object, such as '{"key": 1}', or name a file that holds one."""
            ) from None
    return given


def _source(name: str, given: str, kind: str, *, is_inline: bool) -> str:
    """A flag's text, or that of the file it names. What cannot be inline is meant as a path."""
    if is_inline and not os.path.isfile(given):  # noqa: PTH113
        return given
    try:
        return decode(Path(given).read_bytes(), given)
    except OSError as error:
        raise UsageError(
            f"--{name.replace('_', '-')} {given!r:.80} is neither {kind} nor a file that can be "
            f"read ({error.strerror})."
        ) from None
