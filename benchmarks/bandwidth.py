"""A stream's share of the bandwidth that the same cores have just before and after its steps.

Usage: python -m benchmarks.bandwidth MODEL... [--served] [--seconds N] [--threads N]. MODEL is a
GGUF file or a name from shapes.py. It needs a C++ compiler with OpenMP.

A host may move virtual cores at any time, and cores that share a cache may also share one link to
memory. So rounds are grouped by how long a cache line takes from one thread to the next.
"""

import argparse
import contextlib
import ctypes
import itertools
import math
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.bare import KERNEL_SOURCE, BareContext, compile_against_kernels, find_model
from benchmarks.ceilings import ISA_FLAGS, Ceilings
from benchmarks.servers import Served
from benchmarks.work import Work
from llamakv.host import usable_cores

_DEPTH, _STEPS = 24, 5
_PROMPT = [1000, 1001]
_MOST_NEAR_SECONDS = 110e-9
"""On a virtual Zen 5 a line takes either about 55 ns or about 235."""
_PAUSE_SECONDS = 0.1
"""Cores go idle between rounds, as they do between requests."""


class Round(NamedTuple):
    hand_over_seconds: float
    bandwidth: float
    step_seconds: float
    share: float


def load_probes(folder: Path, isa: str) -> ctypes.CDLL:
    sources = [Path(__file__).with_suffix(".cpp"), KERNEL_SOURCE / "memory.cpp"]
    flags = ["-shared", "-fPIC", "-fopenmp", *ISA_FLAGS[isa]]
    compile_against_kernels(sources, folder / "probes.so", *flags)
    probes = ctypes.CDLL(str(folder / "probes.so"))
    probes.hand_over_seconds.restype = probes.bandwidth.restype = ctypes.c_double
    return probes


class BareStream:
    """A few steps, with nothing of the engine above them."""

    def __init__(self, model: Path, threads: int) -> None:
        self._context = BareContext(model, BareContext.best(), threads)
        self.close = self._context.close

    def prepare(self) -> None:
        self._context.restart(_DEPTH)
        self._context.step(1)

    def token_seconds(self) -> float:
        return statistics.median(self._context.step(1) for _ in range(_STEPS))


class ServedStream:
    """A whole request to `llamakv serve`, as long as the races' stream."""

    def __init__(self, model: Path, threads: int) -> None:
        self._server = Served(model, threads, {"speculation": False})
        self.prepare, self.close = self._server.forget, self._server.close

    def token_seconds(self) -> float:
        started = time.perf_counter()
        self._server.generate(_PROMPT, 2 * _DEPTH)
        return (time.perf_counter() - started) / (2 * _DEPTH)


def measure(
    stream: BareStream | ServedStream, work: Work, probes: ctypes.CDLL, threads: int
) -> Round | None:
    """None if the cores were moved meanwhile."""
    stream.prepare()
    hand_over, before = probes.hand_over_seconds(), probes.bandwidth(threads)
    seconds = stream.token_seconds()
    bandwidth = (before + probes.bandwidth(threads)) / 2
    if _placement(hand_over) != _placement(probes.hand_over_seconds()):
        return None
    floor = work.floor(Ceilings(bandwidth, math.inf, math.inf), 1, _DEPTH)
    return Round(hand_over, bandwidth, seconds, floor / seconds)


def _placement(hand_over_seconds: float) -> str:
    return "near" if hand_over_seconds < _MOST_NEAR_SECONDS else "far"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--served", action="store_true", help="time requests to llamakv serve")
    parser.add_argument("--seconds", type=float, default=30, help="for each model")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    isa, threads, names = BareContext.best(), arguments.threads, arguments.models
    if not 2 <= threads <= usable_cores():
        parser.error(f"It takes two threads or more, with a core each. {usable_cores()} are free.")
    rounds = defaultdict[tuple[str, str], list[Round]](list)
    with contextlib.ExitStack() as stack:
        probes = load_probes(Path(stack.enter_context(tempfile.TemporaryDirectory())), isa)
        models = []
        for name in names:
            path = find_model(name)
            stream = ServedStream(path, threads) if arguments.served else BareStream(path, threads)
            stack.callback(stream.close)
            models.append((name, stream, Work.of(path)))
        end = time.monotonic() + arguments.seconds * len(names)
        for name, stream, work in itertools.cycle(models):
            if time.monotonic() > end:
                break
            time.sleep(_PAUSE_SECONDS)
            if found := measure(stream, work, probes, threads):
                rounds[name, _placement(found.hand_over_seconds)].append(found)

    for (name, placement), group in sorted(rounds.items()):
        usual = Round(*map(statistics.median, zip(*group, strict=True)))
        print(
            f"{name}, {len(group)} rounds on {placement} cores ({usual.hand_over_seconds * 1e9:.0f}"
            f" ns): {usual.step_seconds * 1e3:.1f} ms a token, {usual.share:.0%} of "
            f"{usual.bandwidth / 1e9:.1f} GB/s"
        )


if __name__ == "__main__":
    main()
