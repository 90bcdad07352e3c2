"""Describe a tool so that a template shows all of it.

Some templates walk a schema themselves, and lose what they do not expect. To find out what, the
tool is rendered with a tag in each of its parts.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from llamakv.core.tools import Tool

Description = dict[str, Any]
Render = Callable[[Description], str | None]
"""A prompt with this one tool, or None if the template refuses it."""

_KEYWORDS = ("type", "description", "properties", "required", "nullable", "items", "enum")
"""A template may take an argument of such a name for the keyword, so its name must stay."""


def listed(tool: Tool, render: Render) -> Description:
    """As it was given if that shows it all, or else flattened, with the rest in its description."""
    if _unseen(tool.description, render) == []:
        return tool.description
    from llamakv.core.json_schema.flat import flatten

    flat: dict[str, Any] = {"properties": {}} | flatten(tool.schema.modern.json)
    shown, unseen = flat, _unseen(_with(tool, flat), render)
    if unseen is None:
        shown, unseen = _bare(flat), list(flat["properties"])
    told = {key: flat["properties"][key] for key in unseen if key in flat["properties"]}
    note = f"Arguments, as JSON Schema: {json.dumps(told, ensure_ascii=False)}" if told else ""
    return _with(tool, shown, note)


def _with(tool: Tool, parameters: dict[str, Any], note: str = "") -> Description:
    function = tool.description["function"]
    text = " ".join(filter(None, (str(function["description"]), note)))
    return {
        **tool.description,
        "function": function | {"description": text, "parameters": parameters},
    }


def _bare(flat: dict[str, Any]) -> dict[str, Any]:
    """Only the arguments' names and types, which any template can write."""
    properties = {}
    for key, schema in flat["properties"].items():
        kind = schema.get("type") if isinstance(schema.get("type"), str) else "string"
        items = {"items": {"type": "object"}} if kind == "array" else {}
        properties[key] = {"type": kind, "description": "", **items}
    return {"type": "object", "properties": properties, "required": flat.get("required", [])}


def _unseen(description: Description, render: Render) -> list[str | None] | None:
    """The arguments of which a part is lost, with None for the rest. None if it is refused."""
    tags = _Tags()
    function = description["function"]
    tagged = function | {"parameters": tags.tagged(function["parameters"], None, is_root=True)}
    if (text := render(description | {"function": tagged})) is None:
        return None
    seen = set(re.findall(r"qz[0-9]+x", text.lower()))
    return list(dict.fromkeys(owner for tag, owner in tags.owners.items() if tag not in seen))


class _Tags:
    def __init__(self) -> None:
        self.owners: dict[str, str | None] = {}
        """For each tag, the argument that it is in."""

    def _new(self, owner: str | None) -> str:
        tag = f"qz{len(self.owners)}x"
        self.owners[tag] = owner
        return tag

    def tagged(
        self, schema: Any, owner: str | None, *, is_root: bool = False, witness: bool = False
    ) -> Any:
        """With `witness` it gets a description, by which to tell that it was shown."""
        if not isinstance(schema, dict):
            return schema
        result = dict(schema)
        if witness or (schema.get("description") and not is_root):
            result["description"] = self._new(owner)
        for key, value in schema.items():
            if key == "const":
                result[key] = self._new(owner)
            elif key == "$ref":
                result[key] = f"{value}{self._new(owner)}"
            elif key == "enum" and isinstance(value, list):
                result[key] = [*value, self._new(owner)]
            elif key in ("items", "additionalProperties") and isinstance(value, dict):
                result[key] = self.tagged(value, owner, witness=key != "items" and bool(value))
            elif key in ("anyOf", "oneOf", "allOf", "prefixItems") and isinstance(value, list):
                result[key] = [self.tagged(member, owner, witness=True) for member in value]
            elif key in ("$defs", "definitions") and isinstance(value, dict):
                result[key] = {k: self.tagged(v, owner, witness=True) for k, v in value.items()}
            elif key == "properties" and isinstance(value, dict):
                result[key] = {}
                for name, inner in value.items():
                    own, stays = name if is_root else owner, name in _KEYWORDS
                    shown = name if stays else name + self._new(own)
                    result[key][shown] = self.tagged(inner, own, witness=stays)
        return result
