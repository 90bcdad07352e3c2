"""Races between builds and code paths: a portable llama.cpp, and ours without its kernels."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import track
from benchmarks.full_size import one_stream, prefill
from benchmarks.races import SERVED, SERVER, Entry, Race
from benchmarks.shapes import shaped_model

_NATIVE = Entry(SERVED, '{"speculation": false}')
_NO_KERNELS = Entry(SERVED, '{"speculation": false, "kernels": "llama.cpp"}', "without kernels")
_SERVER = Entry(SERVER, "-np 8 -c 12288 --cache-ram 0 -no-kvu -fa on")


def _races(shape: str, portable: Path | None) -> list[Race]:
    races = []
    if shape.startswith("hybrid"):
        level: dict[tuple[str, ...], float] = {(SERVER,): 0.97}
        races.append(Race(f"{shape}: no kernels", one_stream, _NO_KERNELS, [_SERVER], level, 2))
    if portable is not None:
        flags = json.dumps({"speculation": False, "libraries": str(portable.resolve())})
        ours = Entry(SERVED, flags, "on cpu-portable")
        near: dict[tuple[str, ...], float] = {(_NATIVE.column,): 0.9}
        races.append(Race(f"{shape}: portable prefill", prefill, ours, [_NATIVE], near))
        races.append(Race(f"{shape}: portable stream", one_stream, ours, [_NATIVE], near))
    return races


def run(
    setup: track.Setup, rounds: int, only: str, portable: Path | None
) -> Iterator[tuple[Race, track.Results]]:
    """`portable` holds the libraries of the `cpu-portable` preset."""
    for shape in ("dense-q4_k_m", "hybrid-q4_k_m"):
        if chosen := [race for race in _races(shape, portable) if only.lower() in race.title]:
            model = shaped_model(shape, setup.model)
            yield from track.run(chosen, dataclasses.replace(setup, model=model), rounds)
