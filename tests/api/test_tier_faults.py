"""A fault in a tier costs a recompute and one warning."""

import contextlib
import ctypes
import logging
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading

import pytest

from benchmarks.valkey_server import Valkey
from llamakv import StorageError
from llamakv.cache.tiers import envelope, tier
from llamakv.cache.tiers.disk import DiskStore
from llamakv.worker.tiering import link, saver
from tests.api.test_reuse import SCORED
from tests.api.test_tiers import Own
from tests.engines import assert_like_cold, check_cache, random_tokens, until, worker_of

PROMPT = random_tokens(700)
CHILD = """
import logging, os, signal, sys, pathlib
from llamakv import BlockingEngine
from tests.engines import random_tokens
logging.basicConfig(format="%(name)s %(message)s")
model, folder, seeds, before = sys.argv[1:]
exec(before)
with BlockingEngine(model, cache_dir=folder, n_threads=1, cache_dir_size="3MB") as engine:
    for seed in eval(seeds):
        print(engine.prefill(random_tokens(700, seed)).result().usage.cached_tokens, flush=True)
"""


@pytest.fixture
def cached(open_engine, tiny_model, caplog):
    """Ask a new engine twice. Returns the tokens that it had cached, and its warnings."""

    def ask(kind="llama", **options):
        caplog.clear()
        with open_engine(tiny_model(kind), **options) as engine:
            result = engine.complete(PROMPT, **SCORED).result()
            assert_like_cold(engine, PROMPT, result)
            engine.complete([1, *PROMPT], **SCORED).result()
            check_cache(engine)
        records = [r for r in caplog.records if r.levelno > logging.INFO and r.name == "llamakv"]
        return result.usage.cached_tokens, len(records)

    return ask


@pytest.fixture
def child(tiny_model, tmp_path):
    def start(seeds, before="", **options):
        command = [sys.executable, "-c", CHILD, tiny_model(), tmp_path / "kv", seeds, before]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, **pipes, **options)

    return start


def outcome(process):
    out, err = process.communicate()
    warnings = sum(line.startswith("llamakv ") for line in err.splitlines())
    return process.returncode, list(map(int, out.split())), warnings


def verify(folder):
    store = DiskStore(folder, 0)
    try:
        return store.verify()
    finally:
        store.close()


def files_at(folder, start):
    files = folder.glob("*/chunks/*/*")
    return [path for path in files if envelope.describe(path.read_bytes()).start == start]


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(flip(path.read_bytes(), 5)),
        lambda path: path.write_bytes(flip(path.read_bytes(), 300)),
        lambda path: path.write_bytes(flip(path.read_bytes(), 90_000)),
        lambda path: os.truncate(path, 5000),
        lambda path: os.truncate(path, 0),
        lambda path: path.unlink(),
        lambda path: path.write_bytes(files_at(path.parents[3], 0)[0].read_bytes()),
    ],
    ids=["version", "key", "state", "cut", "empty", "deleted", "swapped"],
)
def test_a_damaged_chunk_is_computed_again_and_replaced(cached, tmp_path, damage):
    assert cached(cache_dir=tmp_path) == (0, 0)
    for path in files_at(tmp_path, 256):
        damage(path)
    assert cached(cache_dir=tmp_path) == (256, 1)
    assert cached(cache_dir=tmp_path) == (699, 0)


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35"])
def test_whole_bytes_that_llama_cpp_cannot_read_are_computed_again(cached, tmp_path, kind):
    cached(kind, cache_dir=tmp_path)
    for path in files_at(tmp_path, 256):
        chunk = envelope.describe(data := path.read_bytes())
        state = bytes(envelope.unseal(chunk, data, None))
        path.write_bytes(envelope.seal(chunk, state[: len(state) // 2], None))
    assert cached(kind, cache_dir=tmp_path) == (0 if kind == "qwen35" else 256, 1)
    assert cached(kind, cache_dir=tmp_path) == (699, 0)


@pytest.mark.parametrize("content", [None, b"", random.Random(0).randbytes(9000)])
def test_a_deleted_or_damaged_index_is_rebuilt_from_the_files(cached, tmp_path, content):
    cached(cache_dir=tmp_path)
    (index,) = tmp_path.glob("*/index.sqlite*")
    index.unlink() if content is None else index.write_bytes(content)
    assert cached(cache_dir=tmp_path) == (699, 1)


def test_a_folder_that_is_deleted_under_a_running_engine_is_made_again(open_engine, tmp_path):
    with open_engine(cache_dir=tmp_path / "kv") as engine:
        engine.prefill(PROMPT).result()
        until(lambda: engine.stats().tiers["disk"].bytes > 700 * 512)
        (tmp_path / "kv").rename(tmp_path / "gone")
        engine.prefill([1, *PROMPT]).result()
    assert verify(tmp_path / "kv") == (3, 0)


def test_a_cache_dir_that_is_a_file_costs_only_the_cache(cached, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert cached(cache_dir=tmp_path / "file") == (0, 1)
    assert (tmp_path / "file").read_text() == "mine"


def test_files_are_private_to_the_user_whatever_the_umask(child, tmp_path):
    assert outcome(child("[0]", "os.umask(0)")) == (0, [0], 0)
    paths = [tmp_path / "kv", *tmp_path.glob("kv/*"), *tmp_path.glob("kv/*/chunks/**/*")]
    assert len(paths) > 5
    assert not [
        path for path in [*paths, *tmp_path.glob("kv/*/index*")] if path.stat().st_mode & 0o77
    ]


@pytest.mark.parametrize("moment", ["write_bytes", "replace"])
def test_a_kill_in_the_middle_of_a_write_leaves_a_cache_that_works(child, tmp_path, moment):
    kill = f"""
real = pathlib.Path.{moment}
def dying(path, argument):
    real(path, argument[:99] if isinstance(argument, bytes) else argument)
    if path.parent.name == "drafts":
        os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.{moment} = dying
"""
    assert outcome(child("[0]")) == (0, [0], 0)
    assert outcome(child("[1]", kill))[0] == -signal.SIGKILL
    assert outcome(child("[0, 1]")) == (0, [700, 0], 0)
    assert verify(tmp_path / "kv") == (6, 0)


@pytest.mark.parametrize("room", [100, 100_000], ids=["not even for the index", "some"])
def test_a_full_disk_still_serves_what_it_holds(child, tmp_path, room):
    outcome(child("[0]"))
    full = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    assert outcome(child("[1, 2, 0]", full)) == (0, [0, 0, 700], 1)
    assert verify(tmp_path / "kv") == (3, 0)
    assert not list(tmp_path.glob("kv/*/drafts/*"))


def test_a_read_only_folder_still_serves_what_it_holds(child, tmp_path):
    def obey_permissions():
        if os.geteuid() == 0:  # PR_CAPBSET_DROP of CAP_DAC_OVERRIDE, for this child alone.
            ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)

    outcome(child("[0]"))
    for path in tmp_path.rglob("*"):
        path.chmod(0o500 if path.is_dir() else 0o400)
    assert outcome(child("[1, 2, 0]", preexec_fn=obey_permissions)) == (0, [0, 0, 700], 1)


def test_processes_share_a_folder_and_its_budget(child, tmp_path):
    children = [child(f"[(n * {step}) % 20 for n in range(40)]") for step in (1, 3, 7)]
    assert [(status, warnings) for status, _, warnings in map(outcome, children)] == [(0, 0)] * 3
    files = list(tmp_path.glob("kv/*/chunks/*/*"))
    assert 2.5e6 < sum(path.stat().st_size for path in files) <= 3e6
    assert verify(tmp_path / "kv") == (len(files), 0)


def test_a_valkey_that_is_down_or_frozen_is_done_without(cached, open_engine, tmp_path):
    with Valkey(tmp_path) as server:
        cached(cache_url=server.url)
        server.process.send_signal(signal.SIGSTOP)
        assert cached(cache_url=server.url) == (0, 1)
    assert cached(cache_url=server.url) == (0, 1)
    with pytest.raises(StorageError, match="valkey cache could not be cleared"):
        open_engine(cache_url=server.url).reset(cache_salt="a")


@pytest.mark.parametrize("secret", [None, b"x" * 32], ids=["checksummed", "another key"])
def test_bytes_that_we_did_not_sign_never_reach_llama_cpp(cached, valkey, secret):
    cached(cache_url=valkey.url)
    for key in valkey.client.keys("*:data:*"):
        chunk = envelope.describe(data := valkey.client.get(key))
        state = data[len(envelope.seal(chunk, b"", None)) - 32 : -32]
        valkey.client.set(key, envelope.seal(chunk, state, secret))
    assert cached(cache_url=valkey.url) == (0, 1)
    assert cached(cache_url=valkey.url) == (699, 0)


def test_engines_share_valkey_if_they_share_a_secret(cached, valkey, monkeypatch, tmp_path):
    monkeypatch.delenv("LLAMAKV_CACHE_SECRET")
    monkeypatch.setenv("LLAMAKV_HOME", str(tmp_path))
    assert [cached(cache_url=valkey.url) for _ in range(2)] == [(0, 0), (699, 0)]
    assert cached(cache_url=valkey.url, cache_secret="another long secret") == (0, 0)
    assert (tmp_path / "cache-secret").stat().st_mode & 0o77 == 0
    kept = (tmp_path / "cache-secret").read_text()
    assert cached(cache_url=valkey.url, cache_secret=kept) == (699, 0)


def test_a_store_that_hangs_or_raises_is_given_up_on(cached, monkeypatch):
    cached(cache_store=(store := Own()))
    monkeypatch.setattr(link, "PATIENCE_SECONDS", 0.2)
    store.open.clear()
    try:
        assert cached(cache_store=store) == (0, 1)
    finally:
        store.open.set()
    store.around = lambda key: 1 / 0
    assert cached(cache_store=store) == (0, 1)


def test_a_store_whose_writes_hang_holds_up_no_reset(open_engine, monkeypatch):
    monkeypatch.setattr(link, "PATIENCE_SECONDS", 0.05)
    store, leave = Own(), threading.Event()
    store.write = lambda *_: leave.wait()
    with open_engine(cache_store=store) as engine:
        engine.prefill(PROMPT).result()
        until(
            lambda: (
                engine.stats().tiers["own"].faults or not worker_of(engine).session.tiers.unfinished
            )
        )
        with pytest.raises(StorageError, match="no answer"):
            engine.reset(cache_salt=None)
    leave.set()


def test_what_waits_for_a_slow_store_is_bounded(open_engine, monkeypatch):
    monkeypatch.setattr(saver, "_BACKLOG", 200_000)
    monkeypatch.setattr(saver, "_MOST_BACKLOG", 500_000)
    store, leave, written = Own(), threading.Event(), []
    store.write = lambda _, data: leave.wait() and not written.append(len(data))
    with open_engine(cache_store=store, n_ctx=1024) as engine:
        try:
            for seed in range(8):  # 358 kB each, and each pushes the one before out.
                engine.prefill(random_tokens(700, seed)).result()
            engine.reset()
            assert engine.stats().tiers["own"].faults
        finally:
            leave.set()
    assert 500_000 <= sum(written) < 700_000


def test_work_that_ends_while_a_tier_rests_is_written_afterwards(open_engine, monkeypatch):
    monkeypatch.setattr(tier, "_FIRST_REST_SECONDS", 0.3)
    (store := Own()).size = lambda: 1 / 0
    engine = open_engine(cache_store=store)
    until(lambda: engine.stats().tiers["own"].faults)
    del store.size
    engine.prefill(PROMPT).result()
    until(lambda: store.size() > 700 * 512)


def test_a_damaged_count_in_the_index_does_not_stop_the_writes(cached, tmp_path):
    cached(cache_dir=tmp_path)
    with contextlib.closing(sqlite3.connect(next(tmp_path.glob("*/index.sqlite")))) as index, index:
        index.execute("UPDATE totals SET size = size + (1 << 50)")
    cached("gemma3", cache_dir=tmp_path)
    assert cached("gemma3", cache_dir=tmp_path) == (699, 0)


def test_a_bad_url_or_a_missing_package_says_what_to_do(open_engine, monkeypatch):
    with pytest.raises(StorageError, match="valkey://"):
        open_engine(cache_url="localhost:6379")
    monkeypatch.setitem(sys.modules, "valkey", None)
    with pytest.raises(StorageError, match=r"pip install '\.\[valkey\]'"):
        open_engine(cache_url="valkey://127.0.0.1:1")
