"""An object's keys are strings, so a key of another type is the string that spells it."""

from typing import Any

_PATTERNS = {
    "integer": "^-?[0-9]+$",
    "number": r"^-?[0-9]+(\.[0-9]+)?$",
    "boolean": "^(true|false)$",
}


def spelt_names(keys: Any) -> dict[str, Any] | None:
    """The `propertyNames` for a schema of numbers or booleans. None for any other."""
    if not isinstance(keys, dict):
        return None
    values = keys.get("enum")
    if isinstance(values, list) and values and all(type(v) in (int, float) for v in values):
        return {"enum": [repr(value) for value in values]}
    pattern = _PATTERNS.get(str(keys.get("type")))
    return None if pattern is None else {"pattern": pattern}
