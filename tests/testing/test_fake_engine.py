"""The fake gives what its script says, through the real reply, and refuses what no engine says."""

import json
import subprocess
import sys
import threading

import pytest
from pydantic import BaseModel, Field

from llamakv import (
    BusyError,
    ContextOverflowError,
    EngineClosedError,
    InvalidRequestError,
    OutputError,
    Reasoning,
    RequestTimeoutError,
    ToolCallDelta,
    WorkerError,
)
from llamakv.testing import Call, Delay, FakeEngine, Value

pytestmark = pytest.mark.anyio


class City(BaseModel):
    name: str = Field(alias="cityName")


def weather(city: str):
    """Tell the weather."""
    return f"snow in {city}"


def test_it_runs_where_llama_cpp_cannot_be_imported():
    code = """
import asyncio, sys
sys.modules["llama_cpp"] = sys.modules["opentelemetry"] = None
from llamakv.testing import FakeEngine
async def main():
    async with FakeEngine({"a": 1}) as engine:
        print((await engine.conversation().send("Hi", schema=dict[str, int])).parsed)
asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'a': 1}\n"


async def test_text_is_streamed_by_words_and_requests_are_recorded():
    engine = FakeEngine([Reasoning("Let me see."), "It is Oslo. Truly."], defaults={"seed": 1})
    reply = engine.chat("Capital?", system="Be brief.", temperature=0)
    assert [piece async for piece in reply] == ["It", " is", " Oslo.", " Truly."]
    assert [s.text async for s in reply.sentences()] == ["It is Oslo.", "Truly."]
    result = await reply
    assert (result.reasoning, result.finish_reason) == ("Let me see.", "stop")
    assert (result.usage.completion_tokens, result.usage.reasoning_tokens) == (7, 3)
    assert await engine.detokenize(result.token_ids[3:]) == result.text
    [request] = engine.requests
    assert [m["content"] for m in request.prompt] == ["Be brief.", "Capital?"]
    assert request.options == {"seed": 1, "system": "Be brief.", "temperature": 0}
    assert len(await engine.tokenize(request.prompt)) == result.usage.prompt_tokens


async def test_limits_and_stop_strings_cut_an_answer():
    engine = FakeEngine(otherwise=" one two three")
    short = await engine.complete("Count:", max_tokens=2, logprobs=True)
    assert (short.text, short.finish_reason, len(short.logprobs)) == (" one two", "length", 2)
    stopped = await engine.chat("Count.", stop="o th")
    assert (stopped.text, stopped.stop_string, stopped.finish_reason) == ("one tw", "o th", "stop")
    assert (await engine.chat("Count.", max_tokens=3)).finish_reason == "stop"


async def test_a_function_is_run_and_its_result_reaches_the_next_answer():
    engine = FakeEngine(Call("weather", {"city": "Oslo"}), lambda asked: f"There is {asked.text}.")
    reply = engine.chat("Weather?", tools=[weather])
    result = await reply
    assert [m["role"] for m in result.messages] == ["assistant", "tool", "assistant"]
    assert result.text == "There is snow in Oslo."
    deltas = [e.arguments async for e in reply.events(deltas=True) if isinstance(e, ToolCallDelta)]
    assert json.loads("".join(deltas)) == {"city": "Oslo"}


async def test_calls_with_no_function_go_back_to_the_caller_checked():
    schema = {"type": "object", "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    engine = FakeEngine([Call("weather", {"city": "Oslo"}), Call("weather")])
    result = await engine.chat("Weather?", tools=tools)
    good, bad = result.tool_calls
    assert (result.finish_reason, good.error, bad.index) == ("tool_calls", None, 1)
    assert "city" in bad.error
    assert good.id != bad.id


async def test_values_are_parsed_and_validated():
    oslo = City(cityName="Oslo")
    engine = FakeEngine(oslo, Value([1, 2]), Value("yes"), {"other": 1}, City(cityName="New York"))
    assert (await engine.chat("a", schema=City)).parsed == oslo
    reply = engine.chat("a", schema=list[int])
    assert [value async for value in reply.partials()][-1] == [1, 2]
    assert (await engine.chat("a", schema=str)).parsed == "yes"
    with pytest.raises(OutputError, match="does not fit the schema"):
        await engine.chat("a", schema=City)
    with pytest.raises(OutputError, match="cut off"):
        await engine.chat("a", schema=City, max_tokens=1)


async def test_errors_come_where_an_engines_do():
    engine = FakeEngine(BusyError("full"), ContextOverflowError("long"), ["Half", WorkerError("x")])
    chat = engine.conversation()
    with pytest.raises(BusyError):
        chat.send("a")
    reply = chat.send("a")
    with pytest.raises(ContextOverflowError):
        await reply.__aenter__()
    async with chat.send("a") as reply:
        pieces = aiter(reply)
        assert await anext(pieces) == "Half"
        with pytest.raises(WorkerError):
            await anext(pieces)
    assert chat.messages == []
    with pytest.raises(InvalidRequestError, match="Did you mean 'max_tokens'"):
        engine.chat("a", max_token=1)


async def test_a_delay_passes_or_is_ended_by_a_cancel_a_timeout_or_closing():
    engine = FakeEngine(["a", Delay(0.03), " b"], otherwise=["Heard. Not", Delay(), " said."])
    passed = await engine.chat("a")
    assert (passed.text, passed.timings.total >= 0.03) == ("a b", True)
    chat = engine.conversation()
    reply = chat.send("a")
    with pytest.raises(BusyError):
        chat.send("b")
    reply.truncate(6)
    assert ((await reply).finish_reason, chat.messages[-1]["content"]) == ("cancelled", "Heard.")
    reply = engine.chat("a", cancel_event=(event := threading.Event()))
    event.set()
    assert (await reply).text == "Heard. Not"
    with pytest.raises(RequestTimeoutError):
        await engine.chat("a", timeout=0.01)
    reply = engine.chat("a")
    await engine.aclose()
    with pytest.raises(EngineClosedError):
        await reply
    with pytest.raises(EngineClosedError):
        engine.chat("a")
    assert not engine.health()


async def test_a_conversation_resumes_and_forks_with_its_options():
    engine = FakeEngine("One", " two.", "Other.")
    chat = engine.conversation(system="Count.", tools=[weather])
    await chat.send("Go.")
    fork = chat.fork()
    await chat.resume()
    await fork.send("Again.")
    assert [m["content"] for m in chat.messages] == ["Count.", "Go.", "One two."]
    assert [m["content"] for m in fork.messages][2:] == ["One", "Again.", "Other."]
    assert engine.requests[-1].options == {"tools": [weather]}


async def test_rows_get_their_own_answers_and_errors():
    engine = FakeEngine(otherwise=lambda asked: asked.text.upper().strip("!") or WorkerError("x"))
    rows = [row async for row in engine.map(["a", "!", "c"])]
    assert [row.result and row.result.text for row in rows] == ["A", None, "C"]
    assert isinstance(rows[1].error, WorkerError)


async def test_texts_that_share_words_are_near():
    texts = ["the red fox", "The fox!", "a blue whale"]
    query, near, far = (await FakeEngine().embed(texts)).vectors
    assert query @ query == pytest.approx(1)
    assert query @ near > 0.8 > 0.1 > query @ far
    assert (await FakeEngine().rerank("whale or fox, a fox", texts)).order == [1, 0, 2]
    assert (await FakeEngine().embed(texts, dimensions=8)).vectors.shape == (3, 8)


async def test_scores_and_verdicts_are_scripted():
    labels = ["Yes", "Not at all"]
    engine = FakeEngine(Value([-0.1, -3]), {"Yes": 1, "Not at all": 3}, "Not at all", Delay())
    scores = await engine.score("It is", [" Oslo", " a big town"])
    assert [(s.logprob, len(s.token_ids)) for s in scores] == [(-0.1, 1), (-3, 3)]
    verdict = await engine.classify("Spam?", labels)
    assert (verdict.label, list(verdict.probabilities.values())) == ("Not at all", [0.25, 0.75])
    [row] = [row async for row in engine.map(["Ham?"], labels=labels)]
    assert (row.result.text, row.result.parsed.probabilities["Yes"]) == ("Not at all", 0)
    assert (engine.requests[-1].text, engine.requests[-1].options) == ("Ham?", {"labels": labels})
    with pytest.raises(RequestTimeoutError):
        await engine.classify("Spam?", labels, timeout=0.01)
    engine.answers += ["Maybe", Value([-1])]
    with pytest.raises(AssertionError, match="Give one of"):
        await engine.classify("Spam?", labels)
    with pytest.raises(AssertionError, match="2 log-probabilities"):
        await engine.score("a", ["b", "c"])


async def test_text_may_follow_a_required_call():
    engine = FakeEngine(Call("weather", {"city": "Oslo"}), "Snow")
    assert (await engine.chat("a", tools=[weather], tool_choice="required")).text == "Snow"


async def test_a_requests_text_leaves_its_media_out():
    engine = FakeEngine("A cat")
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    await engine.chat([{"role": "user", "content": [{"type": "text", "text": "What?"}, picture]}])
    assert engine.requests[0].text == "What?"


@pytest.mark.parametrize(
    ("answers", "options", "complaint"),
    [
        ([], {}, "no answer left for chat 'a'"),
        ([Call("other")], {"tools": [weather]}, "calls 'other'"),
        ([Call("weather")], {"tools": [weather], "tool_choice": "none"}, "calls 'weather'"),
        (["Snow"], {"tools": [weather], "tool_choice": "required"}, "calls no tool"),
        (["Snow"], {"tools": [weather], "tool_choice": "weather"}, "calls no tool"),
        (["Maybe"], {"choices": ["Yes", "No"]}, "says 'Maybe'"),
    ],
)
def test_an_answer_that_no_engine_would_give_fails_the_test(answers, options, complaint):
    with pytest.raises(AssertionError, match=complaint):
        FakeEngine(*answers).chat("a", **options)


@pytest.mark.parametrize("answer", [3, WorkerError, [["a"]], Delay("1")])
def test_what_is_no_answer_is_refused(answer):
    with pytest.raises(TypeError, match="cannot be part of an answer"):
        FakeEngine(answer).chat("a")
