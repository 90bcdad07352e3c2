"""What HTTP adds to the engine, and what a crowd of clients gets."""

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.servers import Served, openai_completion
from benchmarks.track import Setup
from benchmarks.verdicts import verdicts
from llamakv import BlockingEngine

_CLIENTS, _STREAM = 200, 256


def _in_process(engine: BlockingEngine, prompt: list[int], count: int) -> tuple[float, float]:
    """Seconds to the first text, and to the end."""
    started = time.perf_counter()
    reply = engine.complete(prompt, max_tokens=count, temperature=0, ignore_eos=True)
    times = [time.perf_counter() - started for _ in reply.events()]
    return times[0], times[-1]


def _over_http(server: Served, prompt: list[int], count: int) -> tuple[float, float]:
    """The same, with the time to connect."""
    started = time.perf_counter()
    body = openai_completion(prompt, count, stream=True)
    with contextlib.closing(server.send("/v1/completions", body)) as connection:
        times = [time.perf_counter() - started for line in connection.getresponse() if line.strip()]
    return times[0], times[-1]


def _paired(pairs: int, *sides: Callable[[int], float]) -> list[tuple[float, ...]]:
    """Each round's seconds. The sides take turns to go first, so that drift cancels."""
    rounds = []
    for turn in range(pairs):
        order = -1 if turn % 2 else 1
        rounds.append(tuple([side(turn) for side in sides[::order]][::order]))
    return rounds


def _crowd(server: Served, setup: Setup) -> Counter[str]:
    def ask(n: int) -> str:
        body = openai_completion(setup.texts.take(16, n), 8)
        with contextlib.closing(server.send("/v1/completions", body)) as connection:
            response = connection.getresponse()
            text = response.read()
        if response.status == 429 and response.getheader("retry-after") and b'"error"' in text:
            return "a clean 429"
        return "an answer" if b'"completion_tokens":8' in text else f"status {response.status}"

    with ThreadPoolExecutor(_CLIENTS) as threads:
        return Counter(threads.map(ask, range(_CLIENTS)))


def run(setup: Setup, rounds: int) -> bool:
    take, checks = setup.texts.take, {}
    with (
        contextlib.closing(Served(setup.model, setup.threads, {"speculation": False})) as server,
        BlockingEngine(setup.model, n_threads=setup.threads, speculation=False) as engine,
    ):

        def prompt(turn: int) -> list[int]:
            time.sleep(0.03)  # The other side's threads spin for a while after its last step.
            return take(64) + take(1, turn)

        firsts = _paired(
            50 * rounds,
            lambda turn: _in_process(engine, prompt(turn), 4)[0],
            lambda turn: _over_http(server, prompt(turn), 4)[0],
        )
        streams = _paired(
            12 * rounds,
            lambda turn: _in_process(engine, prompt(turn), _STREAM)[1],
            lambda turn: _over_http(server, prompt(turn), _STREAM)[1],
        )
        crowds = {"the default queue": _crowd(server, setup)}
    with contextlib.closing(Served(setup.model, setup.threads, {"max_queue": 32})) as server:
        crowds["max_queue=32"] = _crowd(server, setup)
    added = 1000 * statistics.median(theirs - ours for ours, theirs in firsts)
    plain = 1000 * statistics.median(ours for ours, _ in firsts)
    checks[f"HTTP adds {added:.2f} ms to a first token of {plain:.1f}; target under 3 ms"] = (
        added < 3
    )
    shares = sorted(100 * (theirs / ours - 1) for ours, theirs in streams)
    share, (low, _, high) = statistics.median(shares), statistics.quantiles(shares)
    line = f"HTTP adds {share:.1f}% (quartiles {low:.1f} and {high:.1f}) to {_STREAM} tokens"
    checks[f"{line}; target under 3%"] = share < 3
    for name, got in crowds.items():
        clean = got.keys() <= {"an answer", "a clean 429"}
        checks[f"{_CLIENTS} clients at once, with {name}, get {dict(got)}"] = clean
    return verdicts("The server", checks)
