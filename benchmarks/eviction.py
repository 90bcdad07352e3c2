"""Replay a public trace against the tiers' eviction rule, LRU and the offline optimum.

The trace is an hour of Kimi's conversations, as ids of 512-token blocks. It was published with
"Mooncake: Trading More Storage for Less Computation" (Qin et al., FAST 2025), and is fetched here.
"""

import argparse
import hashlib
import heapq
import json
import sys
import urllib.request
from collections import OrderedDict
from collections.abc import Container
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from benchmarks.sdist import CACHE
from llamakv.cache.tiers.ram import RamStore
from llamakv.core.store import Chunk

_URL = (
    "https://raw.githubusercontent.com/kvcache-ai/Mooncake/3b5a594133958449a1feaf1c9e0fc1b553e34a28"
    "/FAST25-release/traces/conversation_trace.jsonl"
)
_SHA256 = "b8cbb061a85206d729d91cdc2981f43c9e0d99209dce588d3af5f7934408b9df"
_BLOCK = 512
_BUDGETS = (1_000, 2_000, 5_000, 10_000, 20_000, 50_000, 100_000)
Trace = list[list[int]]


def read(path: Path) -> Trace:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(_URL, timeout=120) as response:
            path.write_bytes(response.read())
    if hashlib.sha256(data := path.read_bytes()).hexdigest() != _SHA256:
        raise SystemExit(f"{path} is not the expected trace. Delete it, to fetch it again.")
    return [json.loads(line)["hash_ids"] for line in data.splitlines()]


def ours(trace: Trace, budget: int) -> int:
    """The real store, with each block as eight bytes."""
    store, hits = RamStore(8 * budget), 0
    for blocks in trace:
        keys, held = [block.to_bytes(8) for block in blocks], []
        for key in takewhile(lambda key: store.read(key) is not None, keys):
            held.append(store.around(key)[0])
        store.touch([replace(chunk, hits=chunk.hits + 1) for chunk in held])
        hits += len(held)
        for n in range(len(held), len(keys)):
            store.write(Chunk(keys[n], keys[n - 1] if n else None, n * _BLOCK), b"")
    return hits


def lru(trace: Trace, budget: int) -> int:
    """A prompt's last block counts as its oldest, so that no block loses its prefix."""
    cache, hits = OrderedDict[int, None](), 0
    for blocks in trace:
        hits += _prefix(blocks, cache)
        for block in reversed(blocks):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > budget:
            cache.popitem(last=False)
    return hits


def optimum(trace: Trace, budget: int) -> int:
    """Belady's rule: evict the block whose next use is furthest off, and the deepest of those."""
    upcoming: dict[int, int] = {}
    next_uses: list[list[int]] = []
    for n in reversed(range(len(trace))):
        next_uses.append([upcoming.get(block, len(trace)) for block in trace[n]])
        upcoming.update(dict.fromkeys(trace[n], n))
    cache, heap, hits = dict[int, int](), list[tuple[int, int, int]](), 0
    for blocks, uses in zip(trace, reversed(next_uses), strict=True):
        hits += _prefix(blocks, cache)
        for depth, (block, use) in enumerate(zip(blocks, uses, strict=True)):
            cache[block] = use
            heapq.heappush(heap, (-use, -depth, block))
        while len(cache) > budget:
            use, _, block = heapq.heappop(heap)
            if cache.get(block) == -use:
                del cache[block]
    return hits


def _prefix(blocks: list[int], cache: Container[int]) -> int:
    return len(list(takewhile(cache.__contains__, blocks)))


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.eviction", description=__doc__)
    parser.add_argument("--trace", type=Path, default=CACHE / "conversation_trace.jsonl")
    trace, met = read(parser.parse_args().trace), True
    total = sum(map(len, trace))
    print("| Budget in blocks | llamakv | LRU | Offline optimum |\n|---|---|---|---|")
    for budget in _BUDGETS:
        hits = [rule(trace, budget) for rule in (ours, lru, optimum)]
        met &= hits[0] >= hits[1]
        print(f"| {budget:,} | " + " | ".join(f"{count / total:.1%}" for count in hits) + " |")
    print(f"\n- Hit rate at least LRU's at each budget: {'met' if met else 'MISSED'}")
    return met


if __name__ == "__main__":
    sys.exit(not main())
