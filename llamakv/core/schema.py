"""What `schema=` takes: a type or a JSON Schema, as a JSON Schema and a way to validate."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import from_json

from llamakv.core.errors import DEEPEST, InvalidRequestError, too_deep

MOST_CHARACTERS = 256 * 1024
_WIDEST = 2048
_MOST_ALTERNATIVES, _MOST_OPTIONAL = 2048, 4096
_OPTIONAL = re.compile(r"(?<!\()[?*]|\{0?,|[(|]\s*[|)]")
_KEYWORDS = ("type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf")


@dataclass(frozen=True, slots=True)
class Schema:
    """A JSON Schema, and the pydantic adapter for the type that it came from, if any."""

    json: dict[str, Any]
    adapter: TypeAdapter[Any] | None = None

    @classmethod
    def of(cls, given: Any) -> "Schema":
        if isinstance(given, Schema):
            return given
        if isinstance(given, Mapping):
            copy = checked_json(given, "schema")
            if copy and copy.keys().isdisjoint(_KEYWORDS):
                raise InvalidRequestError(
                    f"schema has the keys {', '.join(copy):.80}, which constrain nothing. Pass a "
                    "JSON Schema itself, such as {'type': 'object', 'properties': {...}}."
                )
            return cls(copy)
        if isinstance(given, str | bytes | bool):
            raise InvalidRequestError(f"schema is {given!r:.40}. Pass a type, or a dict.")
        try:
            hash(given)
        except TypeError:
            return _adapt.__wrapped__(given, "")
        return _adapt(given, repr(given))  # Equal unions may list their members in another order.

    def parse(self, text: str) -> Any:
        """Raises ValueError, unless the text is valid."""
        if self.adapter is not None:
            return self.adapter.validate_json(text)
        from llamakv.core.validation import check  # jsonschema is slow to import.

        value = from_json(text, allow_inf_nan=False)
        check(value, rewritten(self.json, modernized), len(text))
        return value


def checked_json(schema: Mapping[str, Any], what: str) -> dict[str, Any]:
    """A copy, which the caller cannot change."""
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{what} is not JSON: {error}. Use plain values.") from None
    if len(text) > MOST_CHARACTERS:
        raise InvalidRequestError(
            f"{what} has {len(text):,} characters. Shorten it to {MOST_CHARACTERS:,}."
        )
    copy: dict[str, Any] = json.loads(text)
    level: list[Any] = [copy]
    for _ in range(DEEPEST):
        for each in level:
            _check_cost(each if isinstance(each, dict) else {}, what)
        inner = (item for v in level for item in (v.values() if isinstance(v, dict) else v))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return copy
    raise too_deep(what)


def _check_cost(schema: Mapping[str, Any], what: str) -> None:
    """llguidance takes time in the square of these."""
    for key in ("properties", "prefixItems"):
        if isinstance(members := schema.get(key), dict | list) and len(members) > _WIDEST:
            raise InvalidRequestError(
                f"{what} has {len(members):,} {key} in one place. Use up to {_WIDEST:,}."
            )
    if isinstance(pattern := schema.get("pattern"), str):
        check_pattern(pattern, f"A pattern in {what}")


def check_pattern(source: str, what: str) -> None:
    """llguidance takes memory in the square of a row of parts that may be empty."""
    if (count := len(_OPTIONAL.findall(source))) > _MOST_OPTIONAL:
        raise InvalidRequestError(
            f"{what} has {count:,} optional parts. Use up to {_MOST_OPTIONAL:,}."
        )


def rewritten(schema: Any, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """The schema with `edit` applied to it and to each one inside it that stands alone."""
    if not isinstance(schema, dict):
        return [rewritten(s, edit) for s in schema] if isinstance(schema, list) else schema
    result = dict(schema)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict):
            result[key] = {name: rewritten(s, edit) for name, s in schema[key].items()}
    alternatives = () if "properties" in schema else ("anyOf", "oneOf")
    for key in ("items", "prefixItems", "additionalProperties", *alternatives):
        if key in schema:
            result[key] = rewritten(schema[key], edit)
    return edit(result)


def modernized(schema: dict[str, Any]) -> dict[str, Any]:
    """What older drafts and OpenAPI 3.0 spell otherwise, as in draft 2020-12."""
    schema = {key: value for key, value in schema.items() if key != "$schema"}
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.pop("additionalItems", True)}
    for bound in ("minimum", "maximum"):
        if isinstance(schema.get(key := f"exclusive{bound.title()}"), bool) and schema.pop(key):
            schema |= {key: schema.pop(bound)} if bound in schema else {}
    if schema.pop("nullable", False) is True and isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]
    return schema


def alternatives(schema: Any, root: Mapping[str, Any]) -> list[Any]:
    """The schema as a list of those that it allows, with references followed and one type each."""
    found: list[Any] = []
    waiting = [schema]
    for _ in range(_MOST_ALTERNATIVES):
        if not isinstance(schema := waiting.pop(), dict):
            found.append({})
        elif isinstance(reference := schema.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            if target is None or not reference.startswith("#"):
                raise InvalidRequestError(
                    f"The reference {reference!r:.80} leads nowhere. Correct it."
                )
            waiting.append(target)
        elif isinstance(types := schema.get("type"), list) and types:
            found += [{**schema, "type": kind} for kind in types]
        elif inner := _members(schema):
            waiting += reversed(inner)
        else:
            found.append(schema)
        if not waiting:
            return found
    raise InvalidRequestError(
        f"A value has over {_MOST_ALTERNATIVES:,} alternatives and references, or refers to "
        "itself. Simplify its schema."
    )


def _members(schema: Mapping[str, Any]) -> list[Any]:
    for key in ("anyOf", "oneOf", "allOf") if "type" not in schema else ():
        if isinstance(inner := schema.get(key), list) and (key != "allOf" or len(inner) == 1):
            return inner
    return []


@functools.lru_cache(maxsize=64)
def _adapt(kind: Any, _: str) -> Schema:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(kind)
        return Schema(checked_json(adapter.json_schema(), "schema"), adapter)
    except (PydanticUserError, TypeError) as error:
        raise InvalidRequestError(
            f"schema is {kind!r:.60}, which pydantic cannot describe as JSON: "
            f"{str(error).splitlines()[0]} Pass a model, another type, or a JSON Schema."
        ) from None
