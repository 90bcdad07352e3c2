"""Loosen the parts of a request's schemas that do not compile, and log what is not enforced."""

import copy
import functools
import itertools
import json
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from llamakv.core.json_schema.normal import Normal, any_object, nodes
from llamakv.core.options import Settings
from llamakv.core.reply_format import ReplyFormat
from llamakv.core.schema import Schema
from llamakv.core.tools import Tool

_logger = logging.getLogger("llamakv")

_MOST_TRIALS = 64
"""Of one schema's parts, each of which is compiled alone."""
_SHAPE = {
    "type", "enum", "anyOf", "$ref", "$defs", "items", "prefixItems", "properties", "required",
    "additionalProperties",
}  # fmt: skip
_SCALARS = ("string", "number", "integer")

Compiled = TypeVar("Compiled")
_Fits = Callable[[Any], bool]
"""Whether a root in the normal form compiles."""


class Relaxer(Generic[Compiled]):
    """Compiles a request with `build`, which raises if it cannot, and remembers what gave way."""

    def __init__(self, build: Callable[[ReplyFormat, Settings], Compiled]) -> None:
        self._build = build
        self._known = LRUCache[tuple[ReplyFormat, str, bool], Schema](256)
        self._lock = threading.Lock()

    def compiled(self, form: ReplyFormat, settings: Settings) -> Compiled:
        if settings.schema is not None:
            _refuse_if_faulty(settings.schema)
        known = _with_schemas(settings, functools.partial(self._recalled, form))
        try:
            compiled = self._build(form, known)
        except Exception:
            if settings.schema is None and settings.constrained:
                self._build(form, replace(settings, tools=(), tool_choice="auto"))
            known = _with_schemas(known, functools.partial(self._relaxed, form))
            if not self._builds(form, known):  # The tools compile one by one, but not together.
                known = _with_schemas(known, _only_names)
            compiled = self._build(form, known)
        for tool in known.tools:
            _log(f"The tool {tool.name!r}", tool.schema)
        if known.schema is not None:
            _log("The schema", known.schema)
        return compiled

    def _recalled(self, form: ReplyFormat, schema: Schema) -> Schema:
        with self._lock:
            return self._known.get((form, schema.text, schema.of_arguments), schema)

    def _relaxed(self, form: ReplyFormat, schema: Schema) -> Schema:
        def fits(root: Any) -> bool:
            trial = _replaced(schema, root, [])
            if not schema.of_arguments:
                return self._builds(form, Settings(schema=trial))
            tool = Tool({"name": "f"})
            tool.schema = trial
            return self._builds(form, Settings(tools=(tool,), tool_choice="required"))

        if fits(schema.normal):
            return schema
        relaxed = next((one for one in _looser(schema, fits) if fits(one.normal)), schema)
        with self._lock:
            self._known[form, schema.text, schema.of_arguments] = relaxed
        return relaxed

    def _builds(self, form: ReplyFormat, settings: Settings) -> bool:
        try:
            self._build(form, settings)
        except Exception:
            return False
        return True


def _refuse_if_faulty(schema: Schema) -> None:
    """An answer could be neither held to it nor checked against it."""
    if schema.modern.faults:
        raise ValueError(f"it has {schema.modern.faults[0]}")
    if schema.normal is False:
        raise ValueError("no value fits it")


def _with_schemas(settings: Settings, change: Callable[[Schema], Schema]) -> Settings:
    tools = tuple(map(copy.copy, settings.tools))
    for tool in tools:
        tool.schema = change(tool.schema)
    return replace(settings, tools=tools, schema=settings.schema and change(settings.schema))


def _looser(schema: Schema, fits: _Fits) -> Iterator[Schema]:
    """Each is looser than the last."""
    root = json.loads(json.dumps(schema.normal))
    dropped = []
    limited = (n for n in nodes(root) if n.get("type") in _SCALARS and n.keys() - _SHAPE)
    for node in itertools.islice(limited, _MOST_TRIALS):
        for key in _faulty_keywords(node, fits):
            dropped.append(f"the {key} {node.pop(key)!r:.60}")
    if dropped:
        yield _replaced(schema, copy.deepcopy(root), dropped)
    for kinds, what in ((("object", "array"), "objects and arrays"), (_SCALARS, "values")):
        for node in nodes(root):
            if node.get("type") in kinds:
                if node.pop("patternProperties", None):
                    node["additionalProperties"] = {}
                for key in node.keys() - _SHAPE:
                    del node[key]
        dropped.append(f"the limits on its {what}")
        yield _replaced(schema, copy.deepcopy(root), dropped)
    if "properties" in root and len(root["properties"]) <= _MOST_TRIALS:
        root.pop("anyOf", None)
        for key, node in root["properties"].items():
            if not fits(_holding(node) | {"$defs": root.get("$defs", {})}):
                root["properties"][key] = {}
                dropped.append(f"the value of {key!r:.60}")
        yield _replaced(schema, root, dropped)
    yield _only_names(schema)
    yield _replaced(schema, any_object() if "properties" in root else {}, ["all of it"])


def _faulty_keywords(node: dict[str, Any], fits: _Fits) -> tuple[str, ...]:
    """None if the scalar compiles, else one without which it does, else all."""
    limits = [key for key in node if key not in _SHAPE]
    for without in [(), *((key,) for key in limits)]:
        if fits(_holding({k: v for k, v in node.items() if k not in (*without, "$defs")})):
            return without
    return tuple(limits)


def _only_names(schema: Schema) -> Schema:
    """An object's keys, and the types of those that are scalars."""
    if "properties" not in (root := schema.normal):
        return _replaced(schema, {}, ["all of it"])
    properties = {
        key: {"type": node["type"]} if node.get("type") in (*_SCALARS, "boolean") else {}
        for key, node in root["properties"].items()
        if node is not False
    }
    loose = _holding({}) | {"properties": properties, "required": root["required"]}
    if root["additionalProperties"] is not False or "patternProperties" in root:
        loose["additionalProperties"] = {}
    return _replaced(schema, loose, ["all but its keys"])


def _holding(node: Any) -> dict[str, Any]:
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": {"a": node}, "required": ["a"]}


def _replaced(schema: Schema, root: Any, dropped: list[str]) -> Schema:
    return replace(schema, relaxed=Normal(root, (*schema.loosened, *dropped)))


def _log(what: str, schema: Schema) -> None:
    unread = (*schema.modern.faults, *schema.modern.skipped)
    if unread:
        _warn_once(f"{what} has parts that are ignored: {'; '.join(unread):.600}.")
    if later := [part for part in schema.loosened if part not in unread]:
        _warn_once(
            f"{what} has parts that no grammar can enforce, so they are checked afterwards: "
            f"{'; '.join(later):.600}."
        )


@functools.lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    _logger.warning("%s", message)
