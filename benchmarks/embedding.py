"""Reranking 100 passages and embedding 1,000, against llama-server, both over HTTP."""

import contextlib
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.servers import Process, Served, Server
from benchmarks.texts import words
from benchmarks.verdicts import verdicts
from llamakv.core.progress import LoadMonitor
from llamakv.models import resolve

_QUERY = "How is an exception handled inside a generator?"
# An encoder reads a batch in one pass, so its width and the number of slots decide the speed.
_PEER_FLAGS = (
    "-np 1 -c 512 -b 512 -ub 512 -fa on",
    "-np 1 -c 512 -b 512 -ub 512 -fa off",
    "-np 4 -c 2048 -b 512 -ub 512 -fa on",
    "-np 4 -c 2048 -b 512 -ub 512 -fa off",
    "-np 16 -c 8192 -b 2048 -ub 2048 -fa on",
)
_TRIAL_PASSAGES = 32

Ask = Callable[[Process, list[str]], Any]


def run(server: Path, threads: int, rounds: int) -> bool:
    reranking = _race(
        "cross-encoder/ms-marco-MiniLM-L6-v2", "--reranking", _rerank, 100, server, threads, rounds
    )
    embedding = _race(
        "sentence-transformers/all-MiniLM-L6-v2",
        "--embeddings",
        _embed,
        1000,
        server,
        threads,
        rounds,
    )
    return verdicts("Reranking and embedding", reranking | embedding)


def _passages(count: int, seed: int) -> list[str]:
    """Of 30 to 90 words. Each seed gives others, so that no side has seen them."""
    text, chance = words(), random.Random(seed)
    starts = chance.sample(range(len(text) - 90), count)
    return [" ".join(text[start : start + chance.randint(30, 90)]) for start in starts]


def _rerank(side: Process, passages: list[str]) -> Any:
    return side.call("/v1/rerank", {"query": _QUERY, "documents": passages})


def _embed(side: Process, passages: list[str]) -> Any:
    return side.call("/v1/embeddings", {"input": passages, "encoding_format": "base64"})


def _time(ask: Ask, side: Process, passages: list[str]) -> tuple[float, int]:
    started = time.perf_counter()
    answer = ask(side, passages)
    seconds = time.perf_counter() - started
    if len(answer.get("results") or answer["data"]) != len(passages):
        raise RuntimeError("The server left passages out.")
    return seconds, answer["usage"]["prompt_tokens"]


def _race(
    name: str, mode: str, ask: Ask, count: int, server: Path, threads: int, rounds: int
) -> dict[str, bool]:
    """llama-server runs with whichever flags were the fastest on a few passages."""
    model = resolve(name, LoadMonitor(name))

    def peer(flags: str) -> Process:
        return Server(server, model, threads, [mode, "--cache-ram", "0", *flags.split()])

    trials = {}
    for flags in _PEER_FLAGS:
        with contextlib.closing(peer(flags)) as side:
            passages = _passages(_TRIAL_PASSAGES, -1)
            trials[flags] = min(_time(ask, side, passages)[0] for _ in range(3))
    print(f"{name}: {trials}", file=sys.stderr)
    best = min(trials, key=trials.__getitem__)
    with (
        contextlib.closing(Served(model, threads, {})) as ours,
        contextlib.closing(peer(best)) as theirs,
    ):
        samples: dict[Process, list[tuple[float, int]]] = {ours: [], theirs: []}
        for side in samples:
            ask(side, _passages(_TRIAL_PASSAGES, -1))
        for turn in range(rounds):
            for side in list(samples)[:: -1 if turn % 2 else 1]:
                samples[side].append(_time(ask, side, _passages(count, turn)))
    print(f"{name}: {list(samples.values())}", file=sys.stderr)
    own, other = (statistics.median(s for s, _ in each) for each in samples.values())
    tokens = statistics.median(tokens for _, tokens in samples[ours])
    line = (
        f"{count:,} passages, {tokens:,.0f} tokens, {mode}: {own:.2f} s, and llama-server "
        f"{other:.2f} s with `{best}`, {other / own:.2f}x; target ahead"
    )
    return {line: own < other}
