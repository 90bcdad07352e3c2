"""Race `llamakv serve` against llama-server on generated shapes. No target is set for a GPU yet."""

import sys
from pathlib import Path

from benchmarks import full_size, report, texts, track
from benchmarks.gpu.kit import VOCABULARY
from benchmarks.races import SERVED, SERVER, Entry, Race
from benchmarks.sdist import llama_cpp_source
from benchmarks.shapes import shaped_model
from llamakv.host import usable_cores

_SHAPES = ("dense-q4_k_m", "hybrid-q4_k_m", "experts-q4_k_m")
_ROUNDS = 7
_SLOTS = "-np 8 -c 12288 --cache-ram 0 -fa on"
_SERVER_FLAGS = (
    "-no-kvu",
    "-kvu -ub 2048",
    "-no-kvu -ub 2048 --backend-sampling",
    "-kvu --backend-sampling",
)
_WORKLOADS = {
    "prefill": full_size.prefill,
    "a turn": full_size.next_turn,
    "one stream": full_size.one_stream,
    "eight callers": full_size.eight_callers,
}


def races_for(shape: str) -> list[Race]:
    ours = Entry(SERVED, '{"speculation": false}')
    servers = [Entry(SERVER, f"{_SLOTS} {flags}") for flags in _SERVER_FLAGS]
    races = [Race(f"{shape}: {name}", work, ours, servers) for name, work in _WORKLOADS.items()]
    if "dense" in shape:
        ours = Entry(SERVED, '{"speculation": false, "n_gpu_layers": 8}')
        halves = [Entry(SERVER, f"{_SLOTS} -no-kvu -ngl 8 -ub {width}") for width in (512, 2048)]
        races.append(Race(f"{shape}: prefill, half offloaded", full_size.prefill, ours, halves))
    return races


def main(server: str, *shapes: str) -> None:
    models = {
        name: shaped_model(name, llama_cpp_source() / VOCABULARY) for name in shapes or _SHAPES
    }
    prompts = texts.read(next(iter(models.values())))
    for shape, model in models.items():
        setup = track.Setup(model, usable_cores(), prompts, Path(server), None)
        for race, results in track.run(races_for(shape), setup, _ROUNDS):
            print(report.describe(race, results)[0], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
