"""The first token of a new question on stored tokens, each time in a new process."""

import contextlib
import json
import multiprocessing
import shlex
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import runners, servers
from benchmarks.races import LLAMA, OURS, SERVER, Entry, Race
from benchmarks.track import Results, Setup
from benchmarks.valkey_server import Valkey
from benchmarks.workloads import DEEP, Sample, warm_up

_DISK, _VALKEY = Entry(OURS, "cache_dir"), Entry(OURS, "cache_url", "through Valkey")
_COLD, _DEFAULTS = Entry(OURS, "", "cold"), Entry(SERVER, "", "defaults")
_FLASH = ("on", "off")
_RESTORING = [Entry(SERVER, f"-np 1 -c 4096 -fa {flash}", "slot restore") for flash in _FLASH]
_CACHING = [Entry(LLAMA, json.dumps({"flash_attn": f == "on"}), "LlamaDiskCache") for f in _FLASH]
_TARGETS: dict[tuple[str, ...], float] = {
    (_DEFAULTS.column,): 50,
    (_RESTORING[0].column,): 1,
    (_CACHING[0].column,): 1,
}
_RACES = [
    Race(
        "New question after a restart",
        warm_up,
        _DISK,
        [_DEFAULTS, *_RESTORING, *_CACHING],
        _TARGETS,
    ),
    Race("New question through Valkey", warm_up, _VALKEY, [_COLD], {(_COLD.column,): 15}),
]


def run(setup: Setup, rounds: int, only: str) -> Iterator[tuple[Race, Results]]:
    """Round 0 stores the text, and is not timed. Stored files are in the system's page cache."""
    for race in [race for race in _RACES if only.lower() in race.title.lower()]:
        with tempfile.TemporaryDirectory() as root, Valkey(Path(root)) as valkey:
            results: Results = {entry: [] for entry in (race.ours, *race.others)}
            for turn in range(rounds + 1):
                for n, entry in enumerate(results):
                    if not turn and entry in (_COLD, _DEFAULTS):
                        continue
                    (folder := Path(root, str(n))).mkdir(exist_ok=True)
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                        sample = process.submit(
                            _ask, entry, setup, folder, valkey.url, turn
                        ).result()
                    results[entry] += [sample] if turn else []
            yield race, results


def _ask(entry: Entry, setup: Setup, folder: Path, url: str, turn: int) -> Sample:
    prompt = setup.texts.take(DEEP) + setup.texts.take(20, turn)
    runner: runners.Runner
    if entry.side == OURS:
        options = {_DISK: {"cache_dir": str(folder)}, _VALKEY: {"cache_url": url}}.get(entry, {})
        runner = runners.Llamakv(setup.model, setup.threads, options)
    elif entry.side == LLAMA:
        runner = runners.CachingLlama(setup.model, setup.threads, json.loads(entry.flags), folder)
    else:
        flags = [*shlex.split(entry.flags), "--slot-save-path", f"{folder}/"]
        runner = servers.Server(setup.server, setup.model, setup.threads, flags)
    with contextlib.closing(runner):
        slots = runner if isinstance(runner, servers.Server) and entry in _RESTORING else None
        started = time.perf_counter()
        if slots is not None and turn:
            slots.restore(0)
        runner.generate(prompt, 1)
        sample = Sample(time.perf_counter() - started, runner.computed)
        if slots is not None and not turn:
            slots.save()
    return sample
