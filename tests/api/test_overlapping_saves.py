"""Of the saves that overlap, the file keeps the one that began last."""

import asyncio
import threading

import pytest

from llamakv import StorageError
from llamakv.cache.tiers.container import Container
from tests.engines import until

HISTORY = [{"role": "user", "content": "A secret"}, {"role": "assistant", "content": "Kept"}]


@pytest.fixture
def overlapping(monkeypatch):
    """Begin one save, and let it go on only after other work has ended."""
    commit, reached, go_on = Container.commit, threading.Event(), threading.Event()

    def slow_at_first(*arguments):
        if not reached.is_set():
            reached.set()
            go_on.wait()
        commit(*arguments)

    async def run(save, meanwhile):
        first = asyncio.create_task(save)
        await asyncio.to_thread(until, reached.is_set)
        try:
            await meanwhile()
        finally:
            go_on.set()
            await first

    monkeypatch.setattr(Container, "commit", slow_at_first)
    return lambda save, meanwhile: asyncio.run(run(save, meanwhile))


@pytest.mark.parametrize("second", ["chat", "link/chat", "other"])
def test_an_earlier_save_never_replaces_a_later_one(engine, overlapping, tmp_path, second):
    (tmp_path / "link").symlink_to(tmp_path)
    chat = engine._inner.conversation(HISTORY)

    async def clear_and_save():
        chat.reset()
        await chat.save(tmp_path / second)

    overlapping(chat.save(tmp_path / "chat"), clear_and_save)
    assert engine.load_conversation(tmp_path / second).messages == []
    assert bool(engine.load_conversation(tmp_path / "chat").messages) == (second == "other")
    assert not list(tmp_path.glob(".llamakv-*"))


def test_an_earlier_save_counts_if_the_later_one_fails(engine, overlapping, tmp_path):
    chat = engine._inner.conversation(HISTORY)

    async def fail_to_save():
        (tmp_path / "chat").mkdir()
        with pytest.raises(StorageError):
            await chat.save(tmp_path / "chat")
        (tmp_path / "chat").rmdir()

    overlapping(chat.save(tmp_path / "chat"), fail_to_save)
    assert engine.load_conversation(tmp_path / "chat").messages == HISTORY
