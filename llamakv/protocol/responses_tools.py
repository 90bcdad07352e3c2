"""OpenAI's responses: every kind of tool that a client runs, as a plain function and back."""

import json
import re
from dataclasses import dataclass

from llamakv.protocol.fields import Fields
from llamakv.protocol.job import Json
from llamakv.protocol.sampling import put, read_tool
from llamakv.protocol.toolset import Toolset, name_of

INPUT = "input"
"""The one argument of the function that stands for a custom tool."""
SEARCH = "tool_search"

_DEFAULT_NAMESPACE = "functions"
_OPENING = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u[dD][89abAB]\w{2}\\u\w{4})*'
)


@dataclass(frozen=True, slots=True)
class Origin:
    """What the client calls one of the model's functions."""

    item_type: str
    name: str
    namespace: str | None = None


def flat_name(name: str, namespace: str | None) -> str:
    return name if namespace in (None, "", _DEFAULT_NAMESPACE) else f"{namespace}.{name}"


class ResponseTools:
    """One request's tools: those in `tools`, and those that its input adds."""

    def __init__(self) -> None:
        self.origins: dict[str, Origin] = {}
        """By the name that the model calls."""
        self._tools = Toolset()

    def add(self, holder: Fields) -> None:
        for tool, deferred in self._read_all(holder):
            self._tools.add(tool, deferred=deferred)

    def load(self, holder: Fields) -> str:
        """For tools that come in the middle of a history. Returns what to tell the model."""
        told = []
        for tool, _ in self._read_all(holder):
            self._tools.add(tool, deferred=True)
            told.append(self._tools.load(name_of(tool)))
        return "\n".join(told) or "No tools were found."

    def put(self, body: Fields, options: Json) -> None:
        """Set the options for tools, once the input has been read."""
        searchable = self.origins.get(SEARCH) == Origin("tool_search_call", SEARCH)
        tools = self._tools.callable(searchable=searchable)
        if isinstance(choice := body.take("tool_choice", (str, dict)), dict):
            chosen = body.adopt(choice, "tool_choice")
            if chosen.choice("type", ("function", "custom", "allowed_tools")) == "allowed_tools":
                listed = chosen.each("tools", chosen.need("tools", list))
                names = {_chosen_name(tool) for tool in listed if "name" in tool.left}
                tools = [tool for tool in tools if name_of(tool) in names]
                choice = chosen.choice("mode", ("auto", "required"))
            else:
                choice = {"type": "function", "function": {"name": _chosen_name(chosen)}}
        put(options, tools=tools or None, tool_choice=choice)

    def _read_all(self, holder: Fields, namespace: str | None = None) -> list[tuple[Json, bool]]:
        """Each function, and whether it is deferred."""
        tools = []
        for n, given in enumerate(holder.take("tools", list, [])):
            fields = holder.adopt(given, f"tools[{n}]")
            deferred = fields.take("defer_loading", bool, False)
            if fields.left.get("type") == "namespace" and namespace is None:
                tools += self._read_namespace(fields)
            elif tool := self._read(fields, namespace):
                tools.append((tool, deferred))
        return tools

    def _read_namespace(self, fields: Fields) -> list[tuple[Json, bool]]:
        """Templates have no place for its description but that of its first tool."""
        fields.ignore("type")
        name = fields.need("name", str)
        about = fields.take("description", str)
        members = self._read_all(fields, name)
        if about and members:
            first = members[0][0]["function"]
            first["description"] = f"{first.get('description', '')}\n\n{name}: {about}".lstrip()
        return members

    def _read(self, fields: Fields, namespace: str | None) -> Json | None:
        match fields.left.get("type"), fields.left.get("execution"):
            case "function", _:
                item_type = "function_call"
            case "custom", _:
                item_type = "custom_tool_call"
                fields.left["parameters"] = _custom_parameters(fields)
            case "tool_search", "client":
                item_type = "tool_search_call"
                fields.left["name"] = SEARCH
            case _:
                fields.skip_by_type("tools", "Use function, custom or namespace.")
                return None
        fields.ignore("type", "execution", "output_schema")
        tool = read_tool(fields, "parameters")
        origin = Origin(item_type, name_of(tool), namespace)
        tool["function"]["name"] = flat_name(origin.name, namespace)
        self.origins[name_of(tool)] = origin
        return tool


class CustomInput:
    """Turns the pieces of `{"input": "..."}` into the pieces of its text."""

    def __init__(self) -> None:
        self._unread = ""
        self._inside = False

    def push(self, piece: str) -> str:
        self._unread += piece
        if not self._inside:
            if not (opening := _OPENING.match(self._unread)):
                return ""
            self._inside = True
            self._unread = self._unread[opening.end() :]
        whole = _CHARACTERS.match(self._unread)
        assert whole is not None  # It matches nothing, too.
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))


def _custom_parameters(tool: Fields) -> Json:
    """A regular expression is enforced. A Lark grammar is only shown to the model."""
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    form = tool.child("format")
    if form.choice("type", ("text", "grammar"), "text") == "grammar":
        definition = form.need("definition", str)
        if form.left.get("syntax") == "regex":
            text["pattern"] = f"^(?:{definition})$"
        else:
            text["description"] += f" It must follow this grammar:\n{definition.strip()}"
        form.hint("syntax", "Only regex is enforced.", unless=["regex"])
    return {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}


def _chosen_name(choice: Fields) -> str:
    return flat_name(choice.need("name", str), choice.take("namespace", str))
