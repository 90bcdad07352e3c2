"""Histories as other providers and frameworks leave them reach the engine whole."""

import pytest

from llamakv.prompt.messages import normalize
from tests.output.templates import model
from tests.protocol.test_requests import HELLO, job_of, status_of


def seen(api, **fields):
    return normalize(job_of(api, **fields).prompts[0], None)


def reply_in_chat(**reply):
    return seen("chat", messages=[*HELLO, {"role": "assistant", **reply}])[1]


def test_a_replys_parts_become_its_text_and_its_reasoning():
    parts = [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "redacted_thinking", "data": "AAAA"},
        {"type": "output_text", "text": "Well."},
        {"type": "refusal", "refusal": "No."},
    ]
    reply = reply_in_chat(content=parts)
    assert (reply["reasoning_content"], reply["content"]) == ("Hm.", "Well.\nNo.")


@pytest.mark.parametrize(
    "call",
    [
        {"id": None, "type": None, "function": {"name": "f", "arguments": '{"input": "x"}'}},
        {"id": "c", "type": "custom", "custom": {"name": "f", "input": "x"}},
    ],
)
def test_a_call_may_have_nulls_or_be_a_custom_tools(call):
    (read,) = reply_in_chat(tool_calls=[call])["tool_calls"]
    assert read["function"] == {"name": "f", "arguments": {"input": "x"}}


def test_an_empty_list_of_functions_is_none():
    assert job_of("chat", functions=[]) == job_of("chat")


@pytest.mark.parametrize("content", ["Bees fly.", [{"type": "text", "text": "Bees fly."}]])
def test_a_document_may_be_given_as_content(content):
    block = {"type": "document", "title": "Bees", "source": {"type": "content", "content": content}}
    (message,) = seen("messages", messages=[{"role": "user", "content": [block]}])
    assert message["content"] == "Bees\nBees fly."


def test_a_reply_and_a_tools_output_may_be_null():
    items = [
        {"role": "assistant", "content": None},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": None},
    ]
    _, reply, result = seen("responses", input=[*HELLO, *items])
    assert (reply["tool_calls"][0]["id"], result["tool_call_id"]) == ("c", "c")
    assert reply["content"] == result["content"] == ""


@pytest.mark.parametrize("reply", [{"content": ""}, {"content": None, "reasoning_content": "Hm"}])
def test_a_reply_without_text_does_not_end_a_chat(reply):
    messages = [*HELLO, {"role": "assistant", **reply}, {"role": "user", "content": "Go on."}]
    prompt = model("mistralai-Ministral-3-14B-Reasoning-2512", True).render(messages)
    assert prompt.index("Hello") < prompt.index("Go on.")


def test_a_whole_number_may_be_written_with_a_point():
    assert repr(job_of("chat", top_k=40.0).options) == "{'top_k': 40}"
    assert status_of("chat", top_k=40.5) == 400
