"""Two replicas behind Ray's proxy. The tests share them, and the last two end them."""

import contextlib
import ipaddress
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import psutil
import pytest

from tests.engines import until

CHAT = "/v1/chat/completions"
REPLICA = "x-llamakv-replica"
# Replies of "x" alone are tokenized as they were sampled, and end only at max_tokens.
PLAIN = {"model": "tiny", "temperature": 0, "logit_bias": {str(ord("x")): 100}}


def opening(topic):
    return [{"role": "user", "content": f"{topic} " * 40}]


def turn(fleet, messages, max_tokens=4):
    """Extends the messages by a reply and a question. Returns the replica and the usage."""
    response = fleet.http.post(CHAT, json={**PLAIN, "messages": messages, "max_tokens": max_tokens})
    answer = response.raise_for_status().json()
    messages += [answer["choices"][0]["message"], {"role": "user", "content": "And?"}]
    usage = answer["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return response.headers[REPLICA], cached, usage["prompt_tokens"]


def endless(fleet, messages):
    return fleet.http.stream("POST", CHAT, json={**PLAIN, "messages": messages, "stream": True})


def wait_for_idle(fleet):
    until(lambda: not any([*fleet.metric("running").values(), *fleet.metric("queued").values()]))


def test_the_cluster_listens_on_loopback_alone(fleet):
    sockets = [s for child in fleet.process.children(True) for s in child.net_connections()]
    hosts = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == psutil.CONN_LISTEN}
    assert hosts
    assert all(ipaddress.ip_address(host).is_loopback for host in hosts)


def test_conversations_spread_and_each_stays_on_its_replica(fleet):
    chats = [opening(topic) for topic in ("cats", "dogs", "owls", "eels")]
    last = [turn(fleet, chat) for chat in chats]
    assert len({replica for replica, _, _ in last}) == 2
    for n in (0, 0, 3, 1, 1, 2, 0, 3, 3, 2):
        (home, _, history), last[n] = last[n], turn(fleet, chats[n])
        assert last[n][0] == home
        assert last[n][1] >= history
    assert set(fleet.metric("tier_tokens_saved_total", tier="pool")) == {r for r, _, _ in last}


def test_a_busy_replica_spills_a_full_fleet_refuses_and_leaving_cancels(fleet):
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(endless(fleet, opening("busy"))) for _ in range(4)]
        home, same, other, last = (stream.headers[REPLICA] for stream in streams)
        assert home == same != other == last
        readers = [stream.iter_lines() for stream in streams]
        assert all(any('"x"' in line for line in reader) for reader in readers)
        # A stream that outruns its reader pauses for a moment, and counts as queued meanwhile.
        until(lambda: fleet.metric("running") == {home: 2, other: 2})
        crowd = fleet.http.post(CHAT, json={**PLAIN, "messages": opening("crowd"), "n": 3})
        assert (crowd.status_code, crowd.headers["retry-after"]) == (429, "1")
    wait_for_idle(fleet)
    assert sum(fleet.metric("completion_tokens_total").values()) < 100_000


def test_leaving_cancels_a_request_that_is_not_streamed(fleet):
    before = sum(fleet.metric("completion_tokens_total").values())
    body = json.dumps({**PLAIN, "messages": opening("whole")})
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", fleet.http.base_url.port)) as connection:
        connection.sendall(f"{head}x-api-key: {fleet.client.api_key}\r\n\r\n{body}".encode())
        until(lambda: any(fleet.metric("running").values()))
    wait_for_idle(fleet)
    assert sum(fleet.metric("completion_tokens_total").values()) < before + 100_000


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_is_found_on_its_replica(fleet, stream):
    options = {"model": "tiny", "max_output_tokens": 4, "extra_body": PLAIN}
    response = fleet.client.responses.create(input="Hi", stream=stream, **options)
    response = list(response)[-1].response if stream else response
    for _ in range(3):
        assert fleet.client.responses.retrieve(response.id).output_text == "xxxx"
        history = response.usage.input_tokens
        response = fleet.client.responses.create(
            input="More", previous_response_id=response.id, **options
        )
        assert response.usage.input_tokens_details.cached_tokens >= history


def test_a_referenced_item_is_found_on_its_replica_also_without_the_version(fleet):
    body = {**PLAIN, "max_output_tokens": 4}
    first = fleet.http.post("/responses", json=body | {"input": "Hi"})
    reference = {"type": "item_reference", "id": first.json()["output"][0]["id"]}
    for topic in ("yaks", "emus", "gnus"):
        items = [*opening(topic), reference, *opening(topic)]
        later = fleet.http.post("/responses", json=body | {"input": items})
        assert (later.status_code, later.headers[REPLICA]) == (200, first.headers[REPLICA])


def test_the_picture_follows_the_caller_and_a_reset_reaches_every_replica(fleet):
    chats = [opening(topic) for topic in ("ants", "bees")]
    for chat in chats:
        replica = turn(fleet, chat)[0]
        assert {fleet.http.get("/cache").headers[REPLICA] for _ in range(2)} == {replica}
    assert all(fleet.metric("used_cells").values())
    fleet.http.post("/reset").raise_for_status()
    assert list(fleet.metric("used_cells").values()) == [0, 0]


@pytest.mark.parametrize(
    ("path", "content", "status"),
    [
        (CHAT, b"{", 400),
        (CHAT, b"[]", 400),
        (CHAT, b"[" * 100_000, 400),
        (CHAT, b'{"messages": 5}', 400),
        (CHAT, b" " * (33 << 20), 413),
        ("/load_model", b'{"model": "someone/else"}', 404),
        ("/unload_model", b"{}", 409),
    ],
    ids=["cut", "list", "deep", "type", "huge", "load", "unload"],
)
def test_bad_requests_get_the_servers_errors(fleet, path, content, status):
    response = fleet.http.post(path, content=content, headers={"x-request-id": "mine"})
    assert (response.status_code, response.headers["x-request-id"]) == (status, "mine")
    assert response.json()["error"]["message"]


def test_only_the_page_and_health_answer_without_the_key(fleet):
    with httpx2.Client(base_url=fleet.http.base_url, trust_env=False) as stranger:
        assert [stranger.get(path).status_code for path in ("/", "/health")] == [200, 200]
        assert {stranger.get(path).status_code for path in ("/cache", "/metrics")} == {401}
        assert {stranger.post(path).status_code for path in ("/reset", CHAT)} == {401}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--replicas 0", "replicas is 0"),
        ("--n-ctx many", "--n-ctx"),
        ("--port {port}", "Change --host or --port"),
    ],
)
def test_a_bad_flag_is_refused_before_ray_starts(fleet, tiny_model, flags, said):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags += "" if "--port" in flags else f" --port {probe.getsockname()[1]}"
    flags = flags.format(port=fleet.http.base_url.port)
    command = [sys.executable, "-m", "llamakv.ray", tiny_model(), *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert said in done.stderr
    assert done.stderr.count("\n") == 1


def test_when_a_replica_is_killed_the_next_turn_finds_its_history_on_the_other(fleet):
    fleet.http.post("/reset").raise_for_status()
    chat, store = opening("a long story"), fleet.valkey.client
    home, _, history = turn(fleet, chat, max_tokens=100)
    # A token has 512 bytes: two layers of 64 keys and 64 values.
    until(lambda: sum(map(store.strlen, store.scan_iter(_type="string"))) > 512 * (history + 99))
    first = fleet.http.post("/v1/responses", json={**PLAIN, "input": chat, "max_output_tokens": 1})
    assert first.headers[REPLICA] == home
    chained = {**PLAIN, "input": "More", "previous_response_id": first.json()["id"]}

    create = fleet.client.chat.completions.create
    with (
        create(messages=chat, stream=True, n=2, **PLAIN) as stream,
        ThreadPoolExecutor(1) as thread,
    ):
        waiting = thread.submit(fleet.http.post, "/v1/responses", json=chained)
        until(lambda: fleet.metric("running")[home] == 2 and fleet.metric("queued")[home])
        fleet.kill(home)
        with pytest.raises(openai.APIError, match="replica died"):
            list(stream)
    # The request that waited was tried on the other replica, which never stored the first.
    assert waiting.result().json()["error"]["code"] == "previous_response_not_found"

    other, cached, _ = turn(fleet, chat)
    assert other != home
    assert cached >= history
    assert fleet.metric("tier_tokens_saved_total", tier="valkey")[other] >= history


def test_sigterm_ends_the_command_and_its_cluster(fleet):
    children = fleet.process.children(recursive=True)
    fleet.process.terminate()
    assert fleet.process.wait() == 0

    def ended(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    until(lambda: all(map(ended, children)))
