"""Several models behind one server."""

import asyncio
import shutil

import httpx2
import pytest

from llamakv import BusyError, EngineConfig
from llamakv.server import ModelPool, create_app
from llamakv.server import pool as pool_module
from tests.engines import worker_of
from tests.server.serving import HELLO, events

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def make_pool(tiny_model):
    models, config = dict.fromkeys("abc", tiny_model()), EngineConfig(n_threads=1)
    return lambda given=models, **options: ModelPool(given, config=config, **options)


def client_of(pool):
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(create_app(pool)), base_url="http://x")


async def touch(pool, name):
    async with pool.use(pool.find(name)) as engine:
        return engine


async def test_only_allowed_models_load_and_only_on_first_use(make_pool, tiny_model, tmp_path):
    other = shutil.copy(tiny_model(), tmp_path / "other.gguf")
    async with make_pool() as pool, client_of(pool) as http:
        for path in ("/v1/chat/completions", "/load_model"):
            for model, status in (str(other), 404), (None, 400):
                response = await http.post(path, json={"model": model})
                assert (response.status_code, "has: a, b, c" in response.text) == (status, True)
        assert (await http.get("/cache?model=a")).status_code == 409
        assert pool.engines() == {}
        body = {"model": "b", "messages": HELLO, "max_tokens": 1}
        assert (await http.post("/v1/chat/completions", json=body)).json()["model"] == "b"
        assert list(pool.engines()) == ["b"]
        assert len(set(await asyncio.gather(touch(pool, "a"), touch(pool, "a")))) == 1


async def test_loading_reports_progress_and_unloading_spares_a_running_request(make_pool):
    async with make_pool() as pool, client_of(pool) as http:
        *progress, last = events(await http.post("/load_model", json={"model": "a"}))
        assert {event["stage"] for event in progress} == {"load", "warmup"}
        assert last == {"status": "ready", "model": "a", "cached": False}
        async with pool.use(pool.find("a")) as engine:
            assert (await http.post("/unload_model", json={"model": "a"})).status_code == 409
        assert (await http.post("/unload_model", json={"model": "a"})).is_success
        assert engine.health().state == "closed"


async def test_a_load_that_fails_ends_its_stream_with_the_cause(make_pool, tmp_path):
    (broken := tmp_path / "broken.gguf").write_bytes(b"not a model" * 9)
    async with make_pool({"a": broken, "b": broken}) as pool, client_of(pool) as http:
        (event,) = events(await http.post("/load_model", json={"model": "a"}))
        assert (event["status"], "GGUF" in event["message"]) == ("error", True)


async def test_an_idle_model_leaves_but_no_busy_or_pinned_one(make_pool, tiny_model):
    async with (
        make_pool(idle_seconds=1e-3) as pool,
        make_pool(tiny_model(), idle_seconds=1e-3) as one,
    ):
        await touch(pool, "a")
        async with pool.use(pool.find("a")):
            idle = await touch(pool, "b")
            await asyncio.wrap_future(worker_of(idle).ended)
            assert list(pool.engines()) == ["a"]
        assert not await one.unload(one.find(None))
        assert list(one.engines()) == ["tiny"]


async def test_short_memory_unloads_the_least_recent_idle_model(make_pool, monkeypatch):
    async with make_pool() as pool:
        room = 2
        monkeypatch.setattr(pool_module, "free_memory", lambda: (len(pool.engines()) < room) << 40)
        for name in "abac":
            await touch(pool, name)
        assert list(pool.engines()) == ["a", "c"]
        room = 1
        async with pool.use(pool.find("a")) as busy:
            with pytest.raises(BusyError, match="no memory for b while a is answering"):
                await touch(pool, "b")
            assert busy.health()


async def test_a_dead_worker_is_replaced(make_pool):
    async with make_pool() as pool:
        dead = await touch(pool, "a")
        worker_of(dead).session.stepper.step = lambda: 1 / 0
        dead.prefill("x")
        await asyncio.wrap_future(worker_of(dead).ended)
        assert (await touch(pool, "a")).health()


async def test_a_load_outlives_its_caller_and_closing_waits_for_an_unload(make_pool):
    async with make_pool() as pool:
        impatient = asyncio.create_task(touch(pool, "a"))
        await asyncio.sleep(0)
        impatient.cancel()
        engine = await pool.find("a").loading
        assert pool.engines() == {"a": engine}
        unloading = asyncio.create_task(pool.unload(pool.find("a")))
        await asyncio.sleep(0)
    assert worker_of(engine).ended.done()
    assert await unloading


async def test_a_salt_is_erased_from_disk_while_no_model_is_loaded(tiny_model, tmp_path):
    models = {"a": tiny_model(), "b": tiny_model("gemma3")}
    pool = ModelPool(models, config=EngineConfig(n_threads=1, cache_dir=tmp_path))
    body = {"model": "b", "prompt": "secret text " * 10, "max_tokens": 1, "cache_salt": "t"}
    async with pool, client_of(pool) as http:
        cached = []
        for reset in ({}, {"cache_salt": "t"}, {}):
            usage = (await http.post("/v1/completions", json=body)).json()["usage"]
            cached.append(usage["prompt_tokens_details"]["cached_tokens"] > 0)
            assert (await http.post("/unload_model", json={"model": "b"})).is_success
            assert (await http.post("/reset", json=reset)).is_success
        assert cached == [False, True, False]


async def test_a_projector_that_is_turned_off_is_not_fetched(tiny_model, monkeypatch):
    asked = []
    monkeypatch.setattr(pool_module, "resolve", lambda path, _, **how: asked.append(how) or path)
    async with ModelPool(tiny_model(), config=EngineConfig(n_threads=1, projector=False)):
        assert asked == [{"projector": False}]


async def test_a_lone_model_takes_more_context_and_the_list_says_how_much(
    make_pool, tiny_model, monkeypatch
):
    async def listed(pool):
        async with pool, client_of(pool) as http:
            await touch(pool, "a")
            return [
                model["context_length"] for model in (await http.get("/v1/models")).json()["data"]
            ]

    monkeypatch.setenv("LLAMAKV_FREE_RAM", "400MiB")
    path = tiny_model(context_length=1 << 20)
    (alone,) = await listed(make_pool({"a": path}))
    among_others, unloaded = await listed(make_pool({"a": path, "b": path}))
    assert (alone > 2 * among_others > 48_000, unloaded) == (True, None)
