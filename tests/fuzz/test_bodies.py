"""Request bodies of each protocol. Whatever they hold, the fault is never the server's."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.generated import damaged, examples, mutated
from tests.server.conftest import _script, http, served, url  # noqa: F401

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 3}}}
FORMAT = {"type": "json_schema", "name": "n", "schema": SCHEMA}
TEXT, ASKED = {"type": "text", "text": "Hi"}, {"role": "user", "content": "Hi"}
CALL = {"name": "f", "arguments": '{"a": "x"}'}
SAMPLING = {
    **{"temperature": 0.5, "top_p": 0.9, "top_k": 3, "min_p": 0.1, "min_keep": 1, "seed": 1},
    **{"repeat_penalty": 1.1, "penalty_last_n": 8, "stop": ["x"], "logit_bias": {"5": 1}},
    **{"cache_salt": "s", "max_context": 2000, "priority": 1, "stream": True},
}
CHATTING = {"chat_template_kwargs": {"a": 1}, "thinking_budget": 2, "reasoning_effort": "low"}
BODIES = {
    "/v1/chat/completions": [
        {
            "messages": [
                {"role": "system", "content": [TEXT]},
                ASKED,
                {"role": "assistant", "tool_calls": [{"id": "c", "function": CALL}]},
                {"role": "tool", "tool_call_id": "c", "content": "1"},
            ],
            "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
        },
        {"messages": [ASKED], "n": 2, "logprobs": True, "top_logprobs": 2, **SAMPLING, **CHATTING},
        {
            "messages": [ASKED],
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        },
    ],
    "/v1/completions": [
        {
            "prompt": ["a", "b"],
            "logprobs": 1,
            "stream_options": {"include_usage": True},
            **SAMPLING,
        },
        {"prompt": [[1, 2]], "choices": ["a", "b"], "generation_config": {"top_k": 2}},
        {"prompt": "a", "regex": "a+"},
    ],
    "/v1/responses": [
        {
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
                {
                    "type": "reasoning",
                    "summary": [],
                    "content": [{**TEXT, "type": "reasoning_text"}],
                },
                {"type": "function_call", "call_id": "c", **CALL},
                {"type": "function_call_output", "call_id": "c", "output": "1"},
            ],
            "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
            "tool_choice": "required",
        },
        {
            "input": "Hi",
            "instructions": "Be",
            "text": {"format": FORMAT},
            "metadata": {},
            **SAMPLING,
        },
    ],
    "/v1/messages": [
        {
            "system": [TEXT],
            "messages": [
                ASKED,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Hm", "signature": ""},
                        {"type": "tool_use", "id": "c", "name": "f", "input": {"a": "x"}},
                    ],
                },
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}],
                },
            ],
            "tools": [{"name": "f", "input_schema": SCHEMA}],
            "tool_choice": {"type": "tool", "name": "f"},
        },
        {"messages": [ASKED], "thinking": {"type": "enabled", "budget_tokens": 2}, **SAMPLING},
    ],
    "/tokenize": [{"prompt": "Hi", "add_special_tokens": False}, {"messages": [ASKED]}],
    "/detokenize": [{"tokens": [1, 2], "skip_special_tokens": True}],
}


def short(path):
    name = "max_output_tokens" if "responses" in path else "max_tokens"
    return {name: 2} if path.startswith("/v1") else {}


@pytest.mark.parametrize("path", BODIES)
def test_the_samples_are_valid(http, path):  # noqa: F811
    for body in BODIES[path]:
        response = http.post(path, json=body | short(path))
        assert response.status_code == 200, response.text


@pytest.mark.parametrize("path", BODIES)
@examples(30)
@given(data=st.data())
def test_a_changed_body_is_served_or_refused(http, path, data):  # noqa: F811
    content = json.dumps(data.draw(mutated(BODIES[path])) | short(path)).encode()
    if data.draw(st.integers(0, 9)) == 9:
        content = data.draw(damaged(content, max(1, len(content) - 26) if short(path) else None))
    response = http.post(path, content=content, headers={"content-type": "application/json"})
    assert response.status_code in (200, 400, 404, 422), (content, response.text)
    assert '"server_error"' not in response.text, content
    assert '"api_error"' not in response.text, content
