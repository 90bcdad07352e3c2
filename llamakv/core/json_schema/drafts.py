"""Rewrite a schema of any draft, or of OpenAPI 3.0, as well-formed draft 2020-12."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from referencing import Anchor, Registry, Specification
from referencing.exceptions import Unresolvable

from llamakv.core.json_schema import patterns
from llamakv.core.json_schema.keys import spelt_names

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_OTHER_NAMES = {
    "dict": "object", "map": "object", "hashmap": "object",
    "list": "array", "tuple": "array", "arraylist": "array",
    "str": "string", "char": "string", "float": "number", "double": "number",
    "int": "integer", "long": "integer", "bool": "boolean", "none": "null",
}  # fmt: skip
"""Types as programming languages call them, which hand-written tools often do."""
_ONE = (
    "items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else",
    "unevaluatedItems", "unevaluatedProperties",
)  # fmt: skip
_LISTS = ("prefixItems", "allOf", "anyOf", "oneOf")
_MAPS = ("properties", "patternProperties", "dependentSchemas")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_PYDANTIC_BOUNDS = dict(zip(("ge", "le", "gt", "lt", "multiple_of"), _BOUNDS, strict=True))
"""It leaves its own names in the schema of a union, such as `int | float`."""
_COUNTS = tuple(
    edge + what for what in ("Length", "Items", "Properties", "Contains") for edge in ("min", "max")
)
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


@dataclass(frozen=True, slots=True)
class Modern:
    """A schema whose references are all `#/$defs/d<number>`, and whose keywords are well-formed."""

    json: dict[str, Any]
    faults: tuple[str, ...]
    """Parts that have no meaning, such as a reference that leads nowhere. They allow any value."""
    skipped: tuple[str, ...]
    """Keywords that could not be read."""


def modernize(schema: dict[str, Any]) -> Modern:
    return _Modernizer().whole(schema)


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}
    return names.get(type(value), "null")


def has_type(value: Any, types: list[str]) -> bool:
    return (kind := type_of(value)) in types or (kind == "integer" and "number" in types)


class _Modernizer:
    def __init__(self) -> None:
        self._faults: list[str] = []
        self._skipped: list[str] = []
        self._names: dict[int, str] = {}
        self._waiting: list[tuple[str, Any, Any]] = []
        """Each target of a reference: its new name, its schema and its resolver."""

    def whole(self, schema: dict[str, Any]) -> Modern:
        resolver = Registry[Any]().resolver_with_root(_ANY_DRAFT.create_resource(schema))
        root = self._rewritten(schema, resolver)
        definitions = {}
        while self._waiting:
            name, target, resolver = self._waiting.pop()
            definitions[name] = self._rewritten(target, resolver)
        root |= {"$defs": definitions} if definitions else {}
        return Modern(root, tuple(self._faults), tuple(self._skipped))

    def _inner(self, schema: Any, resolver: Any) -> Any:
        if _id_of(schema) is not None:
            with contextlib.suppress(ValueError):  # The id is no URI.
                resolver = resolver.in_subresource(_ANY_DRAFT.create_resource(schema))
        return self._rewritten(schema, resolver)

    def _rewritten(self, schema: Any, resolver: Any) -> Any:
        if isinstance(schema, str):  # A type's name in the place of its schema.
            schema = {"type": schema}
        if not isinstance(schema, dict):
            return False if schema is False else {}
        result: dict[str, Any] = {}
        for key, value in _respelled(schema).items():
            if key in _REFERENCES and isinstance(value, str):
                result |= self._reference(value, resolver)
            elif key == "type":
                result |= self._type(value)
            elif key == "propertyNames" and (
                spelt := spelt_names(value, lambda names: _target(names, resolver))
            ):
                result[key] = spelt
            elif key in _ONE and value is not None:
                result[key] = self._inner(value, resolver)
            elif key in _LISTS and isinstance(value, list) and value:
                result[key] = [self._inner(item, resolver) for item in value]
            elif key in _MAPS and isinstance(value, dict):
                names = filter(self._readable, value) if key == "patternProperties" else value
                result[key] = {name: self._inner(value[name], resolver) for name in names}
            elif key == "pattern" and isinstance(value, str):
                result |= {key: value} if self._readable(value) else {}
            else:
                result |= _plain_keyword(key, value)
        if "type" in result and "enum" in result:
            types = result["type"] if isinstance(result["type"], list) else [result["type"]]
            if not any(has_type(value, types) for value in result["enum"]):
                self._skipped.append(f"the enum {result.pop('enum')!r:.60}, of another type")
        if schema.get("nullable") is True:
            return _or_null(result)
        return result

    def _reference(self, reference: str, resolver: Any) -> dict[str, Any]:
        try:  # The registry is empty, so nothing is ever fetched.
            target = resolver.lookup(reference)
        except (Unresolvable, ValueError, TypeError):
            self._faults.append(f"the reference {reference!r:.80}, which leads nowhere")
            return {}
        if (name := self._names.get(id(target.contents))) is None:
            name = self._names[id(target.contents)] = f"d{len(self._names)}"
            self._waiting.append((name, target.contents, target.resolver))
        return {"$ref": f"#/$defs/{name}"}

    def _type(self, given: Any) -> dict[str, Any]:
        if not given:
            return {}
        names = [str(name).lower() for name in (given if isinstance(given, list) else [given])]
        types = list(dict.fromkeys(_OTHER_NAMES.get(name, name) for name in names))
        if all(kind in TYPES for kind in types):
            return {"type": types if len(types) > 1 else types[0]}
        if "any" not in types:
            self._faults.append(f"the type {given!r:.60}, which JSON does not have")
        return {}

    def _readable(self, pattern: str) -> bool:
        try:
            patterns.read(pattern)
        except ValueError as error:
            self._skipped.append(f"the pattern {pattern!r:.60}, as {error}")
            return False
        return True


def _respelled(schema: dict[str, Any]) -> dict[str, Any]:
    """What older drafts and pydantic spell otherwise."""
    schema = dict(schema)
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.get("additionalItems")}
    for bound in ("minimum", "maximum"):
        if schema.get(key := f"exclusive{bound.title()}") is True:
            schema[key] = schema.pop(bound, None)
    if "anyOf" in schema:
        schema = {
            key: schema[own] for own, key in _PYDANTIC_BOUNDS.items() if own in schema
        } | schema
    if isinstance(needs := schema.get("dependencies"), dict):
        lists = {k: [v] if isinstance(v, str) else v for k, v in needs.items()}
        schema["dependentRequired"] = {k: v for k, v in lists.items() if isinstance(v, list)}
        if schemas := {k: v for k, v in lists.items() if not isinstance(v, list)}:
            schema["dependentSchemas"] = schemas
    if isinstance(properties := schema.get("properties"), dict):
        marked = [
            k for k, v in properties.items() if isinstance(v, dict) and v.get("required") is True
        ]
        if marked:
            schema["required"] = [*_strings(schema.get("required")), *marked]
    return schema


def _target(schema: Any, resolver: Any) -> Any:
    """What it refers to, or itself."""
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        with contextlib.suppress(Unresolvable, ValueError, TypeError):
            return resolver.lookup(schema["$ref"]).contents
    return schema


def _plain_keyword(key: str, value: Any) -> dict[str, Any]:
    """A keyword that holds no schema, if it is known and well-formed."""
    if key in _BOUNDS or key in _COUNTS:
        if isinstance(value, str):  # Protocol Buffers write 64-bit numbers as text.
            with contextlib.suppress(ValueError):
                value = float(value)
        if type(value) is not int and not (type(value) is float and math.isfinite(value)):
            return {}
        if key in _COUNTS:
            return {key: int(value)} if value >= 0 else {}
        return {key: value} if key != "multipleOf" or value > 0 else {}
    if key == "required" and isinstance(value, list):
        return {key: _strings(value)}
    if key == "dependentRequired" and isinstance(value, dict) and value:
        return {key: {name: _strings(needed) for name, needed in value.items()}}
    if key == "discriminator" and isinstance(value, dict):
        return {key: str(value.get("propertyName"))}
    kept = (
        key in ("const", "default")
        or (key == "enum" and isinstance(value, list))
        or (key in ("format", "description") and isinstance(value, str))
        or (key == "uniqueItems" and value is True)
    )
    return {key: value} if kept else {}


def _strings(given: Any) -> list[str]:
    names = given if isinstance(given, list) else ()
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def _or_null(schema: dict[str, Any]) -> dict[str, Any]:
    notes: dict[str, Any] = {
        key: schema.pop(key) for key in ("description", "default") if key in schema
    }
    return {"anyOf": [schema, {"type": "null"}], **notes}


def _id_of(schema: Any) -> str | None:
    return next((name for name in _identifiers(schema, "$id", "id") if name[:1] != "#"), None)


def _anchors_in(specification: Specification[Any], schema: Any) -> list[Anchor[Any]]:
    names = [name[1:] for name in _identifiers(schema, "$id", "id") if name[:1] == "#"]
    names += _identifiers(schema, "$anchor", "$dynamicAnchor")
    resource = specification.create_resource(schema)
    return [Anchor(name, resource) for name in names]  # type: ignore[call-arg]


def _identifiers(schema: Any, *keys: str) -> list[str]:
    return _strings([schema.get(key) for key in keys]) if isinstance(schema, dict) else []


def _subschemas(schema: Any) -> Iterator[Any]:
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in (*_MAPS, "$defs", "definitions", "dependencies") and isinstance(value, dict):
            yield from value.values()
        elif key in (*_ONE, *_LISTS, "additionalItems"):
            yield from value if isinstance(value, list) else [value]


_ANY_DRAFT: Specification[Any] = Specification(  # type: ignore[call-arg]
    name="any draft",
    id_of=_id_of,
    subresources_of=_subschemas,
    anchors_in=_anchors_in,
    maybe_in_subresource=lambda segments, resolver, subresource: resolver.in_subresource(
        subresource
    ),
)
"""The library's own specifications each take one draft, and only well-formed schemas."""
