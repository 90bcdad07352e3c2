"""One key's first token, alone and beside another key that floods the server."""

import contextlib
import http.client
import json
import random
import socket
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.servers import Process, openai_completion
from benchmarks.verdicts import verdicts

_TARGET = 3
_PROMPT_TOKENS = (16, 256)
_SAMPLES_IN_A_ROUND = 5
_SETTLING_SECONDS = 2
_MOST_REQUESTS = 200
"""For each of a flood's connections."""


@dataclass(frozen=True)
class _Flood:
    """Connections that each send one request after another, and obey `Retry-After`."""

    connections: int
    body: Callable[[random.Random], dict[str, Any]]
    route: str = "/v1/completions"


def _completion(draws: random.Random, length: int, count: int, **fields: Any) -> dict[str, Any]:
    """With a prompt that nothing has cached."""
    return openai_completion(draws.choices(range(1000, 30_000), k=length), count, **fields)


_FLOODS = {
    "64 long replies": _Flood(64, lambda draws: _completion(draws, 32, 256, stream=True)),
    "64 long prompts": _Flood(64, lambda draws: _completion(draws, 1000, 1)),
    "64 of both, each with a salt": _Flood(
        64, lambda draws: _completion(draws, 256, 32, cache_salt=str(draws.random()))
    ),
    "a full queue": _Flood(10, lambda draws: _completion(draws, 32, 64, n=104, priority=-1)),
    "10 MB prompts": _Flood(
        2, lambda _: {"input": "So it goes. " * 850_000, "truncation": "auto"}, "/v1/responses"
    ),
}


def _post(server: Process, key: str, route: str, body: bytes) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=200)
    connection.request("POST", route, body, {"x-api-key": key})
    return connection


@contextlib.contextmanager
def _flooding(server: Process, flood: _Flood) -> Iterator[Counter[int]]:
    """Yields the statuses that the flood has been given."""
    stop, statuses = threading.Event(), Counter[int]()
    sockets: dict[int, socket.socket] = {}

    def keep_sending(number: int) -> None:
        draws = random.Random()
        for _ in range(_MOST_REQUESTS):
            body = json.dumps(flood.body(draws)).encode()
            with (
                contextlib.suppress(OSError, http.client.HTTPException),
                contextlib.closing(_post(server, "flood", flood.route, body)) as connection,
            ):
                sockets[number] = connection.sock
                if stop.is_set():
                    return
                response = connection.getresponse()
                response.read()
                statuses[response.status] += 1
                stop.wait(0 if response.status == 200 else 1)
            if stop.is_set():
                return

    threads = [threading.Thread(target=keep_sending, args=[n]) for n in range(flood.connections)]
    for thread in threads:
        thread.start()
    try:
        time.sleep(_SETTLING_SECONDS)
        yield statuses
    finally:
        stop.set()
        for each in list(sockets.values()):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in threads:
            thread.join()
        time.sleep(_SETTLING_SECONDS / 2)


def _first_tokens(server: Process, length: int, samples: int) -> list[float]:
    """Milliseconds from connecting to the first event that holds a token."""
    draws, times = random.Random(), []
    for _ in range(samples):
        time.sleep(draws.uniform(0.2, 0.4))  # So that it arrives at any point of a step.
        body = json.dumps(_completion(draws, length, 1, stream=True)).encode()
        started = time.perf_counter()
        with contextlib.closing(_post(server, "guest", "/v1/completions", body)) as connection:
            response = connection.getresponse()
            first = next(line for line in response if line.strip())
            times.append(1000 * (time.perf_counter() - started))
            if response.status != 200 or b'"choices"' not in first:
                raise RuntimeError(f"The guest got {response.status}: {first!r}")
            response.read()
    return times


def run(model: Path, threads: int, rounds: int, only: str = "") -> bool:
    command = [sys.executable, "-m", "llamakv", "serve", str(model), "--cache-dir-size", "0"]
    command += ["--n-threads", str(threads)]
    samples, checks = _SAMPLES_IN_A_ROUND * rounds, {}
    with contextlib.closing(Process(command, {"LLAMAKV_API_KEY": "flood guest"})) as server:
        _first_tokens(server, max(_PROMPT_TOKENS), 2)
        alone = {n: statistics.median(_first_tokens(server, n, samples)) for n in _PROMPT_TOKENS}
        for name, flood in _FLOODS.items():
            if only not in name:
                continue
            with _flooding(server, flood) as statuses:
                found = {n: _first_tokens(server, n, samples) for n in _PROMPT_TOKENS}
            print(f"The flood of {name} got {dict(statuses)}.", flush=True)
            for length, times in found.items():
                ratio = statistics.median(times) / alone[length]
                line = (
                    f"{length} tokens beside {name}: {statistics.median(times):.0f} ms "
                    f"({min(times):.0f}-{max(times):.0f}), {ratio:.2f}x its {alone[length]:.0f} ms "
                    f"alone; target {_TARGET}x"
                )
                checks[line] = ratio <= _TARGET
    return verdicts("Beside a flood", checks)
