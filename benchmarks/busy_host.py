"""One stream while another thread, or another process, keeps all but one core busy."""

import contextlib
import multiprocessing
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.shapes import shaped_model
from benchmarks.verdicts import verdicts
from llamakv import BlockingEngine

_TOKENS, _TARGET = 192, 0.85
_SHAPES = ("hybrid-q4_k_m", "gemma-q4_k_m")
"""One with a recurrent state, and one with a sliding window."""


def _spin(stop: Any) -> None:
    while not stop.is_set():
        sum(number * number for number in range(10_000))


@contextlib.contextmanager
def _busy(threads: int, processes: int) -> Iterator[None]:
    spawn = multiprocessing.get_context("spawn")
    stop_threads, stop_processes = threading.Event(), spawn.Event()
    spinners: list[Any] = [
        *(threading.Thread(target=_spin, args=(stop_threads,)) for _ in range(threads)),
        *(spawn.Process(target=_spin, args=(stop_processes,)) for _ in range(processes)),
    ]
    for spinner in spinners:
        spinner.start()
    try:
        yield
    finally:
        stop_threads.set()
        stop_processes.set()
        for spinner in spinners:
            spinner.join()


def _stream_seconds(engine: BlockingEngine) -> float:
    started = time.perf_counter()
    for _ in engine.complete("Once upon a time", max_tokens=_TOKENS, ignore_eos=True):
        pass
    return time.perf_counter() - started


def run(model: Path, threads: int, rounds: int, only: str) -> bool:
    met = True
    for name in (name for name in (model.stem, *_SHAPES) if only.lower() in name.lower()):
        path = shaped_model(name, model) if name in _SHAPES else model
        met &= verdicts(f"A busy host: {name}", _checks(path, threads, rounds))
    return met


def _checks(model: Path, threads: int, rounds: int) -> dict[str, bool]:
    """Each busy stream starts on an engine that has just had every core."""
    loads = {"a Python thread": (1, threads - 2), "another process": (0, threads - 1)}
    shares: dict[str, list[float]] = {name: [] for name in loads}
    with BlockingEngine(model, n_threads=1, speculation=False) as single:
        for _ in range(rounds):
            for name, load in loads.items():
                with BlockingEngine(model, n_threads=threads, speculation=False) as engine:
                    _stream_seconds(engine)
                    quiet = _stream_seconds(single)
                    with _busy(*load):
                        shares[name].append(quiet / _stream_seconds(engine))
    return {
        f"Beside {name}: {statistics.median(found):.2f} ({min(found):.2f}-{max(found):.2f}) of a "
        f"quiet single thread's speed; target {_TARGET}": statistics.median(found) >= _TARGET
        for name, found in shares.items()
    }
