"""A valid call passes the grammar and reads back equal, and what the grammar allows is valid."""

import functools
import json
import random

import numpy as np
import pytest

from llamakv import Reasoning, ToolCall, ToolCallDelta
from llamakv.core.options import check_options, combine
from llamakv.output.writing import write_calls
from tests.fuzz.generated import SCALE
from tests.output.arrival import CLOSING, KINDS, Subject, check, sources
from tests.output.templates import model

JSON, XML, GLM, *_, GEMMA, PYTHON = KINDS
STRING = {"type": "string"}
TOOLS = [{"name": "f", "parameters": {"properties": {"a": STRING, "n": {"type": "integer"}}}}]
all_sources = functools.cache(sources)


def calling(name, *arguments):
    calls = [{"function": {"name": "f", "arguments": given}} for given in arguments]
    return write_calls(model(name, True).form, calls)


def allows(subject, text):
    tokens = subject.model.compiler.tokens(text.lstrip())
    return subject.matcher.validate_tokens(tokens) == len(tokens)


@pytest.mark.parametrize("source", ["generated", "suite", "bfcl"])
@pytest.mark.parametrize("name", KINDS)
def test_valid_calls_arrive_and_those_that_arrive_are_valid(name, source):
    tools = random.Random(name).sample(all_sources(300)[source], min(12 * SCALE, 300))
    outcomes = check(name, tools, 1)
    assert min(outcomes["equal"], outcomes["valid"]) >= len(tools) // 2, outcomes


@pytest.mark.parametrize("name", KINDS)
def test_many_keys_come_in_any_order_and_each_once(name):
    keys = [f"k{n}" for n in range(70)]
    inner = {"type": "object", "properties": dict.fromkeys(keys, STRING), "required": keys[:9]}
    subject = Subject(name, {**inner, "properties": {**inner["properties"], "k0": inner}})
    given = dict.fromkeys(random.Random(0).sample(keys, 70), "x")
    assert subject.check_arrival(given | {"k0": given}) == "equal"
    text = calling(name, given | {"k0": given})
    assert not allows(subject, text.replace("k11", "k12"))
    del given["k3"]
    assert not allows(subject, calling(name, given | {"k0": given | {"k3": "x"}}))


def test_a_key_may_match_two_patterns_and_patterns_that_are_apart_are_enforced():
    shared = Subject(JSON, {"patternProperties": {"a": {"type": "integer"}, "b": {"maximum": 9}}})
    assert shared.check_arrival({"ab": 1}) == "equal"
    with pytest.raises(ValueError, match="maximum"):
        shared.tool.schema.check({"ab": 10})
    apart = Subject(JSON, {"patternProperties": {"^x-n": {"type": "integer"}, "^x-s": STRING}})
    assert apart.check_arrival({"x-n1": 1, "x-s1": "a"}) == "equal"
    assert not allows(apart, calling(JSON, {"x-n1": "a"}))


def test_required_keys_beyond_those_that_are_tracked_are_still_required():
    keys = [f"k{n}" for n in range(60)]
    subject = Subject(JSON, {"properties": dict.fromkeys(keys, STRING), "required": keys})
    assert subject.check_arrival(dict.fromkeys(keys[51::-1] + keys[52:], "x")) == "equal"
    assert not allows(subject, calling(JSON, dict.fromkeys(keys[:-1], "x")))


@pytest.mark.parametrize("name", KINDS)
def test_a_union_at_the_root_decides_a_type_by_the_keys_before_it(name):
    branches = [
        {"properties": {"kind": {"const": kind}, "v": {"type": kind}}, "required": ["kind", "v"]}
        for kind in ("string", "integer")
    ]
    subject = Subject(name, {"anyOf": branches})
    for arguments in ({"kind": "string", "v": "12"}, {"kind": "integer", "v": 12}):
        assert subject.check_arrival(arguments) == "equal"
    assert not allows(subject, calling(name, {"kind": "integer", "v": "x"}))


@pytest.mark.parametrize("name", KINDS)
def test_a_string_with_a_least_length_neither_counts_its_end_nor_hides_null(name):
    subject = Subject(name, {"properties": {"a": {"type": ["string", "null"], "minLength": 5}}})
    assert [subject.check_arrival({"a": value}) for value in ("abcde", None)] == ["equal"] * 2
    assert not allows(subject, calling(name, {"a": ""}))


@pytest.mark.parametrize("name", KINDS)
def test_a_string_with_a_long_limit_is_held_to_it_at_every_step(name):
    limited = {"type": ["string", "null"], "minLength": 5, "maxLength": 4000}
    subject = Subject(name, {"properties": {"a": limited}})
    for value in ("<b>x<", "<b>ab\n" * 50, None):
        assert subject.check_arrival({"a": value}) == "equal"
    assert not any(allows(subject, calling(name, {"a": a})) for a in ("", "abcd", "a" * 4001))
    said = subject.model.say(calling(name, {"a": "a<b " * 20}), tools=[subject.tool])
    assert said.calls()[0].arguments == {"a": "a<b " * 20}


def test_a_bare_string_holds_its_closing_tag_within_a_line_and_may_lack_its_own():
    subject = Subject(XML, TOOLS[0]["parameters"])
    assert subject.check_arrival({"a": 'text.split("</parameter>")', "n": 1}) == "equal"
    text = calling(XML, {"a": "x", "n": 1}).replace("\n</parameter>", "", 1)
    assert model(XML, True).say(text, tools=TOOLS).calls()[0].arguments == {"a": "x", "n": 1}
    assert not allows(subject, text.replace("1", "one"))


@pytest.mark.parametrize("name", KINDS)
def test_arguments_stream_as_json_while_they_are_written(name):
    given = [{"a": 'line\n"é🦙" \\' * 5, "n": 12}, {}]
    events = model(name, True).say(calling(name, *given), tools=TOOLS).events
    calls = [event for event in events if isinstance(event, ToolCall)]
    assert [call.arguments for call in calls] == given
    for call in calls:
        deltas = [e for e in events if isinstance(e, ToolCallDelta) and e.index == call.index]
        assert {(delta.id, delta.name) for delta in deltas} == {(call.id, "f")}
        assert "".join(d.arguments for d in deltas) == call.to_openai()["function"]["arguments"]
        assert max(len(delta.arguments) for delta in deltas) < 12


def test_a_string_that_could_have_been_null_streams_too_and_a_cut_call_has_only_deltas():
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": ["string", "null"]}}}}]
    text = calling(XML, {"a": "null and void"}).partition("id")[0]
    feed = model(XML, True).say(text, cut=True, tools=tools)
    deltas = [event.arguments for event in feed.events if isinstance(event, ToolCallDelta)]
    assert ("".join(deltas), feed.calls(), feed.text()) == ('{"a": "null and vo', [], "")


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("name", [JSON, XML, GLM])
@pytest.mark.parametrize("text", ["Write `<tool_call>` first.", "The <tool_call> tag opens one."])
def test_an_answer_that_quotes_a_tag_stays_text(name, tags, text):
    said = model(name, tags).say("</think>" * (name == GLM) + text, tools=TOOLS)
    assert (said.text(), said.calls()) == (text, [])


def test_a_model_that_may_not_call_cannot_begin_to():
    said = model(JSON, True).say(calling(JSON, {"n": 1}), tools=TOOLS, tool_choice="none")
    assert not said.calls()
    assert not any(isinstance(event, ToolCallDelta) for event in said.events)


def test_continued_reasoning_keeps_its_first_space():
    history = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "reasoning_content": "It"},
    ]
    said, _ = model(JSON, True).force(" is two</think>2", history, continue_final_message=True)
    assert (said.text(Reasoning), said.text()) == (" is two", "2")


def test_a_template_that_lists_tools_but_writes_no_calls_gets_them_in_its_models_format():
    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps({"a": "Oslo"})}}
    history = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "snow"},
    ]
    text = model("LFM2.5-Instruct", True).render(history, tools=TOOLS)
    assert text.count('"name": "f"') == 1
    assert '<|tool_call_start|>[f(a="Oslo")]<|tool_call_end|><|im_end|>\n<|im_start|>tool\n' in text


@pytest.mark.parametrize("name", [JSON, XML, GEMMA])
def test_a_value_of_an_enum_arrives_after_the_lookahead(name):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"enum": ["km", "mi"]}}}}]
    said = model(name, True).say(calling(name, {"a": "mi"}), tools=tools)
    assert said.calls()[0].arguments == {"a": "mi"}


def test_null_arrives_as_gemmas_template_writes_it():
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": ["integer", "null"]}}}}]
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    message["tool_calls"][0]["function"]["arguments"] = {"a": None}
    gemma = model(GEMMA, True)
    said = gemma.say(gemma.reply_of(message, tools=tools), tools=tools)
    assert said.calls()[0].arguments == {"a": None}


@pytest.mark.parametrize("source", ["generated", "bfcl"])
def test_a_typed_answer_that_chance_writes_is_valid(source):
    speaker, rng, whole = model(JSON, False), np.random.default_rng(0), 0
    closing = np.zeros(speaker.vocabulary.size, np.float32)
    closing[:256] = np.log(CLOSING)
    for schema, _ in random.Random(0).sample(all_sources(300)[source], 30):
        options = {"schema": schema, "thinking": False}
        feed, outcome = speaker.generate(
            lambda _: closing + rng.gumbel(size=len(closing)).astype(np.float32), **options
        )
        if outcome == "stop":
            combine(check_options(options)).schema.check(json.loads(feed.text()))
            whole += 1
    assert whole > 20
