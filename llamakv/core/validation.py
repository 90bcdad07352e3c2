"""Check a value against a JSON Schema, in time that their sizes bound."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from pydantic_core import SchemaValidator, core_schema
from referencing import Registry

_STEPS, _STEPS_PER_CHARACTER = 50_000, 200

Errors = Iterator[ValidationError]


def check(value: Any, schema: dict[str, Any], length: int) -> None:
    """Raises ValueError, unless the value, whose text has this length, is valid."""
    steps = iter(range(_STEPS + _STEPS_PER_CHARACTER * length))

    def counted(keyword: Callable[..., Any], *arguments: Any) -> Any:
        if next(steps, None) is None:  # References can double the work at each level.
            raise RecursionError("it takes too many steps to check")
        return keyword(*arguments)

    keywords = {name: functools.partial(counted, own) for name, own in _KEYWORDS.items()}
    kind = validators.extend(Draft202012Validator, keywords)  # type: ignore[no-untyped-call]
    try:  # With a registry of its own it never fetches a reference.
        error = next(kind(schema, registry=Registry()).iter_errors(value), None)
    except Exception as fault:
        raise ValueError(f"the schema itself is faulty ({fault!r:.200})") from fault
    if error is not None:
        raise ValueError(f"{error.json_path}: {error.message:.200}")


@functools.lru_cache(maxsize=64)
def _matcher(pattern: str) -> Callable[[str], bool]:
    """Python's `re` can take years on a bad pattern, and holds the GIL meanwhile."""
    return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python


def _pattern(_: Any, wanted: str, value: Any, __: Any) -> Errors:
    if isinstance(value, str) and not _matcher(wanted)(value):
        yield ValidationError(f"{value!r} does not match {wanted!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, _: Any) -> Errors:
    for pattern, schema in patterns.items() if isinstance(value, dict) else ():
        for key in filter(_matcher(pattern), value):
            yield from validator.descend(value[key], schema, path=key)


def _additional_properties(validator: Any, rest: Any, value: Any, schema: Any) -> Any:
    patterns = [_matcher(pattern) for pattern in schema.get("patternProperties", ())]
    if patterns and isinstance(value, dict):
        value = {k: item for k, item in value.items() if not any(own(k) for own in patterns)}
    named = {"properties": schema.get("properties", {})}
    return Draft202012Validator.VALIDATORS["additionalProperties"](validator, rest, value, named)


_KEYWORDS: dict[str, Callable[..., Any]] = {
    **Draft202012Validator.VALIDATORS,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
}
