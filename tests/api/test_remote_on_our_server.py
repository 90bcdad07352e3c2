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
    OutputError,
    RemoteEngine,
    RequestOptions,
    RequestTimeoutError,
    SlidingWindow,
    SnapKV,
)
from llamakv.api.remote import bodies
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
    options = {"parallel": 2, "max_queue": 1, "speculation": False}
    with BlockingEngine(tiny_model(), n_threads=1, **options) as engine:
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


@pytest.mark.parametrize("options", [{}, {"normalize": False}, {"dimensions": 8, "truncate": 6}])
async def test_vectors_are_the_same_over_several_requests(local, remote, options, monkeypatch):
    monkeypatch.setattr("llamakv.api.remote.queries._GROUP_INPUTS", 2)
    texts = ["one", [40, 41], "and three more"]
    ours, theirs = local.embed(texts, **options), await remote.embed(iter(texts), **options)
    np.testing.assert_allclose(theirs.vectors, ours.vectors, atol=0.01)
    assert (theirs.vectors.dtype, theirs.usage) == (np.float32, ours.usage)
    assert theirs.truncated == ours.truncated == ((2,) if "truncate" in options else ())
    with pytest.raises(ContextOverflowError, match="Its input 0 is your 2"):
        await remote.embed(["a", "b", "c" * 20_000])


async def test_a_ranking_is_the_same_over_several_requests(monkeypatch):
    monkeypatch.setattr("llamakv.api.remote.queries._GROUP_INPUTS", 2)
    query, texts = "Who keeps bees?", ["It rains.", "Bob mends bikes.", "Ann keeps bees. " * 9]
    with (
        BlockingEngine("cross-encoder/ms-marco-MiniLM-L6-v2", n_threads=1) as local,
        served(local) as remote,
    ):
        ours = local.rerank(query, texts, truncate=24)
        theirs = await remote.rerank(query, texts, truncate=24)
    np.testing.assert_allclose(theirs.scores, ours.scores, atol=0.05)
    assert (theirs.order[0], theirs.truncated, theirs.usage) == (2, (2,), ours.usage)


async def test_scores_and_verdicts_are_the_same(local, remote):
    messages, continuations = [{"role": "user", "content": "Hi"}], ["Héllo", np.array([40, 41])]
    for prompt, options in [
        ("<|im_start|>", {"add_bos": False, "parse_special": False, "top_logprobs": 2}),
        (messages, {"system": "Be brief.", "tools": [weather]}),
    ]:
        ours = local.score(prompt, continuations, cache=False, **options)
        theirs = await remote.score(prompt, continuations, cache=False, **options)
        assert [s.token_ids for s in theirs] == [s.token_ids for s in ours]
        assert [s.logprob for s in theirs] == pytest.approx([s.logprob for s in ours], abs=0.05)
        assert len(theirs[0].logprobs[0].top_logprobs) == options.get("top_logprobs", 0)
    labels = ["a", "b"]
    ours = local.classify("Hi", labels, cache=False)
    shares = pytest.approx(ours.probabilities, abs=0.01)
    assert (await remote.classify("Hi", labels, cache=False)).probabilities == shares
    good, bad = [row async for row in remote.map(["Hi", "x" * 20_000], labels=labels, cache=False)]
    assert (good.result.text, good.result.parsed.probabilities) == (ours.label, shares)
    assert isinstance(bad.error, ContextOverflowError)
    with pytest.raises(InvalidRequestError, match="temperature has no effect"):
        await remote.score("a", ["b"], temperature=0)


@pytest.mark.parametrize("count", [0, 1])
async def test_a_completion_has_only_the_alternatives_that_were_asked_for(remote, count):
    options = {"logprobs": True, "top_logprobs": count, "logit_bias": {65: 100}, "max_tokens": 2}
    result = await remote.complete("a", **options)
    assert [len(entry.top_logprobs) for entry in result.logprobs] == [count] * 2


async def test_whole_json_that_fails_validation_is_not_called_cut_off(remote):
    twice = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    with pytest.raises(OutputError, match="non-unique"):
        await remote.chat("a", schema=twice | {"uniqueItems": True})
    with pytest.raises(OutputError, match="cut off after 2 tokens"):
        await remote.chat("a", schema=twice, max_tokens=2)


async def test_every_option_can_be_sent_or_is_known_not_to(local, remote):
    sampling = {"typical_p": 0.5, "xtc_probability": 1, "xtc_threshold": 0.01, "min_keep": 2}
    sampling |= {"dry_multiplier": 2, "dry_sequence_breakers": ["a"], "dry_allowed_length": 0}
    options = {"max_tokens": 12, "seed": 1, "cache": False, "ignore_eos": True, **sampling}
    ours = local.complete("Once", **options).result()
    assert (await remote.complete("Once", **options)).token_ids == ours.token_ids
    sent = {*bodies._AS_THEY_ARE, *bodies._LLAMAKV_ONLY, *bodies._TRANSLATED}
    assert RequestOptions.__annotations__.keys() - sent == {"logits_processor", "explain_cache"}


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
    assert theirs.usage == ours.usage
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
