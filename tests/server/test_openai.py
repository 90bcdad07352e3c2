"""Chat and text completions, through OpenAI's own client."""

import json

import openai
import pytest

from tests.server.serving import CITY, HELLO, call

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
ENDLESS = {"ignore_eos": True}
LEGACY = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def chat(client):
    return lambda messages=HELLO, **fields: client.chat.completions.create(
        model="tiny", messages=messages, **fields
    )


def test_a_reply_is_the_engines_own_and_its_prompt_is_reused(chat, served):
    messages = [{"role": "user", "content": "Tell me about the moons of Mars."}]
    first, second = (chat(messages, max_tokens=8, temperature=0) for _ in range(2))
    own = served.chat(messages, max_tokens=8, temperature=0).result()
    assert second.choices[0].message.content == own.text
    assert (first.model, first.usage.total_tokens) == ("tiny", own.usage.total_tokens)
    assert second.usage.prompt_tokens_details.cached_tokens == own.usage.prompt_tokens - 1


def test_a_stream_ends_with_usage_only_if_asked(chat, script):
    script.say("🦙 says\u2028hi")
    *chunks, last = chat(stream=True, max_tokens=None, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == "🦙 says\u2028hi"
    assert [c.choices[0].finish_reason for c in chunks[-2:]] == [None, "stop"]
    assert last.choices == []
    assert last.usage.prompt_tokens_details.cached_tokens is not None
    assert all(chunk.choices and not chunk.usage for chunk in chat(stream=True))


def test_max_completion_tokens_wins_and_stop_cuts(chat, script):
    reply = chat(max_completion_tokens=3, max_tokens=9, extra_body=ENDLESS)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")
    script.say("one two three")
    assert chat(stop="o thr").choices[0].message.content == "one tw"


def test_choices_differ_and_a_seed_repeats_them_streamed_or_not(chat):
    fields = {"n": 3, "seed": 5, "max_tokens": 8, "temperature": 2, "extra_body": ENDLESS}
    whole, texts = chat(**fields), ["", "", ""]
    for chunk in chat(stream=True, **fields):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert texts == [choice.message.content for choice in whole.choices]
    assert (len(set(texts)), whole.usage.completion_tokens) == (3, 24)


def test_logprobs_have_each_tokens_bytes(chat, script):
    script.say("é")
    fields = {"logprobs": True, "top_logprobs": 2, "max_tokens": 2}
    whole = chat(**fields).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in chat(stream=True, **fields)]
    for entries in whole, [entry for part in chunks if part for entry in part.content]:
        assert [(e.bytes, len(e.top_logprobs)) for e in entries] == [([0xC3], 2), ([0xA9], 2)]


def test_two_streamed_calls_and_their_results_go_round(client, chat, script):
    script.say(f"{call('Oslo')}\n{call('Köln')}")
    with client.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS) as stream:
        (choice,) = stream.get_final_completion().choices
    calls = choice.message.tool_calls
    assert [json.loads(c.function.arguments)["city"] for c in calls] == ["Oslo", "Köln"]
    assert ([c.index for c in calls], len({c.id for c in calls})) == ([0, 1], 2)
    assert choice.finish_reason == "tool_calls"

    first = chat(tools=TOOLS)
    message = first.choices[0].message
    assert message.content is None
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Sun"} for c in message.tool_calls]
    script.say("Sunny.")
    second = chat([*HELLO, message.model_dump(), *results], tools=TOOLS)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_reasoning_comes_apart_from_the_text(chat, script):
    script.say("<think>Hmm.</think>Yes.")
    reply = chat(reasoning_effort="low")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Hmm.", "Yes.")
    assert reply.usage.completion_tokens_details.reasoning_tokens > 0
    deltas = [chunk.choices[0].delta for chunk in chat(stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hmm."


def test_a_schema_is_kept_and_a_cut_one_is_an_ordinary_reply(chat):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    described = {"name": "x", "schema": schema | {"additionalProperties": False}}
    form = {"type": "json_schema", "json_schema": described}
    whole = chat(response_format=form, reasoning_effort="none")
    assert json.loads(whole.choices[0].message.content).keys() == {"ok"}
    assert chat(response_format=form, max_tokens=2).choices[0].finish_reason == "length"
    *_, last = chat(response_format={"type": "json_object"}, max_tokens=1, stream=True)
    assert last.choices[0].finish_reason == "length"


def test_a_changing_billing_line_does_not_defeat_the_cache(chat):
    for stamp in ("1f", "e2"):
        system = f"x-anthropic-billing-header: cc_version=2; cch={stamp};\nBe brief."
        usage = chat([{"role": "system", "content": system}, *HELLO], max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


@LEGACY
def test_completions_take_and_give_token_ids(client, served):
    ids = served.tokenize("Once upon")
    own = served.complete(ids, max_tokens=4, temperature=0, **ENDLESS).result()
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True, **ENDLESS}
    fields = {"model": "tiny", "max_tokens": 4, "temperature": 0, "extra_body": extra}
    reply = client.completions.create(prompt=["Once upon", ids], logprobs=2, **fields)
    assert reply.usage.prompt_tokens == 2 * len(ids)
    for choice in reply.choices:
        assert (choice.text, choice.token_ids) == (own.text, own.token_ids)
        assert choice.prompt_token_ids == ids
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in own.token_ids]
        assert [len(top) for top in choice.logprobs.top_logprobs] == [2] * 4


@LEGACY
@pytest.mark.parametrize("with_ids", [False, True])
def test_a_completion_streams(client, served, with_ids):
    # OpenAI's type has no null for finish_reason, though its own chunks do.
    lax = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    own = served.complete("Once", max_tokens=6, temperature=0, **ENDLESS).result()
    extra = {"return_token_ids": with_ids, **ENDLESS}
    stream = lax.completions.create(
        model="tiny", prompt="Once", max_tokens=6, temperature=0, stream=True, extra_body=extra
    )
    choices = [chunk.choices[0] for chunk in stream]
    assert ("".join(c.text for c in choices), choices[-1].finish_reason) == (own.text, "length")
    assert [t for c in choices for t in getattr(c, "token_ids", [])] == own.token_ids * with_ids


def test_errors_have_openais_shape_also_in_mid_stream(chat, script):
    with pytest.raises(openai.BadRequestError) as refused:
        chat([{"role": "user", "content": "x" * 3000}], stream=True)
    assert refused.value.code == "context_length_exceeded"
    script.fail_after(3)
    stream = chat(stream=True, extra_body=ENDLESS)
    with pytest.raises(openai.APIError, match="RuntimeError") as failed:
        list(stream)
    assert "private" not in str(failed.value)


def test_only_the_served_model_is_listed_and_it_needs_no_name(client, http):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny.gguf").id == "tiny"
    assert http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1}).is_success
