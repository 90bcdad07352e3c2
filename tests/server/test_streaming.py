"""What a stream says while a prompt is read, and while a call is written."""

import itertools
import json

import pytest

from llamakv.server import streaming
from tests.engines import held, until
from tests.server.serving import CITY, HELLO, call, events, requests_of

LONG = "Llanfairpwllgwyngyll"
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO},
}


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.001)
    monkeypatch.setattr(streaming, "TICK_SECONDS", 0.001)


def first_events(http, served, path, **fields):
    """Four of a request that cannot start."""
    body = BODIES[path] | {"stream": True} | fields
    with held(served), http.stream("POST", path, json=body) as response:
        data = (line[6:] for line in response.iter_lines() if line.startswith("data: "))
        seen = [json.loads(text) for text in itertools.islice(data, 4)]
    until(lambda: not requests_of(served))
    return seen


def test_a_silent_stream_gets_its_protocols_own_event(http, served, hurried):
    chat, text, response, message = (first_events(http, served, path) for path in BODIES)
    assert chat[-1]["choices"] == [{"index": 0, "delta": {}, "finish_reason": None}]
    assert text[-1]["choices"][0]["text"] == ""
    assert (response[-1]["type"], response[-1]["sequence_number"]) == ("response.in_progress", 3)
    assert [event["type"] for event in message] == ["message_start", "ping", "ping", "ping"]
    assert message[0]["message"]["usage"]["input_tokens"] == len(served.tokenize(HELLO))


def test_the_providers_clients_read_past_keep_alives(client, claude, script, served, hurried):
    script.say("Hi.")
    fields = {"model": "tiny", "max_tokens": 9, "messages": HELLO}
    with held(served), client.responses.stream(model="tiny", input="Hello") as stream:
        assert [next(stream).type for _ in range(4)][1:] == ["response.in_progress"] * 3
    with client.chat.completions.stream(**fields) as stream:
        assert stream.get_final_completion().choices[0].message.content == "Hi."
    with client.responses.stream(model="tiny", input="Hello") as stream:
        assert stream.get_final_response().output_text == "Hi."
    with claude.messages.stream(**fields) as stream:
        assert stream.get_final_text() == "Hi."


@pytest.mark.parametrize("path", list(BODIES)[:3])
def test_progress_is_sent_if_asked_for_and_ends_with_the_whole_prompt(http, served, hurried, path):
    waiting = first_events(http, served, path, return_progress=True)[-1]["prompt_progress"]
    assert waiting["total"] > waiting["processed"] == 0
    body = BODIES[path] | {"stream": True, "n_predict": 2}
    assert "prompt_progress" not in http.post(path, json=body).text
    seen = events(http.post(path, json=body | {"return_progress": True}))
    last = [event["prompt_progress"] for event in seen if "prompt_progress" in event][-1]
    assert last["processed"] == last["total"] == last["cache"] + 1 == waiting["total"]


@pytest.mark.parametrize("max_tokens", [1, 40])
def test_message_start_has_the_prompts_tokens_and_the_cached_ones(http, monkeypatch, max_tokens):
    monkeypatch.setattr(streaming, "TICK_SECONDS", 60)
    messages = [{"role": "user", "content": f"Count to {max_tokens}."}]
    body = {"messages": messages, "stream": True, "max_tokens": max_tokens, "ignore_eos": True}
    for _ in range(2):
        start, *_, last, _ = events(http.post("/v1/messages", json=body))
        assert start["message"]["usage"] == last["usage"] | {"output_tokens": 0}
    assert start["message"]["usage"]["input_tokens"] == 1


def assert_streamed(pieces):
    assert json.loads("".join(pieces)) == {"city": LONG}
    assert max(map(len, pieces)) < len(LONG)


def test_a_calls_arguments_come_as_they_are_written(client, claude, script):
    script.say(call(LONG))
    function = {"name": "weather", "parameters": CITY}
    tools = [{"type": "function", "function": function}]
    chunks = client.chat.completions.create(model="tiny", messages=HELLO, tools=tools, stream=True)
    deltas = [each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert_streamed([delta.function.arguments for delta in deltas])

    tools = [{"type": "function", "strict": False, **function}]
    seen = list(client.responses.create(model="tiny", input="Hello", tools=tools, stream=True))
    pieces = [e.delta for e in seen if e.type == "response.function_call_arguments.delta"]
    assert_streamed(pieces)
    assert seen[-1].response.output[0].arguments == "".join(pieces)

    fields = {"messages": HELLO, "tools": [{"name": "weather", "input_schema": CITY}]}
    with claude.messages.stream(model="tiny", max_tokens=200, **fields) as stream:
        assert_streamed([event.partial_json for event in stream if event.type == "input_json"])
        assert stream.get_final_message().content[0].input == {"city": LONG}
