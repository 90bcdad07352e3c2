"""Responses, through OpenAI's own client."""

import openai
import pytest

from tests.server.serving import CITY, call, events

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
