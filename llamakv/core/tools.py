"""What `tools=` takes: Python functions, descriptions in JSON, and MCP sessions."""

import functools
import inspect
import json
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from typing_extensions import is_typeddict

from llamakv.core.errors import InvalidRequestError
from llamakv.core.json_schema.describer import Describer
from llamakv.core.mcp import McpSession, list_tools
from llamakv.core.schema import MOST_CHARACTERS, Schema, checked_json, rewritten

NAME = r"[A-Za-z0-9_.\-]{1,128}"
"""What a model may write in the place of a name that no tool has."""
ANY_NAME = r"[\w.:\/\-]{1,128}"
"""What a tool may be called."""
_KEYWORD = re.compile(
    r"\$\w+|definitions|default|const|not|if|then|else|propertyNames|dependen\w+|\w*[pP]roperties"
)
_MOST = 512
_NO_OBJECTS = ("array", "string", "number", "integer", "boolean")
_NAMING = ("name", "function")
_Call = Callable[[Mapping[str, Any]], Any]


class Tool:
    """A tool whose schema is written out, and the function that runs it.

    Args:
        schema: The tool's description, in OpenAI's, Anthropic's or MCP's shape. The JSON Schema of
            its arguments alone will do too, and then the function gives the name and description.
        function: A `def` or an `async def`. It gets the arguments as keywords, once they are valid.
            Without one, calls are returned in the result.
    """

    description: dict[str, Any]
    """OpenAI-shaped, in the caller's key order."""
    call: _Call | None
    """Validates the arguments and calls the function. None if the caller runs the tool."""
    schema: Schema
    """That of the arguments."""

    def __init__(
        self, schema: Mapping[str, Any], function: Callable[..., Any] | None = None
    ) -> None:
        if function is not None and not callable(function):
            raise InvalidRequestError(f"A Tool's function is {function!r:.60}. Pass a function.")
        if function and isinstance(schema, Mapping) and schema.keys().isdisjoint(_NAMING):
            name = getattr(function, "__name__", None)
            told = schema.get("description") or inspect.getdoc(function)
            schema = {"name": name, "description": told, "parameters": schema}
        self.description = _description(schema, "A Tool's schema")
        self.schema = Schema(self.description["function"]["parameters"], of_arguments=True)
        self.call = function and functools.partial(_checked_call, self.schema, function)

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    @property
    def name(self) -> str:
        """What the model calls it by."""
        return str(self.description["function"]["name"])

    @property
    def parameters(self) -> dict[str, Any]:
        """The arguments' schema as a grammar enforces it."""
        parameters: dict[str, Any] = self.schema.normal
        return parameters


def _checked_call(
    schema: Schema, function: Callable[..., Any], arguments: Mapping[str, Any]
) -> Any:
    schema.check(arguments)
    return function(**arguments)


class McpServer:
    """A session among a request's tools, and the tools that it listed last."""

    def __init__(self, session: McpSession) -> None:
        self._session = session
        self.tools: tuple[Tool, ...] = ()

    async def refresh(self) -> None:
        self.tools = tuple(Tool(*pair) for pair in await list_tools(self._session))


def checked_sources(given: Sequence[Any]) -> tuple[Tool | McpServer, ...]:
    """Tools, and the servers that have more."""
    if not any(isinstance(item, McpSession | McpServer) for item in given):
        return checked_tools(given)
    servers = [McpServer(item) if isinstance(item, McpSession) else item for item in given]
    return tuple(
        item if isinstance(item, McpServer) else _tool(item, f"tools[{n}]")
        for n, item in enumerate(servers)
    )


def tools_of(sources: Sequence[Tool | McpServer]) -> tuple[Tool, ...]:
    lists = (source.tools if isinstance(source, McpServer) else [source] for source in sources)
    return checked_tools([tool for tools in lists for tool in tools])


def checked_tools(given: Sequence[Any]) -> tuple[Tool, ...]:
    if len(given) > _MOST:
        raise InvalidRequestError(f"There are {len(given):,} tools. Pass at most {_MOST}.")
    tools: dict[str, Tool] = {}
    for n, item in enumerate(given):
        tool = _tool(item, f"tools[{n}]")
        first = tools.setdefault(tool.name, tool)
        # Clients that merge lists of tools send some twice.
        is_copy = first.description == tool.description and not (first.call or tool.call)
        if first is not tool and not is_copy:
            raise InvalidRequestError(f"Two tools are named {tool.name!r}. Rename one.")
    if sum(len(json.dumps(tool.description)) for tool in tools.values()) > 4 * MOST_CHARACTERS:
        raise InvalidRequestError(
            f"The tools take over {4 * MOST_CHARACTERS:,} characters. Use fewer."
        )
    return tuple(tools.values())


def _tool(given: Any, where: str) -> Tool:
    if isinstance(given, Tool):
        return given
    call = None
    if callable(given):
        given, call = _from_function(given, where)
    tool = Tool(_description(given, where))
    tool.call = call
    return tool


def _description(given: Any, where: str) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.get("type", "function") != "function":
        raise InvalidRequestError(
            f"{where} must be a function, a Tool, an MCP session, or a dict such as "
            "{'type': 'function', 'function': {'name': ..., 'parameters': ...}}."
        )
    copy = checked_json(given, where)
    function = copy.get("function", {key: v for key, v in copy.items() if key != "type"})
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not re.fullmatch(ANY_NAME, name):
        raise InvalidRequestError(
            f"{where} is named {name!r:.60}. Use up to 128 letters, digits and any of _-.:/"
        )
    for other in function.keys() & {"input_schema", "inputSchema"}:  # Anthropic's name, and MCP's.
        function["parameters"] = function.pop(other)
    # Templates take these for granted.
    function["description"] = function.get("description") or ""
    parameters = function["parameters"] = function.get("parameters") or {}
    if not isinstance(parameters, dict) or parameters.get("type") in _NO_OBJECTS:
        raise InvalidRequestError(f"The parameters of {name!r} must be an object's JSON Schema.")
    if all(isinstance(v, dict) and not _KEYWORD.fullmatch(k) for k, v in parameters.items()):
        # The arguments were listed with no object around them.
        parameters = function["parameters"] = {"type": "object", "properties": parameters}
    parameters["type"] = "object"
    if not isinstance(parameters.get("properties"), dict):
        parameters["properties"] = {}
    if not isinstance(parameters.get("required", []), list):
        del parameters["required"]
    return {"type": "function", "function": function}


def _from_function(function: Callable[..., Any], where: str) -> tuple[dict[str, Any], _Call]:
    import docstring_parser

    inner = function
    bound = set[str]()
    while isinstance(inner, functools.partial):  # What the program has bound is not the model's.
        bound |= inner.keywords.keys()
        inner = inner.func
    name = getattr(inner, "__name__", type(inner).__name__)
    if inspect.isasyncgenfunction(inner) or inspect.isgeneratorfunction(inner):
        raise InvalidRequestError(f"{where}, {name}, is a generator. Make it return its result.")
    has_fields = isinstance(function, type) and (
        issubclass(function, BaseModel) or is_dataclass(function) or is_typeddict(function)
    )
    doc = docstring_parser.parse((function.__doc__ if has_fields else inspect.getdoc(inner)) or "")
    try:
        schema, call = _by_fields(function) if has_fields else _by_signature(function, inner, bound)
    except (PydanticUserError, NameError, TypeError, ValueError) as error:
        raise InvalidRequestError(
            f"{where}, {name}, cannot be described to a model: {str(error).splitlines()[0]} Give "
            "its parameters JSON-like types, and bind any others with functools.partial."
        ) from None
    for told in doc.params:
        if told.description and told.arg_name in schema.get("properties", ()):
            schema["properties"][told.arg_name].setdefault("description", told.description)
    schema.pop("description", None)
    description = (doc.description or "").strip()
    parameters = rewritten(schema, _untitled)
    return {"name": name, "description": description, "parameters": parameters}, call


def _by_fields(kind: Any) -> tuple[dict[str, Any], _Call]:
    adapter = TypeAdapter[Any](kind)
    schema = adapter.json_schema(schema_generator=Describer)
    return schema, lambda arguments: adapter.validate_json(json.dumps(arguments))


def _by_signature(
    function: Callable[..., Any], inner: Any, bound: set[str]
) -> tuple[dict[str, Any], _Call]:
    """`inner` is the function without the partials around it."""
    annotated = inner if inspect.isroutine(inner) or inspect.isclass(inner) else inner.__call__
    hints = typing.get_type_hints(annotated, include_extras=True)
    taken = {
        f"p{n}": p  # A parameter's own name may be one that pydantic reserves.
        for n, p in enumerate(inspect.signature(function).parameters.values())
        if p.name not in bound and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    fields: dict[str, Any] = {}
    for key, p in taken.items():
        hint = Annotated[hints.get(p.name, Any), Field(alias=p.name)]  # type: ignore[valid-type]
        fields[key] = (hint, ... if p.default is p.empty else p.default)
    name = getattr(inner, "__name__", "arguments")
    model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)

    def call(arguments: Mapping[str, Any]) -> Any:
        valid = model.model_validate_json(json.dumps(arguments))
        values = [(p, getattr(valid, key)) for key, p in taken.items()]
        return function(
            *(value for p, value in values if p.kind is p.POSITIONAL_ONLY),
            **{p.name: value for p, value in values if p.kind is not p.POSITIONAL_ONLY},
        )

    schema = model.model_json_schema(schema_generator=Describer)
    del schema["additionalProperties"]
    return schema, call


def _untitled(schema: dict[str, Any]) -> dict[str, Any]:
    """Titles only repeat the names, and cost tokens. `type` leads, as models are used to."""
    first = {"type": schema["type"]} if "type" in schema else {}
    return first | {key: value for key, value in schema.items() if key != "title"}
