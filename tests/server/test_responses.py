"""Responses, through OpenAI's own client."""

import json
import re

import openai
import pytest

from tests.server.serving import CITY, HELLO, call, events

TOOLS = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]


@pytest.fixture
def create(client):
    return lambda **fields: client.responses.create(model="tiny", **fields)


def test_events_are_numbered_and_add_up_to_the_response(client, script):
    script.say(f"<think>Hmm.</think>Wait.\n{call('Oslo')}\n{call('Rome')}")
    with client.responses.stream(model="tiny", input="Hello", tools=TOOLS) as stream:
        seen, final = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert (seen[0].type, seen[-1].type) == ("response.created", "response.completed")
    assert [i.type for i in final.output] == ["reasoning", "message", *["function_call"] * 2]
    deltas = [event.delta for event in seen if event.type == "response.output_text.delta"]
    assert "".join(deltas) == final.output_text == "Wait."
    assert final.output[0].content[0].text == "Hmm."
    assert final.output[3].arguments == '{"city": "Rome"}'


def test_a_previous_response_is_the_same_history_as_its_items(create, script):
    script.say(f"<think>Hmm.</think>{call('Oslo')}")
    first = create(input="Weather?", instructions="Be brief.", tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Sun"}
    script.say("Sunny.")
    fields = {"instructions": "Be brief.", "tools": TOOLS}
    chained = create(previous_response_id=first.id, input=[result], **fields)
    assert chained.output_text == "Sunny."
    assert chained.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    items = [{"role": "user", "content": "Weather?"}, *first.output, result]
    spelled = create(input=items, **fields).usage
    assert spelled.input_tokens == chained.usage.input_tokens
    assert spelled.input_tokens_details.cached_tokens == spelled.input_tokens - 1


def test_a_response_is_stored_unless_declined_or_deleted(client, create):
    kept = create(input="Hello", max_output_tokens=1, extra_body={"ignore_eos": True})
    assert (kept.status, kept.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert client.responses.retrieve(kept.id) == kept
    client.responses.delete(kept.id)
    for gone in kept, create(input="Hello", max_output_tokens=1, store=False):
        with pytest.raises(openai.NotFoundError, match=gone.id):
            create(input="More", previous_response_id=gone.id)


def test_a_format_and_logprobs_are_honoured(create):
    form = {"type": "json_schema", "name": "x", "schema": {"enum": ["yes"]}}
    fields = {"include": ["message.output_text.logprobs"], "reasoning": {"effort": "none"}}
    reply = create(input="Hello", text={"format": form}, **fields)
    assert reply.output_text == '"yes"'
    assert len(reply.output[0].content[0].logprobs) == reply.usage.output_tokens


def test_automatic_truncation_drops_old_turns(create):
    turns = [{"role": role, "content": "x" * 40} for role in ["user", "assistant"] * 3 + ["user"]]
    fields = {"input": turns, "max_output_tokens": 1, "extra_body": {"max_context": 200}}
    with pytest.raises(openai.BadRequestError, match="max_context is 200"):
        create(**fields)
    assert create(truncation="auto", **fields).usage.output_tokens == 1


def test_a_failure_in_mid_stream_is_an_event_that_the_client_raises(create, http, script):
    script.fail_after(2)
    body = {"input": "Hello", "stream": True, "ignore_eos": True}
    *_, failed, error = events(http.post("/v1/responses", json=body))
    assert (failed["response"]["status"], error["type"]) == ("failed", "error")
    stream = create(input="Hello", stream=True)
    with pytest.raises(openai.APIError, match="RuntimeError"):
        list(stream)


def said_call(name, arguments):
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


def test_custom_and_namespaced_calls_come_in_their_own_shapes_and_go_round(client, script):
    patch = '+ "é"\n- 🦙'
    grouped = {"type": "namespace", "name": "sky", "description": "Outdoors.", "tools": TOOLS}
    fields = {"model": "tiny", "tools": [{"type": "custom", "name": "patch"}, grouped]}
    script.say(f"{said_call('patch', {'input': patch})}\n{said_call('sky.weather', {'city': 'X'})}")
    with client.responses.stream(input=HELLO, **fields) as stream:
        pieces = [e.delta for e in stream if e.type == "response.custom_tool_call_input.delta"]
        streamed = stream.get_final_response()
    first = client.responses.create(input=HELLO, **fields)
    for custom, named in streamed.output, first.output:
        assert (custom.type, custom.name) == ("custom_tool_call", "patch")
        assert custom.input == "".join(pieces) == patch
        assert (named.type, named.namespace, named.name) == ("function_call", "sky", "weather")

    results = [
        {"type": f"{c.type}_output", "call_id": c.call_id, "output": "1"} for c in first.output
    ]
    script.say("Done.")
    second = client.responses.create(input=[*HELLO, *first.output, *results], **fields)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_custom_tools_regular_expression_is_enforced(create):
    form = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}|none"}
    tools = [{"type": "custom", "name": "dial", "format": form}]
    fields = {"tool_choice": {"type": "custom", "name": "dial"}, "reasoning": {"effort": "none"}}
    (called,) = create(input="Hi", tools=tools, parallel_tool_calls=False, **fields).output
    assert re.fullmatch("[0-9]{3}|none", called.input)


def test_references_are_the_items_that_they_name_and_are_counted_so(client, create, script):
    script.say(f"<think>Hmm.</think>Wait.\n{call('Oslo')}")
    first = create(input=HELLO, tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Sun"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    del references[0]["type"]
    script.say("Sunny.")
    spelled = create(input=[*HELLO, *first.output, result], tools=TOOLS).usage
    fields = {"input": [*HELLO, *references, result], "tools": TOOLS}
    assert create(**fields).usage.input_tokens_details.cached_tokens == spelled.input_tokens - 1
    assert client.responses.input_tokens.count(**fields).input_tokens == spelled.input_tokens
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="Set store to false"):
        create(**fields)
