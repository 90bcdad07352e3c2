"""An MCP server on stdio, made with the `mcp` package. Its tools come on two pages."""

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

NUMBERS = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "name": {"type": "integer"}},
    "required": ["a", "name"],
}
PAGES = {
    None: [types.Tool(name="add", description="Add two numbers.", input_schema=NUMBERS)],
    "more": [
        types.Tool(name=name, input_schema={"type": "object"})
        for name in ("fail", "camera/shoot", "grow")
    ],
}


async def list_tools(context, params):
    cursor = params.cursor if params else None
    return types.ListToolsResult(tools=PAGES[cursor], next_cursor=None if cursor else "more")


async def call_tool(context, params):
    content = [types.TextContent(text=params.name)]
    if params.name == "add":
        content = [types.TextContent(text=str(sum(params.arguments.values())))]
    elif params.name == "camera/shoot":
        content.append(types.ImageContent(data="AAAA", mime_type="image/png"))
    elif params.name == "grow":
        PAGES["more"].append(types.Tool(name="sprout", input_schema={"type": "object"}))
    return types.CallToolResult(content=content, is_error=params.name == "fail")


async def main():
    server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    anyio.run(main)
