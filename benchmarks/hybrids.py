"""A hybrid of Qwen3.5-0.8B's shape: copying from the prompt, and what chats leave on disk."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.shapes import shaped_model
from benchmarks.track import Setup
from benchmarks.verdicts import verdicts
from llamakv import BlockingEngine

_COPIED = 120
_CHATS = _TURNS = 4
_SYSTEM = "You are a helpful assistant. Answer in a sentence or two, and say when you are not sure."


def run(setup: Setup, rounds: int) -> bool:
    model = shaped_model("hybrid-q4_k_m", setup.model)
    steps, seconds = _copy(model, setup.threads, rounds, speculation=True)
    plain_steps, plain_seconds = _copy(model, setup.threads, rounds, speculation=False)
    size, restarted, still_open = _chats(model, setup.threads)
    return verdicts(
        "A hybrid",
        {
            f"Copying {_COPIED} tokens: {steps} steps and {seconds:.2f} s, against {plain_steps} "
            f"and {plain_seconds:.2f} s with no drafts; target 60 steps": steps < 60,
            f"{_CHATS} chats of {_TURNS} turns: {size / 1e6:.0f} MB on disk; target 250 MB": (
                size < 250e6
            ),
            f"Their next turns compute {restarted} tokens after a restart, and {still_open} "
            "with none": restarted <= still_open,
        },
    )


def _copy(model: Path, threads: int, rounds: int, *, speculation: bool) -> tuple[int, float]:
    """The most steps, and the median time after the first token. The copying is forced."""
    steps, seconds = [], []
    with BlockingEngine(model, n_threads=threads, speculation=speculation) as engine:
        for seed in range(rounds):
            text = np.random.default_rng(seed).integers(1000, 30000, _COPIED + 30).tolist()
            before, started = engine.stats().steps, time.perf_counter()
            result = engine.complete(
                text, max_tokens=_COPIED, logits_processor=_saying(text)
            ).result()
            steps.append(engine.stats().steps - before)
            seconds.append(time.perf_counter() - started - (result.timings.first_token or 0))
    return max(steps), float(np.median(seconds))


def _saying(tokens: list[int]) -> Callable[[Any, Any], Any]:
    remaining = iter(tokens)

    def prefer(_: Any, logits: Any) -> Any:
        logits[next(remaining)] += 1000
        return logits

    return prefer


def _chats(model: Path, threads: int) -> tuple[int, int, int]:
    """The bytes on disk, and the tokens that a further turn computes with a restart and without."""
    chats: list[list[Any]] = [[] for _ in range(_CHATS)]

    def take_turns(engine: BlockingEngine, turn: int, *, keep: bool = True) -> int:
        computed = 0
        for n, chat in enumerate(chats):
            asked = [*chat, {"role": "user", "content": f"Tell me fact {turn} about planet {n}."}]
            result = engine.chat(asked, system=_SYSTEM, max_tokens=12, seed=n).result()
            computed += result.usage.prompt_tokens - result.usage.cached_tokens
            if keep:
                chat[:] = [*asked, *result.messages]
        return computed

    with tempfile.TemporaryDirectory() as folder:
        with BlockingEngine(model, n_threads=threads, cache_dir=folder) as engine:
            for turn in range(_TURNS):
                take_turns(engine, turn)
        size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
        with BlockingEngine(model, n_threads=threads, cache_dir=folder) as engine:
            restarted = take_turns(engine, _TURNS, keep=False)
    for chat in chats:
        chat.clear()
    with BlockingEngine(model, n_threads=threads) as engine:
        computed = [take_turns(engine, turn) for turn in range(_TURNS + 1)]
    return size, restarted, computed[-1]
