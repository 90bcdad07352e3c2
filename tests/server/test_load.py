"""Clients that leave, queues that fill, and streams that are silent."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from llamakv.core.salts import key_salt
from llamakv.server import create_app
from tests.engines import held, until, worker_of
from tests.server.serving import HELLO, connected, requests_of

LONG = {"messages": HELLO, "ignore_eos": True, "max_tokens": 1500}


def send(url, body):
    content = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port))
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
    )
    connection.sendall(head.encode() + b"\r\n\r\n" + content)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_no_token_is_decoded_for_queued_clients_that_left(url, served, stream):
    before = served.stats().decoded_tokens
    with held(served):
        with send(url, LONG | {"stream": stream, "n": 2}):
            until(lambda: len(requests_of(served)) == 2)
            requests = requests_of(served)
        until(lambda: all(request.cancelled for request in requests))
    until(lambda: not requests_of(served))
    assert served.stats().decoded_tokens == before


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("after", [0, 3], ids=["before the first token", "generating"])
def test_a_running_request_stops_when_its_client_leaves(url, served, script, stream, after):
    with script.stalled(after) as reached:
        with send(url, LONG | {"stream": stream}):
            reached.wait()
            (request,) = requests_of(served)
        until(lambda: request.cancelled)
    assert request.feed.outcome.result().usage.completion_tokens <= after + 1


def test_a_full_queue_gives_429_and_the_rest_are_answered(http, served):
    def post():
        return http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 2})

    with ThreadPoolExecutor(20) as threads:
        with held(served):
            posts = [threads.submit(post) for _ in range(20)]
            until(lambda: sum(each.done() for each in posts) == 12)
        responses = sorted((each.result() for each in posts), key=lambda r: r.status_code)
    assert [response.status_code for response in responses] == [200] * 8 + [429] * 12
    assert responses[-1].headers["retry-after"] == "1"
    assert responses[-1].json()["error"]["type"] == "rate_limit_error"


def test_choices_that_overfill_the_queue_are_all_withdrawn(http, served):
    with held(served):
        assert http.post("/v1/chat/completions", json=LONG | {"n": 9}).status_code == 429
        assert all(request.cancelled for request in requests_of(served))
    until(lambda: not requests_of(served))


def test_a_key_that_fills_the_queue_with_many_salts_is_refused_in_place_of_another(served):
    def post(key, **fields):
        body = {"prompt": "Go", "max_tokens": 1, **fields}
        return http.post("/v1/completions", json=body, headers={"x-api-key": key}).status_code

    app = create_app(served._inner, api_keys=["ann", "bob"])
    with connected(app) as http, ThreadPoolExecutor(5) as threads:
        with held(served):
            flood = [threads.submit(post, "ann", n=2, cache_salt=str(n)) for n in range(4)]
            until(lambda: len(requests_of(served)) == 8)
            other = threads.submit(post, "bob")
            until(lambda: any(request.refusal for request in requests_of(served)))
        assert (other.result(), sorted(f.result() for f in flood)) == (200, [200, 200, 200, 429])


def test_keys_take_turns_to_embed_and_the_heaviest_is_refused(served, monkeypatch):
    def post(key):
        body, headers = {"input": key}, {"x-api-key": key}
        return http.post("/v1/embeddings", json=body, headers=headers).status_code

    worker = worker_of(served)
    embedder, order = worker.session.embedder, []
    vectors = embedder._vectors

    def noting(job):
        order.append(job.key)
        return (yield from vectors(job))

    monkeypatch.setattr(embedder, "_vectors", noting)
    app = create_app(served._inner, api_keys=["ann", "bob"])
    with connected(app) as http, ThreadPoolExecutor(6) as threads:
        with held(served):
            flood = [threads.submit(post, "ann") for _ in range(5)]
            until(lambda: worker._commands.qsize() >= len(worker.intake._control) - 1 == 5)
            other = threads.submit(post, "bob")
            until(lambda: worker._commands.qsize() >= len(worker.intake._control) - 1 == 6)
        assert (other.result(), sorted(f.result() for f in flood)) == (200, [200] * 4 + [429])
    assert order.index(key_salt("bob")) == 1
