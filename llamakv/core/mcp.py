"""The tools of an MCP server, through a client session of the `mcp` package."""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, runtime_checkable

from pydantic_core import to_json

_MOST_PAGES = 512

Run = Callable[..., Awaitable[str]]


@runtime_checkable
class McpSession(Protocol):
    """An `mcp.Client`, or an `mcp.ClientSession` that has been initialized."""

    def list_tools(self) -> Awaitable[Any]: ...
    def call_tool(self, name: str, arguments: dict[str, Any]) -> Awaitable[Any]: ...


class McpToolError(Exception):
    """A tool has said that it failed."""


async def list_tools(session: McpSession) -> list[tuple[dict[str, Any], Run]]:
    """Each tool's description, and the function that calls it."""
    tools: list[tuple[dict[str, Any], Run]] = []
    paging: dict[str, Any] = {}
    for _ in range(_MOST_PAGES):
        page = _on_the_wire(await session.list_tools(**paging))
        for tool in page["tools"]:
            description = {
                "name": re.sub(r"[^A-Za-z0-9_.\-]", "_", tool["name"])[:128],
                "description": tool.get("description") or tool.get("title"),
                "parameters": tool["inputSchema"],
            }
            tools.append((description, functools.partial(_call, session, tool["name"])))
        if not (cursor := page.get("nextCursor")):
            return tools
        paging = _paging(session, cursor)
    raise ValueError(f"its list of tools has over {_MOST_PAGES} pages")


def _paging(session: McpSession, cursor: str) -> dict[str, Any]:
    if "params" not in inspect.signature(session.list_tools).parameters:
        return {"cursor": cursor}
    from mcp.types import PaginatedRequestParams

    return {"params": PaginatedRequestParams(cursor=cursor)}


async def _call(session: McpSession, name: str, /, **arguments: Any) -> str:
    result = _on_the_wire(await session.call_tool(name, arguments))
    text = "\n".join(map(_text, result.get("content", ())))
    if not text and result.get("structuredContent") is not None:
        text = to_json(result["structuredContent"]).decode()
    if result.get("isError"):
        raise McpToolError(text)
    return text


def _text(part: dict[str, Any]) -> str:
    """A part that is not text is named, so that the model knows that there was one."""
    inner = part.get("resource", part)
    if isinstance(text := inner.get("text"), str):
        return text
    facts = (inner.get("uri"), inner.get("mimeType"))
    return f"[{part['type']}, not shown: {', '.join(filter(None, facts))}]"


def _on_the_wire(message: Any) -> dict[str, Any]:
    """By the protocol's names, which stay the same from one version of `mcp` to the next."""
    fields: dict[str, Any] = message.model_dump(mode="json", by_alias=True)
    return fields
