"""Write a modern schema without references, and with as few unions as it can have."""

from typing import Any

from llamakv.core.json_schema.drafts import type_of

_MOST_REFERENCES, _DEEPEST = 256, 32
"""Beyond these, a reference is shown as its type alone."""


def flatten(modern: dict[str, Any]) -> dict[str, Any]:
    """For a reader, not a validator. A union at the root becomes one object with all the keys."""
    root = _Flattener(modern.get("$defs", {})).flat(modern, ())
    members = root.pop("anyOf", [])
    for member in members:
        for key, schema in member.get("properties", {}).items():
            known = root.setdefault("properties", {}).get(key, schema)
            root["properties"][key] = schema if known == schema else _union([known, schema])
    required = [member.get("required", []) for member in members]
    if common := [key for keys in required[:1] for key in keys if all(key in r for r in required)]:
        root = _merged(root, {"required": common})
    return root


class _Flattener:
    def __init__(self, definitions: dict[str, Any]) -> None:
        self._definitions = definitions
        self._followed = 0

    def flat(self, schema: Any, above: tuple[str, ...]) -> dict[str, Any]:
        """`above` has an entry for each level: the name of its reference, or nothing."""
        inside = (*above, "")
        own: dict[str, Any] = {}
        parts = []
        for key, value in schema.items() if schema else ():
            if key == "$ref":
                parts.append(self._target(value.rpartition("/")[2], above))
            elif key == "allOf":
                parts += [self.flat(member, inside) for member in value]
            elif key in ("anyOf", "oneOf"):
                parts.append(_union([self.flat(member, inside) for member in value if member]))
            elif key in ("properties", "patternProperties"):
                own[key] = {k: self.flat(v, inside) for k, v in value.items() if v is not False}
            elif key == "prefixItems":
                own[key] = [self.flat(item, inside) for item in value]
            elif key in ("items", "additionalProperties", "propertyNames") and value:
                own[key] = self.flat(value, inside)
            elif key == "const":
                own["enum"] = [value]
            elif key not in ("$defs", "discriminator") and value is not None:
                own[key] = value
        for part in parts:
            own = _merged(own, part)
        return _with_one_type(own)

    def _target(self, name: str, above: tuple[str, ...]) -> dict[str, Any]:
        target = self._definitions[name] or {}
        self._followed += 1
        if name in above or self._followed > _MOST_REFERENCES or len(above) > _DEEPEST:
            return {"type": target.get("type", "object")}
        return self.flat(target, (*above, name))


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    merged = second | first
    if "properties" in merged:
        ours, theirs = first.get("properties", {}), second.get("properties", {})
        merged["properties"] = {
            key: _merged(ours.get(key, {}), theirs.get(key, {})) for key in theirs | ours
        }
    if "required" in merged:
        keys = [*second.get("required", ()), *first.get("required", ())]
        merged["required"] = list(dict.fromkeys(keys))
    return merged


def _union(members: list[dict[str, Any]]) -> dict[str, Any]:
    values = [member for member in members if member.get("type") != "null"] or members
    nullable = {"nullable": True} if len(values) < len(members) else {}
    if len(values) < 2:
        return {**(values[0] if values else {}), **nullable}
    if all("enum" in member and member.keys() <= {"type", "enum"} for member in values):
        return _with_one_type({"enum": [v for m in values for v in m["enum"]], **nullable})
    types = [member["type"] for member in values if isinstance(member.get("type"), str)]
    named = {"type": list(dict.fromkeys(types))} if len(types) == len(values) else {}
    return _with_one_type({**named, "anyOf": values, **nullable})


def _with_one_type(schema: dict[str, Any]) -> dict[str, Any]:
    """Where it has only one besides null, which is then said with `nullable`."""
    types = schema.get("type") or list(dict.fromkeys(map(type_of, schema.get("enum", ()))))
    if not types and "properties" in schema:
        types = "object"
    if isinstance(types, list) and "null" in types and len(types) > 1:
        types = [kind for kind in types if kind != "null"]
        schema = {**schema, "nullable": True}
    if not types:
        return schema
    rest = {key: value for key, value in schema.items() if key != "type"}
    return {"type": types[0] if isinstance(types, list) and len(types) == 1 else types, **rest}
