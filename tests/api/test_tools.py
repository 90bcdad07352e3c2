import asyncio
import contextvars
import dataclasses
import functools
import itertools
import json
import threading
from datetime import date
from typing import Annotated, Literal

import anyio
import numpy as np
import pytest
from pydantic import BaseModel, Field

from llamakv import (
    ContextOverflowError,
    Engine,
    EngineClosedError,
    InvalidRequestError,
    Tool,
    ToolCall,
    ToolResult,
)
from llamakv.core.tools import checked_tools
from tests.engines import saying, until
from tests.output.templates import FOLDER
from tests.prompt.test_chat import QWEN3, real_template

USER = contextvars.ContextVar("user")


def call(name, /, **arguments):
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


def script(*texts):
    return {"logits_processor": saying(*texts), "temperature": 0}


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


def told(result):
    return [m["content"] for m in result.messages if m["role"] == "tool"]


@pytest.fixture
def engine(open_engine, tiny_model):
    return open_engine(tiny_model(context_length=8192))


def test_a_function_is_described_by_its_signature_and_docstring():
    def book(user: str, day: date, json: Literal["a"] = "a", /, *, db=None): ...

    [adding, booking] = checked_tools([add, functools.partial(book, "ann", db=object())])
    a, b = {"type": "integer", "description": "The first."}, {"type": "integer", "default": 1}
    parameters = {"type": "object", "properties": {"a": a, "b": b}, "required": ["a"]}
    assert adding.description["function"] == {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": parameters,
    }
    assert list(booking.parameters["properties"]) == ["day", "json"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [add, add]}, "Two tools"),
        ({"tools": [lambda: 1]}, "is named '<lambda>'"),
        ({"tools": ["add"]}, "must be a function"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "an object's JSON Schema"),
        ({"tools": [add], "tool_choice": "sub"}, "the tools are: add"),
        ({"tool_choice": "required"}, "the tools are: none"),
    ],
)
def test_bad_tools_are_refused(engine, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        engine.chat("a", **options).result()


@pytest.mark.parametrize("template", [None, "Qwen-Qwen3-0.6B", "Qwen3.5-4B"])
@pytest.mark.parametrize("kind", ["llama", "qwen35"])
@pytest.mark.parametrize("in_conversation", [False, True])
def test_ten_steps_compute_no_token_twice(open_engine, tiny_model, template, kind, in_conversation):
    source = template and (FOLDER / f"{template}.jinja").read_text(encoding="utf-8")
    engine = open_engine(
        tiny_model(kind, context_length=8192), chat_template=source, speculation=False
    )
    calls = [call("add", a=n) for n in range(9)]
    if template == "Qwen3.5-4B":
        calls = [
            f"<tool_call>\n<function=add>\n<parameter=a>\n{n}\n</parameter>\n</function>\n</tool_call>"
            for n in range(9)
        ]
    thought = "<think>\nSo the sum.\n</think>\n\n" * bool(template)
    options = {"tools": [add], "max_steps": 10, **script(*(thought + t for t in [*calls, "Done."]))}
    reply = (
        engine.conversation(**options).send("a") if in_conversation else engine.chat("a", **options)
    )
    result = reply.result()
    assert (result.text, result.finish_reason, result.tool_calls) == ("Done.", "stop", [])
    assert told(result) == [str(n + 1) for n in range(9)]
    last = reply._reply._tool_loop.generations[-1].feed.outcome.result().usage
    computed = (
        result.usage.prompt_tokens - result.usage.cached_tokens + result.usage.completion_tokens
    )
    steps = [step.feed.outcome.result().usage for step in reply._reply._tool_loop.generations]
    assert all(b.cached_tokens >= a.total_tokens - 2 for a, b in itertools.pairwise(steps))
    assert computed <= last.total_tokens + 2 * 9


@pytest.mark.parametrize(
    ("usual", "other"),
    [('"tags": [1, 2], ', '"tags":[1,2],'), (">\n{", "> {"), (">\n{", ">{"), ("}\n<", "}<")],
)
def test_a_call_that_is_spaced_otherwise_than_by_the_template_is_not_computed_again(
    engine, usual, other
):
    def note(text: str, tags: list[int]) -> None: ...

    written = call("note", tags=[1, 2], text="a, b: " * 9)
    assert usual in written
    written = written.replace(usual, other)
    reply = engine.chat("a", tools=[note], **script(written, "Done."))
    assert reply.result().text == "Done."
    first, second = (g.feed.outcome.result().usage for g in reply._reply._tool_loop.generations)
    assert second.cached_tokens >= first.total_tokens - 2


def test_text_and_results_of_all_steps_are_one_reply(engine):
    reply = engine.chat("a", tools=[add], **script(f"Let me see\n{call('add', a=2)}", "It is 3."))
    assert [s.text for s in reply.sentences()] == ["Let me see", "It is 3."]
    result, events = reply.result(), list(reply.events())
    assert "".join(reply) == result.text == "Let me see\n\nIt is 3."
    assert [m["content"] for m in result.messages] == ["Let me see", "3", "It is 3."]
    [made], [ended] = (
        [e for e in events if isinstance(e, kind)] for kind in (ToolCall, ToolResult)
    )
    assert (ended.call, ended.value, result.messages[1]["tool_call_id"]) == (made, 3, made.id)


def test_described_tools_come_back_and_an_echo_of_the_calls_is_reused(engine):
    parameters = {
        "properties": {"z": {"$ref": "#/$defs/e"}, "é": {}},
        "$defs": {"e": {"type": "string"}},
    }
    options = {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}
    options |= script(f"{call('f', z='the </tool_call> é')}\n{call('f', z='b')}", "Ok.")
    first = engine.chat("a", **options).result()
    assert (first.finish_reason, first.text) == ("tool_calls", "")
    assert [(c.index, c.arguments["z"]) for c in first.tool_calls] == [
        (0, "the </tool_call> é"),
        (1, "b"),
    ]
    assert len({c.id for c in first.tool_calls}) == 2
    results = [{"role": "tool", "tool_call_id": c.id, "content": "x"} for c in first.tool_calls]
    messages = [{"role": "user", "content": "a"}, *first.messages, *results]
    assert '{"z": {"$ref": "#/$defs/e"}, "é": {}}' in engine.detokenize(
        engine.tokenize(messages, **options)
    )
    second = engine.chat(messages, **options).result()
    assert second.usage.cached_tokens > first.usage.prompt_tokens + 25


def test_tool_choice_and_parallel_calls_bind_the_model(engine):
    def other(): ...

    two = script(f"{call('add', a=1)}\n{call('add', a=2)}")

    def names(**options):
        result = engine.chat(
            "a", tools=[add, other], max_steps=1, max_tokens=200, thinking=False, **options
        ).result()
        return [c.name for c in result.tool_calls]

    assert names(**two) == ["add", "add"]
    assert names(parallel_tool_calls=False, **two) == ["add"]
    assert names(tool_choice="none", **two) == []
    assert names(tool_choice={"type": "function", "function": {"name": "other"}}, **two) == [
        "other"
    ]
    assert names(
        tool_choice="required",
        parallel_tool_calls=False,
        logit_bias={ord("o"): 50},
        **script("No."),
    ) == ["other"]


def test_a_cut_call_is_not_passed_off_and_max_steps_returns_the_last_calls(engine):
    cut = engine.chat("a", tools=[add], max_tokens=25, **script(call("add", a=123456789))).result()
    assert (cut.finish_reason, cut.tool_calls, cut.text) == ("length", [], "")
    endless = engine.chat("a", tools=[add], **script(call("add", a=1))).result()
    assert (endless.finish_reason, len(told(endless)), len(endless.tool_calls)) == (
        "tool_calls",
        7,
        1,
    )


def test_results_are_put_in_their_calls_order(engine):
    def order(*ids):
        calls = [{"id": n, "function": {"name": "add", "arguments": {"a": n}}} for n in "ab"]
        asked = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}]
        results = [{"role": "tool", "tool_call_id": n, "content": f"It is {n}"} for n in ids]
        prompt = engine.detokenize(engine.tokenize([*asked, *results], tools=[add]))
        return [after[0] for after in prompt.split("It is ")[1:]]

    assert order("b", "a") == ["a", "b"]
    assert order("z", "a") == ["z", "a"]


def test_a_call_is_reused_though_the_template_drops_a_numbers_last_zero(engine):
    def buy(price: float, note: str):
        return "Bought"

    written = call("buy", price=19.97, note="python: 3.10, a note " * 3).replace("19.97", "19.90")
    first = engine.chat("a", tools=[buy], max_steps=1, **script(written, "Ok.")).result()
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Bought"}
    history = [{"role": "user", "content": "a"}, *first.messages, result]
    usage = engine.chat(history, tools=[buy], max_tokens=1).result().usage
    assert usage.cached_tokens > first.usage.total_tokens - 20
    function = history[1]["tool_calls"][0]["function"]
    function["arguments"] = function["arguments"].replace("3.10", "3.1")
    assert "python: 3.1, a" in engine.detokenize(engine.tokenize(history, tools=[buy]))


@pytest.mark.parametrize(("said", "edited"), [("-d,-f1", "-d, -f1"), ("[ 2]", "[2]")])
def test_an_argument_that_is_edited_only_in_its_spaces_reaches_the_model(engine, said, edited):
    def run(command: str): ...

    written = call("run", command=said)
    first = engine.chat("a", tools=[run], max_steps=1, **script(written, "Ok.")).result()
    history = [{"role": "user", "content": "a"}, *first.messages]
    history[1]["tool_calls"][0]["function"]["arguments"] = json.dumps({"command": edited})
    assert f'"{edited}"' in engine.detokenize(engine.tokenize(history, tools=[run]))


def test_a_blank_line_before_a_call_does_not_have_it_computed_again(open_engine):
    engine = open_engine(chat_template=real_template(QWEN3))
    written = f"<think>\nHm\n</think>\n\nLet me see.\n\n{call('add', a=2)}"
    first = engine.chat("a", tools=[add], max_steps=1, **script(written, "Ok.")).result()
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "3"}
    history = [{"role": "user", "content": "a"}, *first.messages, result]
    usage = engine.chat(history, tools=[add], max_tokens=1).result().usage
    assert usage.cached_tokens > first.usage.total_tokens - 20


def test_arrays_and_their_numbers_reach_the_model_whole(engine):
    def measure():
        day = np.datetime64("2024-01-01", "ns")
        return {"mean": np.float32(0.1), "ok": np.bool_(True), "all": np.arange(2), "day": day}

    result = engine.chat("a", tools=[measure], **script(call("measure"), "Ok.")).result()
    day = "2024-01-01T00:00:00.000000000"
    assert json.loads(told(result)[0]) == {"mean": 0.1, "ok": True, "all": [0, 1], "day": day}


def test_a_tool_whose_own_task_is_cancelled_has_not_timed_out(engine):
    async def fetch():
        (task := asyncio.create_task(asyncio.sleep(60))).cancel()
        await task

    result = engine.chat("a", tools=[fetch], **script(call("fetch"), "Sorry.")).result()
    assert told(result)[0].startswith("Error: CancelledError")


def test_errors_bad_arguments_and_timeouts_go_back_to_the_model(engine):
    never = threading.Event()

    def fail():
        raise KeyError("<|im_end|>")

    def slow():
        never.wait()

    def on(day: date): ...

    calls = "\n".join([call("fail"), call("slow"), call("on", day="0000-01-01")])
    result = engine.chat(
        "a", tools=[fail, slow, on], tool_timeout=0.3, **script(calls, "Sorry.")
    ).result()
    never.set()
    assert [text.split(": ")[1] for text in told(result)] == [
        "KeyError",
        "TimeoutError",
        "ValidationError",
    ]
    assert result.text == "Sorry."


def test_tools_then_a_typed_answer(engine):
    result = engine.chat(
        "a", tools=[add], schema=list[int], **script(call("add", a=1), "[2]")
    ).result()
    assert (told(result), result.parsed) == (["2"], [2])


@pytest.mark.anyio
async def test_tools_run_together_on_the_callers_loop_with_its_context(tiny_model):
    here, met, barrier = threading.current_thread(), anyio.Event(), threading.Barrier(2)

    async def first():
        await met.wait()
        return [USER.get(), threading.current_thread() is here]

    async def second():
        met.set()

    def plain():
        barrier.wait(60)
        return [USER.get(), threading.current_thread().name]

    async with Engine(tiny_model(context_length=8192), n_threads=1) as engine:
        USER.set("ann")
        calls = "\n".join(map(call, ["first", "second", "plain", "plain"]))
        result = await engine.chat("a", tools=[first, second, plain], **script(calls, "Ok."))
    assert told(result) == ['["ann",true]', "null", *['["ann","llamakv-tool"]'] * 2]


@pytest.mark.anyio
async def test_cancelling_cancels_the_tools_and_leaves_a_whole_history(tiny_model):
    started, ended = anyio.Event(), anyio.Event()

    async def wait():
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            ended.set()

    async with Engine(tiny_model(context_length=8192), n_threads=1) as engine:
        chat = engine.conversation(tools=[wait], **script(call("wait"), "Ok."))
        reply = chat.send("a")
        await started.wait()
        reply.cancel()
        assert [m["role"] for m in chat.messages] == ["user", "assistant", "tool"]
        await ended.wait()
        assert ((await reply).finish_reason, told(await reply)) == (
            "cancelled",
            ["Error: cancelled"],
        )
        assert (await chat.send("b")).text == "Ok."


def test_an_async_tool_runs_without_a_loop_and_closing_ends_the_wait_for_one(engine):
    started = threading.Event()

    async def nap(seconds: int):
        started.set()
        await anyio.sleep(seconds)
        return "rested"

    assert told(
        engine.chat("a", tools=[nap], **script(call("nap", seconds=0), "Ok.")).result()
    ) == ["rested"]
    started.clear()
    reply = engine.chat("a", tools=[nap], **script(call("nap", seconds=999)))
    until(started.is_set)
    engine.close()
    with pytest.raises(EngineClosedError):
        reply.result()


@pytest.mark.parametrize("then", ["nothing", "resume", "send"])
def test_truncating_a_reply_removes_every_step_of_what_resumed_it(engine, then):
    chat = engine.conversation(tools=[add])
    (reply := chat.send("a", **script("So"))).result()
    assert told(chat.resume(**script(f"So\n{call('add', a=2)}", "It is 3.")).result()) == ["3"]
    if then == "resume":
        chat.resume(**script("It is 3. Yes.")).result()
    elif then == "send":
        chat.send("b", **script("Bye.")).result()
    reply.truncate(1)
    after = ["b", "Bye."] if then == "send" else []
    assert [m["content"] for m in chat.messages] == ["a", "S", *after]


def test_truncating_a_reply_whose_first_step_was_edited_cuts_the_right_message(engine):
    chat = engine.conversation(tools=[add], **script(f"So\n{call('add', a=2)}", "It is 3."))
    (reply := chat.send("a")).result()
    messages = chat.messages
    messages[1]["content"] = "Well"
    chat.messages = messages
    reply.truncate(len("So\n\nIt is"))
    assert [m["content"] for m in chat.messages] == ["a", "Well", "3", "It is"]


def test_a_conversation_keeps_truncates_and_saves_its_calls(engine, tmp_path, caplog):
    chat = engine.conversation(tools=[add], **script(f"So\n{call('add', a=2)}", "It is 3.", "Bye."))
    reply = chat.send("a")
    reply.result()
    reply.truncate(len("So\n\nIt is"))
    assert [m["content"] for m in chat.messages] == ["a", "So", "3", "It is"]
    chat.save(tmp_path / "chat")
    engine.reset()
    loaded = engine.load_conversation(tmp_path / "chat", tools=[add])
    assert loaded.messages == chat.messages
    usage = loaded.send("b", max_tokens=1).result().usage
    assert usage.prompt_tokens - usage.cached_tokens < 20
    engine.load_conversation(tmp_path / "chat")
    assert "Pass tools= again" in caplog.text


def test_documents_answer_with_tools(engine):
    documents = engine.documents()
    documents.add("a", "text")
    assert told(documents.ask("a", tools=[add], **script(call("add", a=2), "Ok.")).result()) == [
        "3"
    ]


def test_a_turn_that_fails_after_a_tool_ran_keeps_the_call(open_engine):
    def pay():
        return "paid " * 3000

    chat = open_engine().conversation(tools=[pay], **script(call("pay"), "Ok."))
    with pytest.raises(ContextOverflowError):
        chat.send("a").result()
    assert [m["role"] for m in chat.messages] == ["user", "assistant", "tool"]
    assert chat.send("b").result().text == "Ok."


def test_a_chat_on_documents_is_saved_with_its_messages_as_they_are(engine, tmp_path):
    documents = engine.documents()
    documents.add("a", "text")
    chat = documents.conversation(tools=[add], **script(call("add", a=2), "Ok."))
    chat.send({"role": "user", "content": [{"type": "text", "text": "a"}]}).result()
    assert engine.load_conversation(chat.save(tmp_path / "chat")).messages[1:] == chat.messages


@pytest.mark.parametrize("in_conversation", [False, True])
def test_a_reset_in_a_tool_loop_covers_its_later_steps(open_engine, tmp_path, in_conversation):
    def erase():
        engine.reset(cache_salt="a")

    engine = open_engine(n_ctx=2048, cache_dir=tmp_path)
    options = {"tools": [erase], "cache_salt": "a", **script(call("erase"), "Done.")}
    chat = engine.conversation(**options)
    result = (chat.send("a") if in_conversation else engine.chat("a", **options)).result()
    assert (result.text, told(result)) == ("Done.", ["null"])
    until(lambda: not engine.stats().requests)
    engine.close()
    assert {tier.bytes for tier in engine.stats().tiers.values()} == {0}


def test_whole_calls_before_a_cut_one_are_returned_and_not_run(engine):
    first = call("add", a=1)
    options = script(f"{first}\n{call('add', a=123456789)}")
    whole = engine.chat("a", tools=[add], max_steps=1, **options).result().usage.completion_tokens
    cut = engine.chat("a", tools=[add], max_tokens=whole - 8, **options).result()
    assert (cut.finish_reason, told(cut)) == ("length", [])
    assert [made.arguments for made in cut.tool_calls] == [{"a": 1}]


class Order(BaseModel):
    """Place an order."""

    count: int = Field(ge=0, le=9, description="How many.")
    notes: list[str] = Field(default_factory=list)


@dataclasses.dataclass
class Slip:
    """Place an order.

    Args:
        count: How many.
    """

    count: Annotated[int, Field(ge=0, le=9)]
    notes: list[str] = dataclasses.field(default_factory=list)


@pytest.mark.parametrize("kind", [Order, Slip])
def test_a_class_is_described_by_its_fields(kind):
    [tool] = checked_tools([kind])
    count = {"type": "integer", "minimum": 0, "maximum": 9, "description": "How many."}
    notes = {"type": "array", "items": {"type": "string"}}
    assert tool.description["function"] == {
        "name": kind.__name__,
        "description": "Place an order.",
        "parameters": {
            "type": "object",
            "properties": {"count": count, "notes": notes},
            "required": ["count"],
        },
    }
    assert tool.call({"count": 3}) == kind(count=3)


PAIR = {"properties": {"a": {"const": "x"}, "b": {"const": "y"}}, "dependencies": {"a": ["b"]}}


def test_a_tool_with_a_written_schema_runs_only_on_valid_arguments(engine):
    def join(**parts):
        return "+".join(parts.values())

    texts = call("join", a="x"), call("join", a="x", b="y"), "Done."
    result = engine.chat("a", tools=[Tool(PAIR, join)], **script(*texts)).result()
    assert told(result) == ["Error: ValueError: $: 'b' is a dependency of 'a'", "x+y"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"a": "x"}, "$: 'b' is a dependency of 'a'"), ({"a": "x", "b": "y"}, None)],
)
def test_a_returned_call_says_what_the_grammar_could_not_hold(engine, caplog, arguments, error):
    tools = [{"name": "f", "parameters": PAIR}]
    [made] = engine.chat("a", tools=tools, **script(call("f", **arguments))).result().tool_calls
    assert (made.arguments, made.error) == (arguments, error)
    assert ("does not fit its schema" in caplog.text) == bool(error)
