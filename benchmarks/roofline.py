"""How far the CPU kernels are from this machine's memory bandwidth and multiply-add peak.

Usage: python -m benchmarks.roofline MODEL [--threads N] [--isa NAME]. MODEL is a GGUF file or a
name from shapes.py. It needs a C++ compiler.
"""

import argparse
import contextlib
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bare import WIDEST_STEP, BareContext, find_model
from benchmarks.ceilings import Ceilings, Probe
from benchmarks.work import Work
from llamakv.host import usable_cores
from llamakv.native.kernels import binding

_GENERATED, _ROUNDS = 32, 3


def race(
    context: BareContext, work: Work, ceilings: Ceilings
) -> Iterator[tuple[str, float, float]]:
    """Yield each workload's name, its seconds, and the fewest that the ceilings allow."""
    for depth in (WIDEST_STEP, 3072):
        yield f"Prefill of {depth:,} tokens", context.restart(depth), work.floor(ceilings, depth)
        seconds = statistics.median(context.step(1) for _ in range(_GENERATED))
        floor = work.floor(ceilings, 1, depth + _GENERATED // 2)
        yield f"One token after {depth:,}", seconds, floor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--isa", choices=binding.ISAS, default=BareContext.best())
    arguments = parser.parse_args()
    model, isa, threads = find_model(arguments.model), arguments.isa, arguments.threads
    with (
        contextlib.closing(BareContext(model, isa, threads)) as context,
        tempfile.TemporaryDirectory() as folder,
    ):
        context.step(WIDEST_STEP)  # The first step also packs the weights.
        probe, work, rows = Probe(Path(folder), isa, threads), Work.of(model), []
        print(f"{isa}, {threads} threads. Ceilings in each round:")
        for _ in range(_ROUNDS):
            print(f"  {(ceilings := probe.measure())}")
            rows.append(list(race(context, work, ceilings)))

    for trials in zip(*rows, strict=True):
        names, seconds, floors = zip(*trials, strict=True)
        took, floor = min(seconds), min(floors)
        share = f"{floor / took:.0%} of the ceiling"
        print(f"{names[0]:26}{took * 1e3:9.1f} ms, floor {floor * 1e3:8.1f} ms: {share}")


if __name__ == "__main__":
    main()
