"""Clients that go silent or stop reading lose their connections, and hold up no one."""

import asyncio
import contextlib
import json
import logging
import socket
import threading

import httpx2
import pytest

from llamakv.core.feed import Feed
from llamakv.server import ModelPool, connections, create_app, exchange
from llamakv.server.running import Server, bind
from tests.engines import held, until

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
ENDLESS = {"prompt": "Go", "stream": True, "ignore_eos": True, "logprobs": 20}


@contextlib.contextmanager
def running(app, pool):
    """The server of `llamakv serve`, on a thread of this process. Yields it and its port."""
    ready = threading.Event()
    server = Server(app, pool, 0, ready.set)
    server.capture_signals = contextlib.nullcontext
    with bind("127.0.0.1", 0) as bound:
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([bound])))
        thread.start()
        try:
            until(ready.is_set)
            yield server, bound.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def serve(caplog, monkeypatch):
    """Gives a server, and a function that connects to it and sends something."""
    monkeypatch.setattr("llamakv.server.running._LAST_WORDS_SECONDS", 0.3)
    with contextlib.ExitStack() as clients, contextlib.ExitStack() as servers:

        def serve_(engine):
            pool = ModelPool.of(engine._inner)
            server, port = servers.enter_context(running(create_app(pool), pool))

            def connect(sent):
                client = clients.enter_context(socket.socket())
                client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                client.settimeout(60)
                client.connect(("127.0.0.1", port))
                client.sendall(sent)
                return client

            return server, port, connect

        yield serve_
    records = [*caplog.get_records("call"), *caplog.records]
    assert [r.getMessage() for r in records if r.levelno >= logging.ERROR] == []


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(exchange, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.3)


def posting(body):
    content = json.dumps(body).encode()
    return HEAD % len(content) + content


def rest_of(client):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := client.recv(1 << 16):
            received += chunk
    return received


def test_silent_connections_and_half_sent_requests_are_closed(impatient, serve, engine):
    server, _, connect = serve(engine)
    silent = [connect(sent) for sent in (b"", HEAD[:30])]
    half_body, half_of_the_next = connect(HEAD % 99 + b'{"prompt"'), connect(HEALTH)
    assert half_of_the_next.recv(1 << 16).startswith(b"HTTP/1.1 200")
    half_of_the_next.sendall(HEAD[:30])
    assert [rest_of(client) for client in silent] == [b"", b""]
    answer = rest_of(half_body)
    assert (answer[:12], b"stalled after 9 bytes" in answer) == (b"HTTP/1.1 408", True)
    until(lambda: not server.server_state.connections)


def test_a_client_that_waits_long_for_its_answer_is_not_silent(impatient, serve, engine):
    _, _, connect = serve(engine)
    with held(engine):
        patient = connect(posting({"prompt": "Go", "max_tokens": 1}))
        for _ in range(2):
            assert rest_of(connect(b"")) == b""
    assert patient.recv(12) == b"HTTP/1.1 200"


def test_streams_that_nobody_reads_give_their_places_back(
    impatient, serve, open_engine, monkeypatch
):
    engine = open_engine(parallel=1, max_queue=1)
    finish, results = Feed.finish, []
    monkeypatch.setattr(Feed, "finish", lambda own, it: results.append(it) or finish(own, it))
    server, port, connect = serve(engine)
    for _ in range(2):
        connect(posting(ENDLESS))
    until(lambda: engine.stats().requests)
    until(lambda: not (engine.stats().requests or server.server_state.connections))
    until(lambda: results)
    assert {result.finish_reason for result in results} == {"cancelled"}
    body = {"prompt": "Go", "max_tokens": 1}
    assert httpx2.post(
        f"http://127.0.0.1:{port}/v1/completions", json=body, trust_env=False
    ).is_success


@pytest.mark.parametrize("forced", [False, True], ids=["one signal", "two"])
def test_stuck_clients_are_drained_without_a_traceback(serve, engine, forced):
    server, _, connect = serve(engine)
    clients = [connect(sent) for sent in (b"", HEAD % 99 + b"{", posting(ENDLESS))]
    until(lambda: [request.state for request in engine.stats().requests] == ["parked"])
    server.force_exit, server.should_exit = forced, True
    until(lambda: not (server.server_state.connections or server.server_state.tasks))
    assert [rest_of(client)[:12] for client in clients] == [b"", b"", b"HTTP/1.1 200"]
