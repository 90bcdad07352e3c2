"""Requests become jobs. Each field is honoured, harmless or refused."""

import json
from typing import get_type_hints

import pytest
from anthropic.types.message_create_params import MessageCreateParamsBase
from hypothesis import given
from hypothesis import strategies as st
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from llamakv.protocol.chat import read_chat
from llamakv.protocol.completions import read_completion
from llamakv.protocol.failures import WireError
from llamakv.protocol.fields import Fields, parse_json
from llamakv.protocol.messages import read_messages
from llamakv.protocol.responses import read_response
from llamakv.protocol.stored import StoredResponses, item_id

HELLO = [{"role": "user", "content": "Hello"}]
READERS = {
    "chat": (read_chat, {"messages": HELLO}, chat_params.CompletionCreateParamsBase),
    "text": (read_completion, {"prompt": "x"}, completion_params.CompletionCreateParamsBase),
    "messages": (read_messages, {"messages": HELLO}, MessageCreateParamsBase),
    "responses": (
        lambda body, model: read_response(body, model, StoredResponses(0)),
        {"input": "x"},
        ResponseCreateParamsBase,
    ),
}


def read(api, **fields):
    reader, usual, _ = READERS[api]
    body = Fields(usual | fields)
    return *reader(body, "m"), body


def job_of(api, **fields):
    job, _, body = read(api, **fields)
    body.refuse_ignored()
    return job


def status_of(api, **fields):
    try:
        job_of(api, **fields)
    except WireError as error:
        return error.status
    return 200


@pytest.mark.parametrize("api", READERS)
def test_no_field_of_the_providers_specification_is_unknown(api):
    names = get_type_hints(READERS[api][2]).keys() - {"model"}
    assert [name for name in names if status_of(api, **{name: {}}) == 422] == []


@pytest.mark.parametrize(
    ("api", "fields", "status", "param"),
    [
        ("chat", {"mirostat": 2}, 422, "mirostat"),
        ("chat", {"stream_options": {"x": 1}}, 422, "stream_options.x"),
        ("chat", {"generation_config": '{"x": 1}'}, 422, "generation_config.x"),
        ("chat", {"generation_config": {"num_beams": 4}}, 400, "generation_config.num_beams"),
        ("chat", {"temperature": True}, 400, "temperature"),
        ("chat", {"n": 0}, 400, "n"),
        ("chat", {"modalities": ["audio"]}, 400, "modalities"),
        ("chat", {"response_format": {"type": "xml"}}, 400, "response_format.type"),
        ("chat", {"messages": ["x"]}, 400, "messages[0]"),
        ("text", {"echo": True, "suffix": "a"}, 400, "echo"),
        ("text", {"best_of": 3}, 400, "best_of"),
        ("text", {"prompt": [1, "x"]}, 400, "prompt"),
        ("responses", {"tools": [{"type": "web_search"}]}, 400, "tools[0].type"),
        ("responses", {"input": [{"type": "item_reference"}]}, 400, "input[0].id"),
        ("responses", {"input": [{"type": "web_search_call"}]}, 400, "input[0].type"),
        ("messages", {"thread": {"type": "continue"}}, 404, "thread"),
        ("messages", {"tools": [{"type": "bash_20250124"}]}, 400, "tools[0].type"),
    ],
)
def test_a_refusal_names_the_field(api, fields, status, param):
    with pytest.raises(WireError) as refused:
        job_of(api, **fields)
    assert (refused.value.status, refused.value.param) == (status, param)
    assert param in str(refused.value)


def test_harmless_fields_and_nulls_change_nothing():
    fields = {"user": "u", "store": True, "modalities": ["text"], "tools": [], "unheard_of": None}
    assert job_of("chat", **fields) == job_of("chat")


def test_a_generation_config_yields_to_the_requests_own_fields():
    config = {"max_new_tokens": 5, "do_sample": False, "repetition_penalty": 1.1, "top_k": 3}
    for form in config, json.dumps(config):
        options = job_of("chat", generation_config=form, top_k=-1).options
        assert options == {"max_tokens": 5, "temperature": 0, "repeat_penalty": 1.1, "top_k": 0}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"seed": -1, "max_tokens": -1, "grammar": ""}, {"seed": -1}),
        ({"n_predict": 3, "repeat_last_n": 9}, {"max_tokens": 3, "penalty_last_n": 9}),
        ({"json_schema": {"type": "null"}}, {"schema": {"type": "null"}}),
        ({"guided_json": '{"type": "null"}'}, {"schema": {"type": "null"}}),
        ({"show_schema": True}, {"show_schema": True}),
        ({"guided_choice": ["a"]}, {"choices": ["a"]}),
        ({"structured_outputs": {"regex": "a+"}}, {"regex": "a+"}),
        ({"thinking": {"type": "disabled"}}, {"thinking": False}),
    ],
)
def test_other_servers_fields_are_honoured(fields, options):
    assert job_of("chat", **fields).options == options


def test_an_effort_reaches_the_template_beside_its_other_variables():
    options = job_of("chat", reasoning_effort="high", chat_template_kwargs={"a": 1}).options
    assert options == {
        "thinking": True,
        "chat_template_kwargs": {"reasoning_effort": "high", "a": 1},
    }
    assert job_of("responses", reasoning={"effort": "none"}).options == {"thinking": False}


def test_images_reach_the_engine_in_one_shape():
    url = "data:image/png;base64,AAAA"
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    expected = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    block = {"role": "user", "content": [{"type": "image", "source": source}]}
    item = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
    assert job_of("chat", messages=expected).prompts == [expected]
    assert job_of("messages", messages=[block]).prompts == [expected]
    assert job_of("responses", input=[item]).prompts == [expected]


_NAMES = (
    "type role content text name input source output summary function_call tool_use tool_result"
)
_WORDS = st.sampled_from([*_NAMES.split(), "user", "assistant", "system", "reasoning", "image"])
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=4),
    max_leaves=8,
)


@given(st.sampled_from(["messages", "input", "prompt", "tools", "tool_choice", "system"]), _JSON)
def test_any_json_gives_a_job_or_a_clients_error(name, value):
    for api in READERS:
        assert status_of(api, **{name: value}) in (200, 400, 422)


def test_nesting_is_limited_to_64_levels():
    assert parse_json("[" * 64 + "]" * 64)
    with pytest.raises(WireError, match="64 levels"):
        parse_json("[" * 65 + "]" * 65)


def test_stored_responses_stay_within_their_budget():
    stored = StoredResponses(3000)
    for name, size in ("a", 1000), ("b", 1000), ("c", 1000), ("huge", 3000):
        stored.put({"id": name}, [{"content": "x" * size}])
        assert stored.history("a") == [{"content": "x" * 1000}]
    assert stored.response("c") == {"id": "c"}
    for gone in ("b", "huge"):
        with pytest.raises(WireError, match="No response"):
            stored.history(gone)


def test_items_outlast_histories_and_cannot_be_multiplied_without_end():
    stored = StoredResponses(1 << 20)
    items = [{"id": item_id("msg", f"resp_{n}", 0), "text": "x" * 10_000} for n in range(20)]
    for n, item in enumerate(items):
        stored.put({"id": f"resp_{n}", "output": [item]}, [{"content": "x" * 300_000}])
        assert stored.items([each["id"] for each in items[: n + 1]]) == items[: n + 1]
    with pytest.raises(WireError, match="refers to over"):
        stored.items([items[0]["id"]] * 4000)
