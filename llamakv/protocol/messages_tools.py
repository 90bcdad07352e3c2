"""Anthropic's messages: read the tools, and the blocks that load and remove them."""

import json

from llamakv.protocol.fields import Fields
from llamakv.protocol.job import Json
from llamakv.protocol.sampling import put, read_tool
from llamakv.protocol.toolset import Toolset, name_of

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": ""}


class MessageTools:
    """One request's tools. The methods for blocks return what the model is told in their place."""

    def __init__(self, body: Fields) -> None:
        self._tools = Toolset()
        self._searchable = True
        for n, given in enumerate(body.take("tools", list, [])):
            fields = body.adopt(given, f"tools[{n}]")
            deferred = fields.take("defer_loading", bool, False)
            if tool := self._read(fields):
                self._tools.add(tool, deferred=deferred)

    def load(self, name: str) -> str:
        return self._tools.load(name)

    def add(self, change: Fields) -> str:
        if change.left.get("type") == "tool_reference":
            return self.load(change.need("name", str))
        if change.left.get("type") != "tool_definition":
            change.skip_by_type("tools", "Use tool_reference or tool_definition.")
        elif tool := self._read(change.child("definition")):
            self._tools.add(tool, deferred=True)
            return self.load(name_of(tool))
        return ""

    def remove(self, change: Fields) -> str:
        if change.left.get("type") == "tool_reference":
            return self._tools.remove(change.need("name", str))
        change.skip_by_type("tools", "Use tool_reference.")
        return ""

    def put(self, body: Fields, options: Json) -> None:
        """Set the options for tools, once the history has been read."""
        put(options, tools=self._tools.callable(searchable=self._searchable) or None)
        if (choice := body.child("tool_choice")).left:
            options["tool_choice"] = _TOOL_CHOICES[choice.choice("type", _TOOL_CHOICES)] or {
                "type": "function",
                "function": {"name": choice.need("name", str)},
            }
            if choice.take("disable_parallel_tool_use", bool):
                options["parallel_tool_calls"] = False

    def _read(self, fields: Fields) -> Json | None:
        if (kind := fields.left.get("type", "custom")) != "custom":
            if str(kind).startswith("tool_search_tool"):
                self._searchable = False
            fields.skip_by_type("tools", "Only tools with an input_schema can be called.")
            return None
        fields.ignore("type", "cache_control", "eager_input_streaming", "defer_loading")
        tool = read_tool(fields, "input_schema")
        if examples := fields.take("input_examples", list):
            described = tool["function"].get("description", "")
            listed = json.dumps(examples, ensure_ascii=False)
            tool["function"]["description"] = f"{described}\nExample inputs: {listed}".lstrip()
        return tool
