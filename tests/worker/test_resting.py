"""The pages that lookups bring back are released, but not while a reply waits to be delivered."""

import pytest

from llamakv.worker import worker
from tests.engines import random_tokens, until, worker_of


@pytest.fixture
def counting(open_engine, monkeypatch):
    """An engine, and how many tokens it had decoded at each release."""
    engine, releases = open_engine(n_ctx=1024), []
    session = worker_of(engine).session
    model = session.loaded.model
    monkeypatch.setattr(model, "packs_nearly_all", True)
    monkeypatch.setattr(
        model, "release_file_pages", lambda: releases.append(session.stepper.work.decoded_tokens)
    )
    return engine, releases


def ask(engine, seed):
    engine.complete(random_tokens(500, seed), max_tokens=1, cache=False).result()


def test_in_a_pause(counting):
    engine, releases = counting
    ask(engine, 0)
    until(lambda: releases == [500])


def test_with_no_pause_only_when_it_is_overdue(counting, monkeypatch):
    monkeypatch.setattr(worker, "_IDLE_SECONDS", 60)
    engine, releases = counting
    for seed in range(9):
        ask(engine, seed)
    until(lambda: releases == [4500])
