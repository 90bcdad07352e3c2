"""Set the scene, run rounds of operations on it, and audit it between them."""

import asyncio
import contextlib
import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from unittest import mock

import httpx2

from benchmarks.valkey_server import Valkey
from llamakv import BusyError, Engine
from llamakv.cache.tiers import tier
from llamakv.cache.tiers.ram import RamStore
from llamakv.core import feed
from llamakv.server import create_app
from tests.engines import worker_of
from tests.server.serving import listening
from tests.soak import callers, calls, clients, histories, pictures, tiers
from tests.soak.ledger import Ledger
from tests.soak.resources import Held, check_flat
from tests.soak.scene import N_CTX, Dice, Fault, Scene, expect
from tests.tiny_adapters import write_adapter
from tests.tiny_projectors import write_projector

WEIGHTS = calls.WEIGHTS | histories.WEIGHTS | clients.WEIGHTS | tiers.WEIGHTS | pictures.WEIGHTS
WEIGHTS |= callers.WEIGHTS
_USERS, _ROUND, _SAMPLES = 8, 100, 8
_MOST_THREADS = 100
_PROJECTORS = {"gemma3": "gemma3", "qwen35": "qwen2vl_merger"}


@dataclass(frozen=True)
class Plan:
    """It ends after `operations` or, if they are given, after `minutes`."""

    seed: int = 0
    operations: int = 1000
    minutes: float | None = None
    tolerance: float = 0.02
    patience: float = 120
    """The seconds after which an operation has hung."""
    threads: int = 1
    kind: str | None = None
    """A tiny model's. It then gets a projector and adapters."""
    weights: dict[Callable, float] = field(default_factory=WEIGHTS.copy)
    """How often each operation is chosen."""


@dataclass(frozen=True)
class Report:
    operations: int
    seconds: float
    worst: float
    mean: float
    seen: Counter
    held: list[Held]


async def soak(model, folder, plan, on_round=lambda done: None):
    """Raises at the first fault."""
    async with _staged(model, folder, plan) as (scene, cold, errors):
        ledger, started = Ledger(scene, cold, plan.tolerance), time.monotonic()
        done, held = 0, []

        while len(held) < _SAMPLES:
            goal = (len(held) + 1) / _SAMPLES
            left = _ROUND if plan.minutes else round(goal * plan.operations) - done
            numbers = iter(range(done, done := done + min(_ROUND, left)))
            await _round(scene, plan, numbers)
            async with _in_time(scene, plan, "Coming to rest"):
                await ledger.audit(Dice(f"{plan.seed} audit {done}"), 10)
                minutes = (time.monotonic() - started) / 60
                if (minutes >= goal * plan.minutes) if plan.minutes else (left <= _ROUND):
                    scene.chats.clear()
                    scene.sets.clear()
                    await ledger.check_nothing_is_left()
                    tiers.prune_a_full_disk(scene)
                    held.append(Held.now(scene.engine.config.cache_store.size()))
            expect(not errors, "Nothing logs an error", *map(logging.Formatter().format, errors))
            on_round(done)
        check_flat(held)
        for name, stats in scene.engine.stats().tiers.items():
            scene.seen.update({f"{name} hits": stats.hits, f"{name} faults": stats.faults})
        return Report(
            done, time.monotonic() - started, ledger.worst, ledger.mean, +scene.seen, held
        )


async def _round(scene, plan, numbers):
    try:
        async with asyncio.TaskGroup() as users:
            for _ in range(_USERS):
                users.create_task(_user(scene, plan, numbers))
    except ExceptionGroup as group:
        first = group.exceptions[0]  # The others may only have been cancelled halfway.
    else:
        return
    raise first


async def _user(scene, plan, numbers):
    weights = {o: w for o, w in plan.weights.items() if plan.kind or o not in pictures.WEIGHTS}
    for number in numbers:
        dice = Dice(f"{plan.seed} {number}")
        (operation,) = dice.choices(list(weights), list(weights.values()))
        scene.seen[operation.__name__] += 1
        name = f"Operation {number} of seed {plan.seed}, {operation.__name__},"
        try:
            async with _in_time(scene, plan, name):
                await operation(scene, dice)
        except Exception as error:
            if not (isinstance(error, BusyError) and "queue is full" in str(error)):
                error.add_note(f"{name} failed.")
                raise
            scene.seen["busy"] += 1
        # Of threads that it did not start, `threading` misses live ones and lists ended ones.
        threads = len(sys._current_frames())
        expect(threads < _MOST_THREADS, "Threads do not pile up", name, threading.enumerate())


@contextlib.asynccontextmanager
async def _in_time(scene, plan, name):
    try:
        async with asyncio.timeout(plan.patience):
            yield
    except TimeoutError as error:
        raise Fault(f"{name} hangs: {scene.engine.stats().requests}") from error


def _fittings(model, folder, kind):
    if kind is None:
        return {}
    projector = write_projector(_PROJECTORS.get(kind, "mlp"), folder / "projector.gguf")
    adapters = {
        name: write_adapter(model, folder / f"{name}.gguf", seed, architecture=kind)
        for seed, name in enumerate("xy")
    }
    return {"projector": projector, "adapters": adapters}


@contextlib.asynccontextmanager
async def _staged(model, folder, plan):
    async with contextlib.AsyncExitStack() as stack:
        # So that short replies pause, and a tier that has failed is soon back.
        stack.enter_context(mock.patch.object(feed, "MAX_LAG", 12))
        stack.enter_context(mock.patch.object(tier, "_FIRST_REST_SECONDS", 0.02))
        stack.enter_context(mock.patch.object(tier, "_LONGEST_REST_SECONDS", 0.1))
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        logging.root.addHandler(errors := BufferingHandler(1 << 30))
        errors.setLevel(logging.ERROR)
        stack.callback(logging.root.removeHandler, errors)

        valkey = stack.enter_context(Valkey(folder))
        both = {"n_ctx": N_CTX, "n_threads": plan.threads} | _fittings(model, folder, plan.kind)
        cold = await stack.enter_async_context(
            Engine(model, parallel=1, speculation=False, cache_ram_size=0, **both)
        )
        # Each tier holds a few pools' worth, or a few dozen recurrent states.
        pool = max(N_CTX * worker_of(cold).session.loaded.context.cell_bytes, 400_000)
        engine = Engine(
            model,
            parallel=4,
            max_queue=6,
            n_seq_max=8,
            n_batch=128,
            cache_ram_size=pool,
            cache_dir=folder / "kv",
            cache_dir_size=2 * pool,
            cache_url=valkey.url,
            cache_url_size=4 * pool,
            cache_store=tiers.Unreliable("own", RamStore(12 * pool), plan.seed),
            cache_secret="a secret for the soak",
            **both,
        )
        await stack.enter_async_context(engine)
        ram = worker_of(engine).session.tiers.links[0].tier
        ram._store = tiers.Unreliable("ram", ram._store, plan.seed)
        url = stack.enter_context(listening(create_app(engine, max_stored_size=20_000)))
        limits = httpx2.Limits(max_keepalive_connections=0)
        http = httpx2.AsyncClient(base_url=url, trust_env=False, timeout=None, limits=limits)
        scene = Scene(model, engine, await stack.enter_async_context(http), folder, valkey)
        yield scene, cold, errors.buffer
