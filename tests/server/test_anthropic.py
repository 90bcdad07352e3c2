"""Messages, through Anthropic's own client."""

import anthropic
import pytest

from tests.protocol.test_requests import job_of
from tests.server.serving import CITY, HELLO, call

TOOLS = [{"name": "weather", "description": "Today's weather.", "input_schema": CITY}]
THINKING = {"type": "enabled", "budget_tokens": 100}


@pytest.fixture
def create(claude):
    usual = {"model": "tiny", "messages": HELLO, "max_tokens": 200}
    return lambda **fields: claude.messages.create(**usual | fields)


def test_blocks_are_the_same_streamed_and_whole_and_go_round(claude, create, script):
    script.say(f"<think>Hmm.</think>Wait.\n{call('Oslo')}\n{call('Rome')}")
    fields = {"tools": TOOLS, "thinking": THINKING}
    with claude.messages.stream(model="tiny", messages=HELLO, max_tokens=200, **fields) as stream:
        streamed = stream.get_final_message()
    whole = create(**fields)
    for message in streamed, whole:
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Hmm.", "Wait.", "tool_use")
        assert [each.input for each in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    prompt = streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens
    assert (
        claude.messages.count_tokens(model="tiny", messages=HELLO, **fields).input_tokens == prompt
    )

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Sun"} for c in calls]
    turns = [{"role": "assistant", "content": whole.content}, {"role": "user", "content": results}]
    script.say("Sunny.")
    answer = create(messages=[*HELLO, *turns], **fields)
    assert (answer.content[0].text, answer.stop_reason) == ("Sunny.", "end_turn")
    assert answer.usage.cache_read_input_tokens >= prompt


def test_the_stop_reason_says_which_limit_was_met(create, script):
    script.say("one two three")
    stopped = create(stop_sequences=["four", " two"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " two")
    assert create(max_tokens=1).stop_reason == "max_tokens"


def test_a_last_assistant_message_is_continued(claude):
    def count(messages):
        return claude.messages.count_tokens(model="tiny", messages=messages).input_tokens

    assert count([*HELLO, {"role": "assistant", "content": "{"}]) == count(HELLO) + 1


def test_a_changing_billing_block_does_not_defeat_the_cache(create):
    for stamp in ("1f", "e2"):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: v=2; cch={stamp};"}
        rules = {"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}}
        usage = create(system=[billing, rules], max_tokens=1, metadata={"user_id": "u"}).usage
    assert usage.input_tokens == 1


def test_errors_have_anthropics_shape_also_in_mid_stream(claude, create, script):
    assert [model.id for model in claude.models.list()] == ["tiny"]
    with pytest.raises(anthropic.NotFoundError) as missing:
        claude.post("/v1/messages/batches", cast_to=object)
    assert missing.value.body["error"]["type"] == "not_found_error"
    assert missing.value.request_id == missing.value.body["request_id"]
    script.fail_after(2)
    stream = create(stream=True, extra_body={"ignore_eos": True})
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(stream)


def test_thinking_that_is_not_shown_comes_back_in_its_signature(claude, create, script):
    script.say(f"<think>Hmm, é.</think>{call('Oslo')}")
    fields = {"tools": TOOLS, "thinking": THINKING | {"display": "omitted"}}
    with claude.messages.stream(model="tiny", messages=HELLO, max_tokens=200, **fields) as stream:
        streamed = stream.get_final_message().content[0]
    whole = create(**fields).content[0]
    assert (streamed.thinking, whole.thinking, streamed.signature) == ("", "", whole.signature)
    turn = {"role": "assistant", "content": [whole.to_dict()]}
    assert job_of("messages", messages=[turn]).prompts[0][0]["reasoning_content"] == "Hmm, é."


def test_a_tool_that_is_loaded_in_mid_run_can_be_called_and_costs_no_cache(create, script):
    search = {"name": "search", "input_schema": {"type": "object"}}
    script.say('<tool_call>\n{"name": "search", "arguments": {}}\n</tool_call>')
    first = create(tools=[search])
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": found}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    script.say(call("Oslo"))
    second = create(messages=HELLO + turns, tools=[search, TOOLS[0] | {"defer_loading": True}])
    assert (second.content[0].name, second.content[0].input) == ("weather", {"city": "Oslo"})
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= prompt
