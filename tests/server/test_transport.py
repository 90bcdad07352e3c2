"""The clients that need no socket, alone and under frameworks."""

import asyncio
import gc
import threading

import anthropic
import anyio
import httpx2
import openai
import pytest

from llamakv.server.transport import async_client, blocking_client
from tests.engines import held, saying, until
from tests.server.serving import CITY, HELLO, call, requests_of

ONLY_A = {"logit_bias": {ord("a"): 100}}
LONG = {"model": "any", "messages": HELLO, "max_tokens": 1500, "extra_body": ONLY_A}
# If a client ever ignored its transport, it would still reach nothing but this machine.
NOWHERE = {"base_url": "http://localhost:1/v1", "api_key": "none"}


@pytest.mark.anyio
async def test_the_async_client_streams_and_closing_cancels(served, script):
    async with openai.AsyncOpenAI(http_client=async_client(served._inner), **NOWHERE) as client:
        with script.stalled(after=8):
            async with await client.chat.completions.create(stream=True, **LONG) as stream:
                chunks = [await anext(stream), await anext(stream)]
                (request,) = requests_of(served)
            await anyio.to_thread.run_sync(until, lambda: request.cancelled)
    assert chunks[1].choices[0].delta.content
    assert request.feed.outcome.result().usage.completion_tokens <= 9


@pytest.mark.anyio
async def test_cancelling_the_task_cancels_a_request_that_is_not_streamed(served, script):
    async with async_client(served._inner) as http:
        with script.stalled() as reached:
            async with anyio.create_task_group() as group:
                group.start_soon(lambda: http.post("/v1/completions", json={"prompt": "x"}))
                await anyio.to_thread.run_sync(reached.wait)
                (request,) = requests_of(served)
                group.cancel_scope.cancel()
            await anyio.to_thread.run_sync(until, lambda: request.cancelled)
    assert request.feed.outcome.result().usage.completion_tokens <= 1


def test_the_blocking_client_streams_cancels_and_ends_its_thread(served, script):
    http = blocking_client(served._inner)
    with anthropic.Anthropic(
        base_url="http://localhost:1", api_key="-", http_client=http
    ) as client:
        with script.stalled(after=8):
            with client.messages.stream(**LONG) as stream:
                assert next(stream.text_stream)
                (request,) = requests_of(served)
            until(lambda: request.cancelled)
        with held(served), pytest.raises(httpx2.ReadTimeout):
            http.post("/v1/completions", json={"prompt": "x"}, timeout=0.01)
    until(lambda: "llamakv-http" not in [thread.name for thread in threading.enumerate()])
    until(lambda: not requests_of(served))


def test_a_reader_that_lags_pauses_its_reply_and_gets_events_in_batches(served):
    body = {"prompt": "x", "stream": True, "max_tokens": 2000, **ONLY_A}
    with (
        blocking_client(served._inner) as http,
        http.stream("POST", "/v1/completions", json=body) as response,
    ):
        until(lambda: any(request.feed._paused for request in requests_of(served)))
        sends = list(response.iter_raw())
    assert b"".join(sends).count(b'"text":"a"') == 2000
    assert len(sends) < 1800


def test_an_engine_whose_file_has_gone_is_still_served(open_engine, tiny_model, tmp_path):
    (path := tmp_path / "gone.gguf").write_bytes(tiny_model().read_bytes())
    engine = open_engine(path)
    path.unlink()
    with blocking_client(engine._inner) as http:
        assert http.get("/v1/models").json()["data"][0]["id"] == "gone"


def test_a_dropped_client_ends_its_thread(served):
    assert blocking_client(served._inner).get("/health").is_success
    gc.collect()
    until(lambda: "llamakv-http" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai_runs_a_tool(served, script, api):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    asked = []

    def weather(city: str) -> str:
        asked.append(city)
        script.processor = saying("Sunny.")
        return "Sun"

    async def run():
        async with async_client(served._inner) as http:
            provider = OpenAIProvider(http_client=http, **NOWHERE)
            agent = Agent(getattr(models, api)("any", provider=provider), tools=[weather])
            async with agent.run_stream("Weather?") as result:
                return await result.get_output()

    script.say(call("Oslo"))
    assert (asyncio.run(run()), asked) == ("Sunny.", ["Oslo"])


def test_langchain_streams_and_calls_a_tool(served, script):
    from langchain_openai import ChatOpenAI

    with blocking_client(served._inner) as http:
        model = ChatOpenAI(model="any", http_client=http, **NOWHERE)
        script.say("Hello there.")
        assert "".join(chunk.text for chunk in model.stream("Hi")) == "Hello there."
        script.say(call("Oslo"))
        message = model.bind_tools([{"name": "weather", "parameters": CITY}]).invoke("Weather?")
    assert [each["args"] for each in message.tool_calls] == [{"city": "Oslo"}]


@pytest.mark.anyio
async def test_closing_a_stream_wakes_the_task_that_is_reading_it(served, script):
    async def read(response):
        with pytest.raises(httpx2.ReadError):
            await response.aread()

    async with async_client(served._inner) as http:
        request = http.build_request(
            "POST", "/v1/completions", json={"prompt": "x", "stream": True}
        )
        with script.stalled():
            response = await http.send(request, stream=True)
            async with anyio.create_task_group() as group:
                group.start_soon(read, response)
                await anyio.wait_all_tasks_blocked()
                await response.aclose()
