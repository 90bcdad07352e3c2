"""One suite for the local engine, for our server, and for the real llama-server."""

import contextlib
import json
import threading
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from benchmarks.programs import from_conda_forge
from benchmarks.sdist import llama_cpp_source
from benchmarks.servers import Served, Server
from llamakv import (
    ContextOverflowError,
    Engine,
    OutputError,
    RemoteEngine,
    RequestTimeoutError,
    Text,
    ToolCall,
    ToolCallDelta,
)
from llamakv.core.waiting import block

pytestmark = pytest.mark.anyio

CAPITAL = "What is the capital of France?"
LONG = {"ignore_eos": True, "max_tokens": 900}


@pytest.fixture(scope="module", params=["local", "llamakv serve", "llama-server"])
def engine(request, real_model):
    with contextlib.ExitStack() as stack:
        defaults = {"temperature": 0, "max_tokens": 24}
        if request.param == "local":
            opened = block(Engine.open(real_model, n_threads=1, n_ctx=1024, defaults=defaults))
        else:
            if request.param == "llamakv serve":
                # The manual's snippet sets no temperature.
                server = Served(real_model, 1, {"n_ctx": 1024, "temperature": 0})
            else:
                binary = from_conda_forge("llama-server", "llama.cpp >=9222 cpu*")
                # It offers no tools through a template that knows none.
                template = llama_cpp_source() / "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja"
                flags = ["-c", "1024", "-np", "1", "--chat-template-file", str(template)]
                server = Server(binary, real_model, 1, flags)
            stack.callback(server.close)
            opened = RemoteEngine(f"http://127.0.0.1:{server.port}", defaults=defaults)
        yield opened
        block(opened.aclose())


@pytest.fixture
def anyio_backend():
    return "trio"


async def test_a_stream_joins_to_the_result_and_a_repeat_is_cached(engine):
    reply = engine.chat(CAPITAL, system="Be brief.", max_tokens=400)
    pieces, result = [piece async for piece in reply], await reply
    assert ("".join(pieces), result.finish_reason) == (result.text, "stop")
    assert "Paris" in result.text
    assert len(pieces) > 3
    again = await engine.chat(CAPITAL, system="Be brief.", stop="Paris")
    assert again.text == result.text.partition("Paris")[0].strip()
    assert again.usage.cached_tokens == result.usage.prompt_tokens - 1


async def test_token_ids_go_in_and_come_out(engine):
    reply = engine.complete([6403, 1980, 253], max_tokens=3, logprobs=True)  # "Once upon a"
    result = await reply
    assert (result.text.split()[0].strip(","), result.finish_reason) == ("time", "length")
    assert (result.usage.prompt_tokens, result.token_ids[0], len(result.logprobs)) == (3, 655, 3)
    assert [
        t async for e in reply.events() if isinstance(e, Text) for t in e.token_ids
    ] == result.token_ids


async def test_a_conversation_keeps_what_was_heard_and_goes_on_from_it(engine):
    chat = engine.conversation(system="Be brief.")
    reply = chat.send(CAPITAL, **LONG)
    first = await anext(reply.sentences())
    reply.truncate(len("The capital"))
    assert (first.text[:11], (await reply).finish_reason) == ("The capital", "cancelled")
    assert [m["content"] for m in chat.messages] == ["Be brief.", CAPITAL, "The capital"]
    fork = chat.fork()
    await chat.resume()
    assert chat.messages[-1]["content"] == first.text
    assert (await fork.send("And of Italy?", max_tokens=2)).usage.cached_tokens > 10
    assert (len(fork.messages), len(chat.messages)) == (5, 3)


async def test_a_cancel_event_ends_a_reply_and_frees_the_engine(engine):
    stop = threading.Event()
    reply = engine.chat("Count.", cancel_event=stop, **LONG)
    await anext(aiter(reply))
    stop.set()
    assert (await reply).finish_reason == "cancelled"
    assert (await engine.chat("Hi", max_tokens=1)).usage.completion_tokens == 1


async def test_a_timeout_ends_a_reply_and_rows_come_in_order(engine):
    with pytest.raises(RequestTimeoutError):
        await engine.chat("Count.", timeout=0.05, **LONG)
    rows = [row async for row in engine.map(["Hi", "", "Yo"], max_tokens=1)]
    assert [row.result and row.result.usage.completion_tokens for row in rows] == [1, None, 1]


async def test_typed_output_is_parsed_or_raises(engine):
    class City(BaseModel):
        name: str = Field(max_length=12)

    assert isinstance((await engine.chat(CAPITAL, schema=City)).parsed, City)
    assert (await engine.chat(CAPITAL, choices=["Paris", "Rome"])).text in ("Paris", "Rome")
    with pytest.raises(OutputError):
        await engine.chat(CAPITAL, schema=City, max_tokens=2)


async def test_a_function_is_called_and_its_result_is_sent(engine):
    seen = []

    async def weather(city: Literal["Oslo"]):
        """Tell the weather."""
        seen.append(city)
        return "snow"

    shown = {"id": "a", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    question = {"role": "user", "content": "Weather in Oslo?"}
    example = [
        question,
        {"role": "assistant", "content": "", "tool_calls": [shown]},
        {"role": "tool", "tool_call_id": "a", "content": "rain"},
        {"role": "assistant", "content": "Rain."},
    ]
    result = await engine.chat(
        [*example * 3, question], tools=[weather], tool_choice="weather", max_steps=2, max_tokens=48
    )
    assert [m["role"] for m in result.messages] == ["assistant", "tool", "assistant"], result
    assert (seen, result.messages[1]["content"]) == (["Oslo"], "snow")


async def test_a_calls_arguments_come_in_pieces_before_it(engine):
    city = {"enum": ["Oslo, which is in the south of Norway", "Rome, which is far from Norway"]}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    shown = {"id": "a", "function": {"name": "weather", "arguments": {"city": city["enum"][0]}}}
    question = {"role": "user", "content": "Weather in Oslo?"}
    example = [
        question,
        {"role": "assistant", "content": "", "tool_calls": [shown]},
        {"role": "tool", "tool_call_id": "a", "content": "rain"},
        {"role": "assistant", "content": "Rain."},
    ]
    reply = engine.chat([*example * 3, question], tools=tools, tool_choice="weather", max_tokens=64)
    seen = [e async for e in reply.events(deltas=True) if isinstance(e, ToolCall | ToolCallDelta)]
    *deltas, call = seen
    assert len(deltas) > 1
    assert {(delta.id, delta.name) for delta in deltas} == {(call.id, "weather")}
    assert json.loads("".join(delta.arguments for delta in deltas)) == call.arguments


async def test_a_prompt_that_is_too_long_is_refused_on_entry(engine):
    with pytest.raises(ContextOverflowError):
        async with engine.chat("word " * 1500):
            pass


@pytest.mark.parametrize("engine", ["llamakv serve"], indirect=True)
def test_the_manuals_snippet_runs(engine, capsys):
    page = (Path(__file__).parents[2] / "docs/remote.md").read_text(encoding="utf-8")
    code = page.split("```py\n")[1].split("```")[0]
    exec(code.replace("http://localhost:8000", str(engine._client._server.url)), {})
    assert "Mars" in capsys.readouterr().out
