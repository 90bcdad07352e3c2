"""Check a value against a modern schema, in time that their sizes bound."""

import functools
import threading
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from llamakv.core.json_schema import patterns

_STEPS, _STEPS_PER_CHARACTER = 50_000, 200

Errors = Iterator[ValidationError]

_thread = threading.local()


def check(value: Any, schema: dict[str, Any], length: int) -> None:
    """Raises ValueError, unless the value, whose text has this length, is valid."""
    try:
        error = next(_validator(schema, length).iter_errors(value), None)
    except Exception as fault:
        raise ValueError(f"the schema itself is faulty ({fault!r:.200})") from fault
    if error is not None:
        raise ValueError(f"{error.json_path}: {error.message:.200}")


def fitting(values: list[Any], schema: dict[str, Any]) -> list[Any]:
    """Those that are valid, or all if that cannot be found out."""
    try:
        return list(filter(_validator(schema, len(values)).is_valid, values))
    except Exception:
        return values


def _validator(schema: dict[str, Any], length: int) -> Any:
    """It starts this thread's count of steps anew, so use it before making another."""
    _thread.steps = iter(range(_STEPS + _STEPS_PER_CHARACTER * length))
    return _Validator(schema, registry=Registry())  # With its own it never fetches a reference.


def _counted(keyword: Callable[..., Any], *arguments: Any) -> Any:
    if next(_thread.steps, None) is None:  # References can double the work at each level.
        raise RecursionError("it takes too many steps to check")
    return keyword(*arguments)


def _pattern(_: Any, wanted: str, value: Any, __: Any) -> Errors:
    if isinstance(value, str) and not patterns.read(wanted).matches(value):
        yield ValidationError(f"{value!r} does not match {wanted!r}")


def _pattern_properties(validator: Any, keyed: Any, value: Any, _: Any) -> Errors:
    for pattern, schema in keyed.items() if isinstance(value, dict) else ():
        for key in filter(patterns.read(pattern).matches, value):
            yield from validator.descend(value[key], schema, path=key)


def _additional_properties(validator: Any, rest: Any, value: Any, schema: Any) -> Any:
    keyed = [patterns.read(pattern) for pattern in schema.get("patternProperties", ())]
    if keyed and isinstance(value, dict):
        value = {k: item for k, item in value.items() if not any(p.matches(k) for p in keyed)}
    named = {"properties": schema.get("properties", {})}
    return Draft202012Validator.VALIDATORS["additionalProperties"](validator, rest, value, named)


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Errors:
    """As decimals: in binary, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")


_KEYWORDS: dict[str, Callable[..., Any]] = {
    **Draft202012Validator.VALIDATORS,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "multipleOf": _multiple_of,
}
_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {name: functools.partial(_counted, own) for name, own in _KEYWORDS.items()},
)
