"""The normal form of a tool's arguments, which are always an object."""

from typing import Any

from llamakv.core.json_schema.normal import Normal, any_object, normalize, union

_OPENING = {"additionalProperties", "patternProperties", "propertyNames", "minProperties"}
_COMPOSING = {"$ref", "allOf", "anyOf", "oneOf", "required"}


def normalize_arguments(modern: dict[str, Any]) -> Normal:
    """The root is an object. For a union it is the members' merger, and has their `anyOf` too."""
    modern = {**modern, "type": "object"}
    if (
        not modern.get("properties")
        and not any(modern.get(key) for key in _COMPOSING)
        and modern.keys().isdisjoint(_OPENING)
    ):
        modern["additionalProperties"] = False
    normal = normalize(modern)
    if normal.json is False:
        normal = normalize(modern, forgiving=True)
    root = normal.json or {}
    members = root.get("anyOf", [root])
    if not all("properties" in member for member in members):
        return Normal(any_object(), (*normal.loosened, "the arguments as a whole"))
    if len(members) == 1:
        return normal
    definitions = root.get("$defs", {})
    keys = dict.fromkeys(key for member in members for key in member["properties"])
    merged = {
        "type": "object",
        "properties": {
            key: union(
                [m["properties"].get(key, m["additionalProperties"]) for m in members], definitions
            )
            for key in keys
        },
        "required": [key for key in keys if all(key in member["required"] for member in members)],
        "additionalProperties": union(
            [
                node
                for member in members
                for node in (
                    member["additionalProperties"],
                    *member.get("patternProperties", {}).values(),
                )
            ],
            definitions,
        ),
    }
    return Normal(merged | root, normal.loosened)
