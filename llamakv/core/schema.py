"""What `schema=` takes: a type or a JSON Schema, as a JSON Schema and a way to validate."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import from_json

from llamakv.core.errors import DEEPEST, InvalidRequestError, too_deep
from llamakv.core.json_schema.describer import Describer

if TYPE_CHECKING:  # jsonschema and referencing are slow to import.
    from llamakv.core.json_schema.drafts import Modern
    from llamakv.core.json_schema.normal import Normal

MOST_CHARACTERS = 256 * 1024
_MOST_OPTIONAL = 4096
_OPTIONAL = re.compile(r"(?<!\()[?*]|\{0?,|[(|]\s*[|)]")
_KEYWORDS = re.compile(
    r"type|enum|const|required|pattern|format|not|if|contains|multipleOf|propertyNames|\$\w+"
    r"|(any|one|all)Of|dependen\w+|(min|max|exclusiveM)\w+|\w*([pP]roperties|[iI]tems)"
)


@dataclass(frozen=True)
class Schema:
    """A JSON Schema as it was given, and the forms that are derived from it when first needed."""

    json: dict[str, Any]
    adapter: TypeAdapter[Any] | None = None
    """Pydantic's, for the type that it came from."""
    of_arguments: bool = False
    """Whether it is a tool's."""
    relaxed: "Normal | None" = field(default=None, compare=False)
    """Takes the place of a normal form that does not compile."""

    @classmethod
    def of(cls, given: Any) -> "Schema":
        if isinstance(given, Schema):
            return given
        if isinstance(given, Mapping):
            copy = checked_json(given, "schema")
            if copy and not any(map(_KEYWORDS.fullmatch, copy)):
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

    @functools.cached_property
    def text(self) -> str:
        return json.dumps(self.json)

    @functools.cached_property
    def modern(self) -> "Modern":
        return _modern(self.text)

    @property
    def normal(self) -> Any:
        """In the [normal form](json_schema/normal.py). It is shared, so never change it."""
        return self._normal.json

    @property
    def loosened(self) -> tuple[str, ...]:
        """The parts that the normal form does not hold a value to."""
        return (*self.modern.faults, *self.modern.skipped, *self._normal.loosened)

    @functools.cached_property
    def _normal(self) -> "Normal":
        return self.relaxed or _normal(self.text, self.of_arguments)

    def check(self, value: Any) -> None:
        """Raises ValueError, unless the value fits the JSON Schema."""
        from llamakv.core.json_schema.validation import check

        check(value, self.modern.json, len(repr(value)))

    def parse(self, text: str) -> Any:
        """Raises ValueError, unless the text is valid."""
        if self.adapter is not None:
            return self.adapter.validate_json(text)
        value = from_json(text, allow_inf_nan=False)
        self.check(value)
        return value


# An agent sends the same tools with every request.
@functools.lru_cache(maxsize=512)
def _modern(text: str) -> "Modern":
    from llamakv.core.json_schema.drafts import modernize

    return modernize(json.loads(text))


@functools.lru_cache(maxsize=512)
def _normal(text: str, of_arguments: bool) -> "Normal":
    from llamakv.core.json_schema.arguments import normalize_arguments
    from llamakv.core.json_schema.normal import normalize

    return (normalize_arguments if of_arguments else normalize)(_modern(text).json)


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
        inner = (item for v in level for item in (v.values() if isinstance(v, dict) else v))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return copy
    raise too_deep(what)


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


def alternatives(node: Any, root: Mapping[str, Any]) -> list[Any]:
    """The typed nodes that a node of the normal form allows, or `{}`."""
    if not isinstance(node, dict):
        return [] if node is False else [{}]
    if "$ref" in node:
        node = root["$defs"][node["$ref"].rpartition("/")[2]]
    return list(node.get("anyOf", [node]))


@functools.lru_cache(maxsize=64)
def _adapt(kind: Any, _: str) -> Schema:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(kind)
        described = adapter.json_schema(schema_generator=Describer)
        return Schema(checked_json(described, "schema"), adapter)
    except (PydanticUserError, TypeError) as error:
        raise InvalidRequestError(
            f"schema is {kind!r:.60}, which pydantic cannot describe as JSON: "
            f"{str(error).splitlines()[0]} Pass a model, another type, or a JSON Schema."
        ) from None
