"""What llamakv itself costs: its share of a step, and its memory. Run in a fresh process."""

import asyncio
import logging
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from benchmarks.verdicts import verdicts
from llamakv import Engine

_MB = 1e6


class _BufferSizes(logging.Handler):
    """Adds up the buffers, other than the weights, that llama.cpp reports."""

    total = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        found = re.search(r"(KV|compute|output) buffer size = +([\d.]+) MiB", record.getMessage())
        self.total += float(found[2]) * 2**20 if found else 0


async def _outside_share(engine: Engine, temperature: float) -> float:
    before = engine.stats()
    async for _ in engine.chat(
        "Write a long story.", max_tokens=512, ignore_eos=True, temperature=temperature, seed=0
    ):
        pass
    after = engine.stats()
    inside = after.decode_seconds - before.decode_seconds
    return 1 - inside / (after.busy_seconds - before.busy_seconds)


async def _measure(model: Path, threads: int) -> bool:
    buffers, logger = _BufferSizes(), logging.getLogger("llamakv.llama_cpp")
    logger.addHandler(buffers)
    logger.setLevel(logging.INFO)
    text = "\n".join(topics[name] for name in sorted(topics))
    resident = []
    # The RAM tier grows to its own budget, which would hide a leak.
    async with Engine(model, n_threads=threads, cache_ram_size=0) as engine:
        logger.setLevel(logging.WARNING)
        greedy, sampled = await _outside_share(engine, 0), await _outside_share(engine, 0.7)
        await engine.chat(text[:8000], max_tokens=1)
        for first in range(0, 1000, 10):
            prompts = [text[200 * n : 200 * n + 100] for n in range(first, first + 10)]
            await asyncio.gather(*(engine.chat(prompt, max_tokens=4) for prompt in prompts))
            resident.append(psutil.Process().memory_info().rss / _MB)
    async with Engine(model, n_threads=threads, kernels="llama.cpp") as engine:
        stock = await _outside_share(engine, 0), await _outside_share(engine, 0.7)
    expected = (model.stat().st_size + buffers.total) / _MB
    extra, growth = max(resident) - expected, resident[-1] - resident[19]
    checks = {
        f"Outside llama.cpp: {greedy:.1%} of a greedy step, {sampled:.1%} of a sampled one; "
        "target under 3%": max(greedy, sampled) < 0.03,
        f"The same with llama.cpp's slower kernels: {stock[0]:.1%}, {stock[1]:.1%}": max(stock)
        < 0.03,
        f"Resident: {max(resident):.0f} MB, {extra:.0f} MB over weights, KV pool and buffers; "
        "target 100 MB": extra <= 100,
        f"Growth from request 200 to 1,000: {growth:.1f} MB; target flat (2 MB)": growth <= 2,
    }
    return verdicts("Footprint", checks)


if __name__ == "__main__":
    sys.exit(not asyncio.run(_measure(Path(sys.argv[1]), int(sys.argv[2]))))
