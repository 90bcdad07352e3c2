"""`tools=` with sessions of the `mcp` package, on a real server."""

import sys
from pathlib import Path

import anyio
import pytest
from mcp import Client, ClientSession, StdioServerParameters, stdio_client

from llamakv import Engine, InvalidRequestError
from tests.api.test_tools import call, script, told

SERVER = StdioServerParameters(
    command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))]
)
SHORT = {"thinking": False, "max_tokens": 400, "max_steps": 3}


def double(n: int) -> int:
    return 2 * n


@pytest.fixture
async def engine(tiny_model):
    async with Engine(
        tiny_model(context_length=8192), n_ctx=8192, n_threads=1, defaults=SHORT
    ) as opened:
        yield opened


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_sessions_tools_are_listed_and_run_beside_functions(engine, tmp_path):
    async with stdio_client(SERVER, sys.__stderr__) as streams, ClientSession(*streams) as session:
        await session.initialize()
        tools = [session, double]
        calls = call("add", a=2, name=3), call("fail"), call("camera_shoot"), call("double", n=4)
        result = await engine.chat("a", tools=tools, **script("\n".join(calls), "Done."))
        assert told(result) == [
            "5",
            "Error: McpToolError: fail",
            "camera/shoot\n[image, not shown: image/png]",
            "8",
        ]
        assert result.text == "Done."
        asked = [{"role": "user", "content": "a"}]
        prompt = await engine.detokenize(await engine.tokenize(asked, tools=tools))
        assert "Add two numbers." in prompt

        forced = await engine.chat("a", tools=tools, tool_choice="fail", **script("", "Done."))
        assert told(forced) == ["Error: McpToolError: fail"]
        with pytest.raises(InvalidRequestError, match="the tools are: add, fail"):
            await engine.chat("a", tools=tools, tool_choice="sub")
        with pytest.raises(InvalidRequestError, match="Two tools are named 'add'"):
            await engine.chat("a", tools=[session, {"name": "add"}])
    with pytest.raises(InvalidRequestError, match="did not list its tools"):
        await engine.chat("a", tools=tools, tool_timeout=5)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_conversation_follows_a_clients_tools_and_keeps_its_cache(engine, tmp_path):
    async with Client(stdio_client(SERVER, sys.__stderr__)) as client:
        chat = engine.conversation(tools=[client])
        say = script("Hi.", call("grow"), "Grown.", call("sprout"), "Done.")
        first = await chat.send("a", **say)
        second = await chat.send("b", **say)
        assert second.usage.cached_tokens > 2 * first.usage.prompt_tokens
        assert told(await chat.send("c", **say)) == ["sprout"]
        saved = await chat.save(tmp_path / "chat")
        assert (await engine.load_conversation(saved, tools=[client])).messages == chat.messages


class Silent:
    async def list_tools(self):
        await anyio.sleep_forever()

    async def call_tool(self, name, arguments): ...


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_waiting_for_a_server_ends_with_a_cancel_or_the_timeout(engine):
    reply = engine.chat("a", tools=[Silent()], tool_choice="required")
    reply.cancel()
    assert (await reply).finish_reason == "cancelled"
    with pytest.raises(InvalidRequestError, match=r"no answer in 0\.05 seconds"):
        await engine.chat("a", tools=[Silent()], tool_timeout=0.05)


def test_a_blocking_engine_says_that_it_has_no_loop_for_a_session(open_engine):
    with pytest.raises(InvalidRequestError, match="async Engine"):
        open_engine().chat("a", tools=[Silent()])
