"""A lookup, and an engine's start, beside 100,000 stored chunks."""

import contextlib
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.track import Setup
from benchmarks.verdicts import verdicts
from llamakv import BlockingEngine
from llamakv.cache.tiers.disk import DiskStore
from llamakv.cache.tiers.keys import BLOCK
from llamakv.cache.tiers.tier import Extension, Tier

_PROMPTS, _BLOCKS = 8334, 12


def run(setup: Setup, rounds: int) -> bool:
    """The chunks have real keys, but no KV: that would be 600 GB, and a lookup reads none of it."""
    with tempfile.TemporaryDirectory() as root:
        full, empty = Path(root, "full"), Path(root, "empty")
        with contextlib.closing(DiskStore(full, 1 << 40)) as store:
            tier = Tier(store, bytes(32), checkpoints=False)
            for n in range(_PROMPTS):
                extension = Extension(tier, tier.keys(None, _prompt(n)))
                for start in range(0, _BLOCKS * BLOCK, BLOCK):
                    extension.add_cells(start, start + BLOCK, b"")
        with contextlib.closing(DiskStore(full, 1 << 40)) as store:
            tier = Tier(store, bytes(32), checkpoints=False)
            lookups = sorted(_look_up(tier, _prompt(n)[:3000]) for n in range(0, _PROMPTS, 20))
        starts = [[_start(setup, folder) for folder in (full, empty)] for _ in range(3 * rounds)]
    beside, without = map(statistics.median, zip(*starts, strict=True))
    middle, slow = statistics.median(lookups), lookups[len(lookups) * 99 // 100]
    return verdicts(
        f"Lookup among {_PROMPTS * _BLOCKS:,} chunks",
        {
            f"3,000 tokens: {1e3 * middle:.2f} ms, 99th percentile {1e3 * slow:.2f} ms; "
            "target 5 ms": slow < 0.005,
            f"Start to first token: {beside:.3f} s, and {without:.3f} s with an empty folder; "
            "target no slower (5%)": beside < 1.05 * without,
        },
    )


def _prompt(n: int) -> list[int]:
    return random.Random(n).choices(range(49_000), k=_BLOCKS * BLOCK)


def _look_up(tier: Tier, tokens: list[int]) -> float:
    started = time.perf_counter()
    if tier.find(tier.keys(None, tokens), 0).matched != len(tokens):
        raise RuntimeError("The lookup missed.")
    return time.perf_counter() - started


def _start(setup: Setup, folder: Path) -> float:
    started = time.perf_counter()
    with BlockingEngine(setup.model, n_threads=setup.threads, cache_dir=folder) as engine:
        engine.complete(setup.texts.take(8, time.time_ns()), max_tokens=1).result()
        return time.perf_counter() - started
