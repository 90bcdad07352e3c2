"""On `llamakv serve`, a `RemoteEngine` gives what the engine behind it gives."""

import contextlib

import httpx2
import numpy as np
import pytest

from llamakv import (
    RKV,
    BlockingEngine,
    ContextOverflowError,
    DropMiddle,
    DropOldTurns,
    EngineClosedError,
    InvalidRequestError,
    KeyDiff,
    RemoteEngine,
    RequestTimeoutError,
    SlidingWindow,
    SnapKV,
)
from llamakv.core.threads import spawn
from llamakv.core.waiting import block
from llamakv.server import create_app
from tests.engines import ENDLESS, held, random_tokens, until, worker_of
from tests.server.serving import listening

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio"


@contextlib.contextmanager
def served(engine):
    with pytest.MonkeyPatch.context() as patch, listening(create_app(engine._inner)) as url:
        patch.setenv("NO_PROXY", "127.0.0.1")
        remote = RemoteEngine(url)
        remote.url = url
        try:
            yield remote
        finally:
            block(remote.aclose())


@pytest.fixture(scope="module")
def local(tiny_model):
    with BlockingEngine(tiny_model(), n_threads=1, parallel=2, max_queue=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def remote(local):
    with served(local) as engine:
        yield engine


def weather(city: str):
    """Tell the weather."""


async def test_text_and_messages_become_the_same_tokens(local, remote):
    text = "<|im_start|>Héllo"
    for options in ({}, {"add_bos": False, "parse_special": False}):
        assert await remote.tokenize(text, **options) == local.tokenize(text, **options)
    messages, options = [{"role": "user", "content": text}], {"system": "Hi", "tools": [weather]}
    ids = await remote.tokenize(messages, **options)
    assert ids == local.tokenize(messages, **options)
    for skip in (False, True):
        spelled = await remote.detokenize(np.array(ids), skip_special_tokens=skip)
        assert spelled == local.detokenize(ids, skip_special_tokens=skip)
    with pytest.raises(InvalidRequestError, match="vocabulary"):
        await remote.detokenize([10**6])
    with pytest.raises(InvalidRequestError, match="messages and options"):
        await remote.tokenize(text, system="Hi")


@pytest.mark.parametrize("normalize", [True, False])
async def test_vectors_are_the_same_over_several_requests(local, remote, normalize, monkeypatch):
    monkeypatch.setattr("llamakv.api.remote.queries._GROUP_INPUTS", 2)
    texts = ["one", "two words", "and three more"]
    ours, theirs = (
        local.embed(texts, normalize=normalize),
        await remote.embed(iter(texts), normalize=normalize),
    )
    np.testing.assert_allclose(theirs.vectors, ours.vectors, atol=0.01)
    assert (theirs.vectors.dtype, theirs.usage) == (np.float32, ours.usage)
    with pytest.raises(ContextOverflowError):
        await remote.embed("a" * 20_000)


async def test_rows_yield_to_others_and_wait_out_a_full_queue(local, remote, monkeypatch):
    monkeypatch.setattr("llamakv.api.remote.connection._LONGEST_PAUSE_SECONDS", 0.002)
    inputs = ["a", "b", "x" * 20_000, "d", "", "f", "g"]

    def refusals():
        lines = httpx2.get(f"{remote.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if 'status="429"' in line)

    with held(local):
        rows = remote.map(inputs, max_tokens=2, **ENDLESS)
        rows._fill()
        until(lambda: refusals() > 20)
        priorities = {r.settings.priority for r in list(worker_of(local).intake._requests)}
    rows = [row async for row in rows]
    assert priorities == {-1}
    assert [type(row.error) for row in rows if row.error] == [
        ContextOverflowError,
        InvalidRequestError,
    ]
    assert [row.input for row in rows if row.result] == list("abdfg")


@pytest.mark.parametrize(
    "policy",
    [DropMiddle(0.25), SlidingWindow(sinks=2), KeyDiff(), SnapKV(kernel=3), RKV()],
    ids=repr,
)
async def test_each_policy_drops_as_much_as_it_does_locally(local, remote, policy):
    options = {"max_context": 64, "overflow": policy, "max_tokens": 4, "cache": False, **ENDLESS}
    ours = local.complete(random_tokens(100), **options).result()
    theirs = await remote.complete(random_tokens(100), **options)
    assert (theirs.usage, theirs.token_ids) == (ours.usage, ours.token_ids)
    assert theirs.usage.dropped_tokens > 30


@pytest.mark.parametrize("policy", [DropOldTurns(), KeyDiff()], ids=repr)
async def test_a_long_chat_goes_on_from_its_drops_whoever_sends_it(local, remote, policy):
    options = {"max_context": 200, "overflow": policy, "cache_salt": repr(policy)}
    options |= {"regex": "ok", "thinking": False, "temperature": 0}
    ours, messages = local.conversation(**options | {"cache_salt": "local"}), []
    dropped = 0
    for turn in range(10):
        chat = remote.conversation(messages, **options)
        text = f"This is message number {turn}."
        usage, expected = (await chat.send(text)).usage, ours.send(text).result().usage
        assert usage.prompt_tokens == expected.prompt_tokens
        assert usage.dropped_tokens == expected.dropped_tokens
        assert usage.prompt_tokens - usage.cached_tokens < 70
        messages, dropped = chat.messages, dropped + usage.dropped_tokens
    assert (dropped > 200, len(messages)) == (True, 20)

    httpx2.post(f"{remote.url}/reset", json={"cache_salt": repr(policy)}).raise_for_status()
    forgotten = (await chat.send("More.")).usage
    assert forgotten.prompt_tokens > dropped > forgotten.cached_tokens == 0


@pytest.mark.parametrize(
    ("overflow", "complaint"),
    [
        ({}, "overflow.policy is missing"),
        ({"policy": "Other"}, "Use DropOldTurns"),
        ({"policy": "SnapKV", "kernel": 10**9}, "overflow.kernel is over"),
        ({"policy": "DropMiddle", "sinks": 1}, "DropMiddle has keep"),
        ({"policy": "DropMiddle", "keep": 2.0}, "between 0 and 1"),
    ],
)
def test_a_bad_policy_is_refused_by_the_server(remote, overflow, complaint):
    answer = httpx2.post(f"{remote.url}/v1/completions", json={"prompt": "a", "overflow": overflow})
    assert answer.status_code == 400
    assert complaint in answer.json()["error"]["message"]


def test_code_cannot_be_sent(remote):
    class Own(DropMiddle):
        pass

    for policy in (Own(), lambda view: [0]):
        with pytest.raises(InvalidRequestError, match="policy of your own"):
            remote.conversation(overflow=policy)


async def test_a_timeout_on_either_side_ends_the_request_there(local, remote, monkeypatch):
    with held(local):
        with pytest.raises(RequestTimeoutError):
            await remote.chat("a", timeout=0.05, **ENDLESS)
        until(lambda: all(r.cancelled for r in list(worker_of(local).intake._requests)))
        monkeypatch.setitem(local._inner._port.facts.defaults, "timeout", 0.02)
        with pytest.raises(RequestTimeoutError, match=r"timeout of 0\.02 seconds"):
            await remote.chat("a", **ENDLESS)


def test_closing_ends_a_call_that_waits(local):
    with served(local) as remote, held(local):
        waiting = spawn("test", lambda: block(remote.embed("a")))
        until(lambda: remote._client._fetches)
        block(remote.aclose())
        assert isinstance(waiting.exception(), EngineClosedError)
