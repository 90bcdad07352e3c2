"""What the server takes beyond the specifications, and what `strict` refuses."""

import logging

import pytest

from llamakv.server import create_app
from llamakv.server.ignoring import HEADER
from tests.server.serving import HELLO, connected

CHAT = "/v1/chat/completions"
SHORT = {"messages": HELLO, "max_tokens": 1}
RESPONSE = {"input": "Hi", "max_output_tokens": 1}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 1}
MISSPELT = {"type": "function", "function": {"name": "f", "paramters": {}}}


@pytest.fixture(scope="module")
def strict(served):
    with connected(create_app(served._inner, strict=True)) as http:
        yield http


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "named", "refusal"),
    [
        (CHAT, SHORT | {"temprature": 1}, "temprature", 422),
        (CHAT, SHORT | {"tools": [MISSPELT]}, "tools.function.paramters", 422),
        (CHAT, SHORT | {"verbosity": "low", "é\r\n,": 1}, "verbosity, %C3%A9%0D%0A%2C", 400),
        (CHAT, SHORT | {"reasoning_effort": "ultra"}, "reasoning_effort", 400),
        ("/v1/responses", RESPONSE | {"text": {"verbosity": "low"}}, "text.verbosity", 400),
        ("/v1/responses", RESPONSE | {"tools": [{"type": "web_search"}]}, "tools.web_search", 400),
        ("/v1/messages", SHORT | {"tools": [SEARCH]}, "tools.web_search_20250305", 400),
    ],
)
def test_what_has_no_effect_is_named_or_refused(http, strict, path, body, named, refusal, stream):
    response = http.post(path, json=body | {"stream": stream})
    assert (response.status_code, response.headers[HEADER]) == (200, named)
    assert strict.post(path, json=body | {"stream": stream}).status_code == refusal


def test_each_name_is_logged_once_and_the_header_stays_small(http, caplog):
    with caplog.at_level(logging.WARNING, "llamakv"):
        for fields in {"novel": 1}, {"novel": 2}, {"novel": 3, "newer": 1}:
            http.post(CHAT, json=SHORT | fields)
    assert [record.args for record in caplog.records] == [("novel",), ("newer",)]
    assert HEADER not in http.post(CHAT, json=SHORT | {"user": "u"}).headers
    many = {f"{n}{'🦙' * 30}": 1 for n in range(100)}
    named = http.post(CHAT, json=SHORT | many).headers[HEADER]
    assert (len(named) < 2048, named.endswith(", ...")) == (True, True)


def test_one_model_answers_to_any_name_unless_strict(http, strict):
    assert http.post(CHAT, json=SHORT | {"model": "other"}).json()["model"] == "tiny"
    assert http.get("/v1/models/other").json()["id"] == "tiny"
    assert http.post("/load_model", json={"model": "other"}).status_code == 404
    assert strict.get("/v1/models/other").status_code == 404
    refused = strict.post(CHAT, json=SHORT | {"model": "other"})
    assert (refused.status_code, "This server has: tiny" in refused.text) == (404, True)


def test_routes_work_with_and_without_the_version(http):
    assert http.post("/chat/completions", json=SHORT).json()["object"] == "chat.completion"
    assert http.post("/responses/input_tokens", json=RESPONSE).json()["input_tokens"] > 0
    assert http.post("/messages", json={}).json()["type"] == "error"
    assert http.get("/models").json() == http.get("/v1/models").json()
    assert http.get("/v1/health").is_success


def test_minus_one_is_no_limit(http, script):
    script.say("One two three.")
    for name in ("max_tokens", "max_completion_tokens", "n_predict"):
        (choice,) = http.post(CHAT, json={"messages": HELLO, name: -1}).json()["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("One two three.", "stop")


@pytest.mark.parametrize("half", [rb"\ud83e", rb"\udd99", "🦙".encode()[:2]])
def test_half_a_character_becomes_the_replacement_character(http, served, half):
    body = rb'{"text": "a%sb \ud83e\udd99 \\ud83e%s"}' % (half, half)
    tokens = http.post("/tokenize", content=body).json()["tokens"]
    assert served.detokenize(tokens) == "a\ufffdb 🦙 \\ud83e\ufffd"


def test_half_a_character_in_a_calls_arguments_is_replaced_too(http, served):
    function = {"name": "f", "arguments": r'{"text": "a\ud83e"}'}
    turns = [
        {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]},
        {"role": "tool", "tool_call_id": "c", "content": "Done"},
    ]
    tokens = http.post("/tokenize", json={"messages": HELLO + turns}).json()["tokens"]
    assert '"a\ufffd"' in served.detokenize(tokens)
