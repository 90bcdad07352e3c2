"""Keys, origins, limits, and the routes that manage a server."""

import pytest
from fastapi import FastAPI

from llamakv import InvalidRequestError
from llamakv.server import create_app
from tests.engines import until, worker_of
from tests.server.serving import HELLO, connected
from tests.tiny_models import TOKENS

SHORT = {"messages": HELLO, "max_tokens": 1}
CHAT = "/v1/chat/completions"
FRIEND = "https://friend.example"


@pytest.fixture(scope="module")
def keyed(served):
    """Mounted under a prefix, where no lifespan reaches it."""
    outer = FastAPI()
    options = {"api_keys": ["ann", "bob"], "lenient": True, "cors_origins": [FRIEND]}
    outer.mount("/llm", create_app(served._inner, **options))
    with connected(outer) as http:
        http.base_url = http.base_url.join("/llm")
        yield http


def key(name):
    return {"authorization": f"Bearer {name}"}


def cached(http, headers=None, **fields):
    usage = http.post(CHAT, json=SHORT | fields, headers=headers).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"] > 0


def test_only_the_page_health_and_version_need_no_key(keyed):
    for path in ("/", "/health", "/version"):
        assert keyed.get(path).status_code == 200
    for path in ("/v1/models", "/metrics", "/cache"):
        assert keyed.get(path).status_code == keyed.get(path, headers=key("x")).status_code == 401
        assert keyed.get(path, headers={"x-api-key": "ann"}).status_code == 200
    assert keyed.post("/v1/messages").json()["error"]["type"] == "authentication_error"


def test_each_key_has_its_own_cache_and_resets_no_other(keyed):
    ann, bob = key("ann"), key("bob")
    assert [cached(keyed, who) for who in (ann, ann, bob)] == [False, True, False]
    assert [cached(keyed, who, cache_salt="s") for who in (ann, ann, bob)] == [False, True, False]
    assert keyed.post("/reset", headers=bob).is_success
    trees = [keyed.get("/cache", headers=who).json()["tree"] for who in (ann, bob)]
    assert [bool(tree) for tree in trees] == [True, False]
    assert [cached(keyed, who) for who in (ann, bob)] == [True, False]


def test_each_key_has_its_own_responses(keyed):
    body = {"input": "Hi", "max_output_tokens": 1, "cache": False}
    made = keyed.post("/v1/responses", json=body, headers=key("ann")).json()["id"]
    for who, status in ("ann", 200), ("bob", 404):
        assert keyed.get(f"/v1/responses/{made}", headers=key(who)).status_code == status
        chained = body | {"previous_response_id": made}
        assert keyed.post("/v1/responses", json=chained, headers=key(who)).status_code == status


def test_lenient_ignores_unknown_fields_but_no_refused_one(keyed):
    for extra, status in ({"mirostat": 1}, 200), ({"functions": [{}]}, 400):
        body = SHORT | extra | {"cache": False}
        assert keyed.post(CHAT, json=body, headers=key("ann")).status_code == status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:1", "host": "localhost:2"}, 403),
        ({"origin": "http://rebound.example", "host": "rebound.example"}, 403),
        ({"origin": "http://localhost:2", "host": "localhost:2"}, 200),
        ({"host": "[::1]:2"}, 200),
        ({"host": "a-container:2"}, 200),
    ],
)
def test_only_pages_of_its_own_origin_can_drive_it(http, headers, status):
    response = http.post(CHAT, json=SHORT, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_a_listed_origin_is_let_in(keyed):
    asking = {"origin": FRIEND, "access-control-request-method": "POST"}
    assert keyed.options(CHAT, headers=asking).headers["access-control-allow-origin"] == FRIEND
    assert keyed.get("/v1/models", headers={"origin": FRIEND, **key("ann")}).is_success


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "must be an object"),
        (b"", 400, "messages is missing"),
        (b'{"messages": []}', 400, "empty"),
        (b'{"messages": [{"role": "user", "content": "x"}], "top_p": 7}', 400, "top_p"),
        (b"[" * 50_000, 400, "64 levels"),
        (b" " * 100_001, 413, "100,000 bytes"),
        ([b" " * 60_000] * 2, 413, "100,000 bytes"),
    ],
    ids=range(8),
)
def test_a_bad_body_is_told_its_fault(http, content, status, cause):
    response = http.post(CHAT, content=content)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True)


def test_every_response_has_a_request_id(http):
    assert http.get("/health", headers={"x-request-id": "a-1"}).headers["x-request-id"] == "a-1"
    wrong, missing = http.get(CHAT), http.get("/nowhere", headers={"x-request-id": "x" * 300})
    assert (wrong.status_code, wrong.headers["allow"], missing.status_code) == (405, "POST", 404)
    assert all(r.headers["x-request-id"].startswith("req-") for r in (wrong, missing))


def test_text_and_messages_are_tokenized_as_requests_would(http, served):
    tokens = http.post("/tokenize", json={"text": "hello é"}).json()["tokens"]
    assert tokens == served.tokenize("hello é")
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {"text": "hello é"}
    reply = http.post(CHAT, json=SHORT | {"return_token_ids": True}).json()
    expected = {"tokens": reply["prompt_token_ids"], "count": reply["usage"]["prompt_tokens"]}
    assert http.post("/tokenize", json={"messages": HELLO}).json() == expected


def test_a_reset_empties_the_cache_and_metrics_count(http, served):
    assert http.post("/reset").is_success
    assert [cached(http), cached(http)] == [False, True]
    metrics = http.get("/metrics").text
    assert f'llamakv_cached_tokens_total{{model="tiny"}} {served.stats().cached_tokens}' in metrics
    assert 'llamakv_first_token_seconds_count{model="tiny"}' in metrics
    assert 'llamakv_http_requests_total{route="/reset",status="200"}' in metrics


def test_the_page_may_run_only_its_own_script(http):
    policy = http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "script-src 'sha256-" in policy


def test_a_dead_worker_gives_503_with_the_cause(engine):
    with connected(create_app(engine._inner)) as http:
        worker_of(engine).session.stepper.step = lambda: 1 / 0
        http.post(CHAT, json=SHORT)
        until(lambda: not engine.health())
        for response in http.get("/health"), http.post(CHAT, json=SHORT):
            assert (response.status_code, "ZeroDivisionError" in response.text) == (503, True)


@pytest.mark.parametrize("options", [{"api_keys": [""]}, {"cors_origins": ["example.com"]}])
def test_a_setting_that_could_not_work_is_refused(served, options):
    with pytest.raises(InvalidRequestError):
        create_app(served._inner, **options)


def test_a_keys_reset_reaches_its_salts_and_no_key_jumps_the_queue(keyed):
    def ask(**fields):
        body = {"messages": HELLO, "max_tokens": 1, "cache_salt": "s", **fields}
        return keyed.post("/v1/chat/completions", json=body, headers={"x-api-key": "bob"})

    def cached():
        return ask().json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached() > 0, cached() > 0] == [False, True]
    assert keyed.post("/reset", headers={"x-api-key": "bob"}).is_success
    assert (cached(), ask(priority=1).status_code, ask(priority=-1).status_code) == (0, 400, 200)


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"generation_config": {"eos_token_id": TOKENS.index("<|im_end|>")}}, 200),
        ({"generation_config": {"eos_token_id": [65]}}, 400),
    ],
)
def test_a_foreign_end_token_is_not_ignored(http, fields, status):
    body = {"messages": HELLO, "max_tokens": 1, **fields}
    assert http.post("/v1/chat/completions", json=body).status_code == status


def test_a_body_of_too_many_parts_is_refused_before_it_is_walked(keyed):
    body = {"messages": [{}] * 100_001}
    response = keyed.post("/v1/chat/completions", json=body, headers={"x-api-key": "bob"})
    assert "over 100,000 objects" in response.text
