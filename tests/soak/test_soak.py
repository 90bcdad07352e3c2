"""A short soak finds nothing, and finds each fault that is planted."""

import asyncio
import contextlib
import gc
import os
import threading
from dataclasses import replace

import pytest

from llamakv.api.chat.history import History
from llamakv.api.saved.order import SaveOrder
from llamakv.cache.pool import Pool
from llamakv.cache.tiers import keys
from llamakv.cache.tiers.valkey import ValkeyStore
from llamakv.core.feed import Feed
from llamakv.native import sequences
from llamakv.output.compiler import Compiler
from llamakv.worker.scheduling.scheduler import Scheduler
from llamakv.worker.worker import Worker
from tests.soak import calls, histories, tiers
from tests.soak.run import Plan, soak
from tests.soak.scene import Fault


@pytest.fixture
def run(tiny_model, tmp_path):
    def run_(kind=None, **plan):
        return asyncio.run(soak(tiny_model(kind or "llama"), tmp_path, Plan(kind=kind, **plan)))

    gc.freeze()  # A soak collects often, and a test session has a large heap.
    yield run_
    gc.unfreeze()


@pytest.fixture
def after(monkeypatch):
    """Make a method do something more."""

    def plant(owner, name, extra):
        real = getattr(owner, name)

        def planted(*arguments, **options):
            real(*arguments, **options)
            extra(*arguments)

        monkeypatch.setattr(owner, name, planted)

    return plant


@pytest.fixture
def finds(run):
    def finds_(promise, *operations, count=48, **plan):
        with pytest.raises(Fault, match=promise):
            run(operations=count, weights=dict.fromkeys(operations, 1), **plan)

    return finds_


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_a_short_soak_reaches_every_tier_and_finds_nothing(run, kind):
    seen = run(kind, operations=240).seen
    wanted = ["compared", "drops", "finish cancelled", "openai", "pool hits", "ram hits"]
    wanted += ["disk hits", "own hits", "ram faults", "own faults", "valkey hits", "look"]
    wanted += ["on_trio", "blocking", "interrupted", "pruned full disk"]
    assert [name for name in wanted if not seen[name]] == []


def test_it_finds_a_share_that_lacks_a_cell(after, finds):
    def lose_first_cell(memory, source, target, length):
        if length > 1:
            sequences.remove_cells(memory._memory, target, 0, 1)

    after(sequences.Sequences, "share", lose_first_cell)
    finds("An answer is a cold run's", calls.chat)


def test_it_finds_logprobs_that_are_all_a_little_off(monkeypatch, finds):
    finish = Feed.finish

    def shifted(feed, result):
        if result.usage.cached_tokens and result.logprobs:
            entries = [replace(e, logprob=e.logprob - 0.01) for e in result.logprobs]
            result = replace(result, logprobs=entries)
        finish(feed, result)

    monkeypatch.setattr(Feed, "finish", shifted)
    finds("on average", calls.chat, count=160)


def test_it_finds_a_leaked_sequence(monkeypatch, finds):
    release, leaks = Pool.release, [True]

    def leaky(pool, sequence, **options):
        if not (leaks and leaks.pop()):
            release(pool, sequence, **options)

    monkeypatch.setattr(Pool, "release", leaky)
    finds("No sequence leaks", calls.complete)


def test_it_finds_a_salt_that_is_left_out_of_a_key(monkeypatch, finds):
    monkeypatch.setattr(keys, "tenant_of", lambda salt: bytes(16))
    finds("Salts never share|A reset leaves nothing", calls.stranger)


def test_it_finds_a_leaked_request(after, finds):
    kept = []
    after(Scheduler, "finish", lambda _, request, outcome: kept.append(request))
    finds("No request leaks", calls.complete)


def test_it_finds_a_truncation_that_keeps_too_much(monkeypatch, finds):
    truncate = History._truncate
    monkeypatch.setattr(History, "_truncate", lambda chat, turn, n: truncate(chat, turn, n + 1))
    finds("What was heard stays", histories.interrupt)


def test_it_finds_a_paused_reply_that_never_resumes(monkeypatch, finds):
    monkeypatch.setattr(Worker, "resume", lambda *_: None)
    finds("hangs", calls.long_reply, count=400, patience=1.5)


def test_it_finds_a_save_that_replaces_a_later_one(monkeypatch, finds):
    monkeypatch.setattr(SaveOrder, "replace", lambda _, draft, path: draft.replace(path))
    finds("keeps the last save", histories.save_twice, count=400)


def test_it_finds_chunks_that_a_reset_leaves_in_valkey(monkeypatch, finds):
    monkeypatch.setattr(ValkeyStore, "_remove_unlisted", lambda *_: None)
    finds("nothing in Valkey", tiers.erase_after_eviction, count=400)


def test_it_finds_a_cycle_through_llguidance(monkeypatch, finds):
    monkeypatch.setattr(Compiler, "close", lambda own: setattr(own.tokens, "owner", own))
    finds("closed engine is freed", calls.second_engine, count=8)


@pytest.mark.parametrize("kind", ["handles", "threads", "megabytes"])
def test_it_finds_a_leaked_resource(after, finds, kind):
    with contextlib.ExitStack() as stack:
        stack.callback((end := threading.Event()).set)
        leaks = {
            "handles": lambda *_: stack.callback(os.close, os.open(os.devnull, os.O_RDONLY)),
            "threads": lambda *_: threading.Thread(target=end.wait).start(),
            "megabytes": lambda *_: stack.callback(len, os.urandom(1) * (2 << 20)),
        }
        after(Scheduler, "finish", leaks[kind])
        finds(f"{kind} is flat", calls.complete)
