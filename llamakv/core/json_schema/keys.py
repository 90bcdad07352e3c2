"""An object's keys are strings, so a key of another type is the string that spells it."""

import json
import re
from collections.abc import Callable
from typing import Any

_PATTERNS = {"integer": "-?[0-9]+", "number": r"-?[0-9]+(\.[0-9]+)?", "boolean": "(true|false)"}


def spelt_names(keys: Any, target: Callable[[Any], Any]) -> dict[str, Any] | None:
    """The `propertyNames` for numbers, booleans, listed values, or a union of those. Else None.

    `target` gives what a schema refers to, or the schema itself.
    """
    keys = target(keys)
    members = keys.get("anyOf", [keys]) if isinstance(keys, dict) else None
    if not isinstance(members, list):
        return None
    values: list[Any] = []
    patterns: list[str] = []
    for member in map(target, members):
        if not isinstance(member, dict):
            return None
        listed = [member["const"]] if "const" in member else member.get("enum")
        if isinstance(listed, list) and all(isinstance(v, str | int | float) for v in listed):
            values += listed
        elif pattern := _PATTERNS.get(str(member.get("type"))):
            patterns.append(pattern)
        elif member.get("type") != "null":  # No key is read as None.
            return None
    names = [value if isinstance(value, str) else json.dumps(value) for value in values]
    if not patterns:
        return {"enum": names} if names != values or len(members) > 1 else None
    ways = [*patterns, *map(re.escape, names)]
    return {"pattern": f"^({'|'.join(ways)})$" if ways[1:] else f"^{ways[0]}$"}
