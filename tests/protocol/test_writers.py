"""Events become each protocol's stream, also those that a model can hardly be made to give."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakv import Text, ToolCall, ToolCallDelta
from llamakv.protocol.responses_tools import CustomInput
from tests.protocol.test_requests import read

CUT = [ToolCallDelta("a", "f", '{"x"', 0), Text("Sorry."), ToolCall("b", "f", {"x": 1}, 1)]


def written(api, events):
    _, writer, _ = read(api, stream=True)
    text = "".join(writer.event(0, event) for event in events)
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: ")]


def test_a_cut_call_closes_its_block_and_one_with_no_deltas_is_sent_whole():
    seen = [
        (e["type"].removeprefix("content_block_"), e["index"]) for e in written("messages", CUT)
    ]
    assert seen == [(kind, n) for n in range(3) for kind in ("start", "delta", "stop")]


def test_a_cut_call_is_an_incomplete_item():
    done = [e["item"] for e in written("responses", CUT) if e["type"].endswith("item.done")]
    assert [(item["status"], item.get("arguments")) for item in done] == [
        ("incomplete", '{"x"'),
        ("completed", None),
        ("completed", '{"x": 1}'),
    ]


def test_a_streamed_call_gives_its_id_and_name_once():
    pieces = [ToolCallDelta("a", "f", text, 0) for text in ("", '{"x"', ": 1}")]
    chunks = written("chat", [*pieces, ToolCall("a", "f", {"x": 1})])
    assert [chunk["choices"][0]["delta"]["tool_calls"] for chunk in chunks] == [
        [{"index": 0, "id": "a", "type": "function", "function": {"name": "f", "arguments": ""}}],
        [{"index": 0, "function": {"arguments": '{"x"'}}],
        [{"index": 0, "function": {"arguments": ": 1}"}}],
    ]


@pytest.mark.parametrize("ascii_only", [False, True])
@given(st.text(st.sampled_from('a"\\\nu/é🦙\x01 }')), st.integers(1, 7))
def test_a_custom_tools_input_arrives_in_whole_characters(ascii_only, text, size):
    arguments = json.dumps({"input": text}, ensure_ascii=ascii_only)
    reader = CustomInput()
    pieces = [reader.push(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert "".join(pieces) == text
