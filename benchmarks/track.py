"""Run races: every entry in a process of its own, one at a time, in interleaved rounds."""

import contextlib
import importlib.util
import json
import math
import multiprocessing
import shlex
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import openvino, runners, servers
from benchmarks.races import FORK, LLAMA, OPENVINO, OURS, SERVED, SERVER, Entry, Race
from benchmarks.texts import Texts
from benchmarks.workloads import Sample, Workload, warm_up

# Flags this far behind their column's best, after the first round, run no further.
_OUT_OF_THE_RACE = 1.2
_SETTLING_SECONDS, _MOST_SETTLING_WAITS = 0.06, 50


@dataclass(frozen=True)
class Setup:
    model: Path
    threads: int
    texts: Texts
    server: Path
    fork: Path | None

    def has(self, side: str) -> bool:
        """Two peers race only where the user has installed them."""
        if side == OPENVINO:
            return importlib.util.find_spec("openvino_genai") is not None
        return side != FORK or self.fork is not None


Results = dict[Entry, list[Sample]]

_runner: runners.Runner
_texts: Texts


def _start(entry: Entry, setup: Setup) -> None:
    global _runner, _texts
    if entry.side in (OURS, LLAMA):
        kind = runners.Llamakv if entry.side == OURS else runners.Llama
        _runner = kind(setup.model, setup.threads, json.loads(entry.flags))
    elif entry.side == OPENVINO:
        _runner = openvino.OpenVino(setup.model, setup.threads, json.loads(entry.flags))
    elif entry.side == SERVED:
        _runner = servers.Served(setup.model, setup.threads, json.loads(entry.flags))
    else:
        binary = setup.server if entry.side == SERVER else setup.fork
        assert binary is not None
        flags, erases = shlex.split(entry.flags), entry.side == SERVER
        _runner = servers.Server(binary, setup.model, setup.threads, flags, erases=erases)
    _texts = setup.texts


def _run(workload: Workload, turn: int) -> Sample:
    sample = workload(_runner, _texts, turn)
    _settle()
    return sample


def _settle() -> None:
    """Wait out this side's idle work, which must not take a core from the next one."""
    spent = -math.inf
    for _ in range(_MOST_SETTLING_WAITS):
        before, spent = spent, 0.0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                spent += sum(process.cpu_times()[:2])
        if spent - before < _SETTLING_SECONDS / 4:
            return
        time.sleep(_SETTLING_SECONDS)


def _stop() -> None:
    _runner.close()


def median(samples: list[Sample]) -> float:
    return statistics.median(sample.seconds for sample in samples)


def run(
    races: list[Race], setup: Setup, rounds: int, after_ours: Callable[[], None] = lambda: None
) -> Iterator[tuple[Race, Results]]:
    """Separate processes, because OpenMP slows down when one holds more threads than cores."""
    processes: dict[Entry, ProcessPoolExecutor] = {}

    def process(entry: Entry) -> ProcessPoolExecutor:
        if entry not in processes:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            pool.submit(_start, entry, setup).result()
            processes[entry] = pool
            pool.submit(_run, warm_up, 0).result()
        return processes[entry]

    def stop(entries: set[Entry]) -> None:
        for entry in entries:
            with processes.pop(entry) as pool:
                pool.submit(_stop).result()

    try:
        for n, race in enumerate(races):
            entries = [e for e in (race.ours, *race.others) if setup.has(e.side)]
            results: Results = {entry: [] for entry in entries}
            for turn in range(rounds * race.rounds_factor):
                for entry in entries[:: -1 if turn % 2 else 1]:
                    sample = process(entry).submit(_run, race.workload, turn).result()
                    results[entry].append(sample)
                    print(f"{race.title}: {entry.side} {entry.flags}: {sample}", file=sys.stderr)
                    if entry == race.ours:
                        after_ours()
                if turn == race.rounds_factor - 1:
                    entries = [entry for entry in entries if _still_in(entry, results)]
            yield race, {entry: results[entry] for entry in entries}
            stop(processes.keys() - {e for r in races[n + 1 :] for e in (r.ours, *r.others)})
    finally:
        stop(set(processes))


def _still_in(entry: Entry, results: Results) -> bool:
    best = min(median(samples) for e, samples in results.items() if e.column == entry.column)
    return median(results[entry]) <= _OUT_OF_THE_RACE * best
