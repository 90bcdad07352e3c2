"""Replay a public trace through the router's placement, with no model, beside round-robin.

The trace is an hour of Kimi's conversations, as ids of 512-token blocks. It was published with
"Mooncake: Trading More Storage for Less Computation" (Qin et al., FAST 2025), and is fetched here.
"""

import argparse
import heapq
import itertools
import json
import sys
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import eviction
from benchmarks.sdist import CACHE
from llamakv.ray.placement import Placement

_REPLICAS = (4, 16, 64)
_BLOCK = 512
_PARALLEL = 16
_MEAN_LOAD = 8
_OUTPUT_COST = 50
"""How many prompt tokens take as long as one generated token."""
Trace = list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Outcome:
    hit_rate: float
    work: float
    """The most that one replica computed, over the mean."""
    peak: float
    """The most unfinished requests on one replica, averaged over arrivals."""


def replay(trace: Trace, replicas: int, budget: int, *, routed: bool) -> Outcome:
    """Each replica is an LRU cache of `budget` blocks. Without `routed`, they take turns."""
    loads = {f"{n:02}": 0 for n in range(replicas)}
    caches = {replica: OrderedDict[int, None]() for replica in loads}
    work, placement, turns = dict(loads), Placement(_PARALLEL), itertools.cycle(loads)
    # Replicas are slowed as they are added, or else a large fleet would be idle and never spill.
    pace = _MEAN_LOAD * replicas * trace[-1]["timestamp"] / sum(_cost(r, 0) for r in trace)
    ends, peaks, hits = list[tuple[float, str]](), list[int](), 0
    for request in trace:
        while ends and ends[0][0] <= request["timestamp"]:
            loads[heapq.heappop(ends)[1]] -= 1
        blocks = request["hash_ids"]
        replica = placement.choose(blocks, loads) if routed else next(turns)
        placement.record(blocks, replica)
        held = _use(caches[replica], blocks, budget)
        hits += held
        work[replica] += (cost := _cost(request, held))
        loads[replica] += 1
        heapq.heappush(ends, (request["timestamp"] + cost * pace, replica))
        peaks.append(max(loads.values()))
    total = sum(len(request["hash_ids"]) for request in trace)
    return Outcome(hits / total, max(work.values()) / fmean(work.values()), fmean(peaks))


def _cost(request: dict[str, Any], held: int) -> int:
    computed = max(1, request["input_length"] - held * _BLOCK)
    return int(computed + _OUTPUT_COST * request["output_length"])


def _use(cache: OrderedDict[int, None], blocks: list[int], budget: int) -> int:
    held = len(list(itertools.takewhile(cache.__contains__, blocks)))
    for block in reversed(blocks):
        cache[block] = None
        cache.move_to_end(block)
    while len(cache) > budget:
        cache.popitem(last=False)
    return held


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing", description=__doc__)
    parser.add_argument("--trace", type=Path, default=CACHE / "conversation_trace.jsonl")
    parser.add_argument("--budget", type=int, default=2_000, help="Blocks that a replica holds.")
    arguments = parser.parse_args()
    prompts, met = eviction.read(arguments.trace), True
    trace = [json.loads(line) for line in arguments.trace.read_bytes().splitlines()]
    print("| Replicas | Routing | Hit rate | Most work, over the mean | Busiest replica |")
    print("|---|---|---|---|---|")
    for replicas in _REPLICAS:
        ours, plain = (replay(trace, replicas, arguments.budget, routed=r) for r in (True, False))
        met &= ours.hit_rate > plain.hit_rate and ours.peak <= plain.peak
        for name, o in (("llamakv", ours), ("Round-robin", plain)):
            print(f"| {replicas} | {name} | {o.hit_rate:.1%} | {o.work:.2f} | {o.peak:.1f} |")
        whole = eviction.lru(prompts, replicas * arguments.budget) / sum(map(len, prompts))
        print(f"| {replicas} | One cache of the same total size | {whole:.1%} | | |")
    print(f"\n- More hits than round-robin, and no busier replica: {'met' if met else 'MISSED'}")
    return met


if __name__ == "__main__":
    sys.exit(not main())
