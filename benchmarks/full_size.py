"""Races on the full-size shapes, each with its share of the machine's ceiling."""

import dataclasses
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import headline, report, track
from benchmarks.bare import BareContext, find_model
from benchmarks.ceilings import Ceilings, Probe
from benchmarks.races import FORK, OPENVINO, SERVED, SERVER, Entry, Race
from benchmarks.runners import CALLERS, Runner
from benchmarks.shapes import SHAPES, shaped_model
from benchmarks.texts import Texts, read
from benchmarks.work import Work
from benchmarks.workloads import Sample, timed

_PROMPT, _TURN, _STREAM, _EACH, _OPENING = 1024, 24, 48, 24, 4
_TURNS_IN_A_SLOT = 18
"""A peer's slot holds 1,536 tokens. Later rounds start from the prompt again."""
_LEAST_SHARE_OF_BANDWIDTH = 0.85
_cached: list[int] = []


def _fresh(texts: Texts, length: int, *where: int) -> list[int]:
    """It starts with a token of its own, so that no side has any of it cached."""
    return [1000 + length + 100 * where[0] + where[-1], *texts.take(length - 1, *where)]


def prefill(runner: Runner, texts: Texts, turn: int) -> Sample:
    runner.forget()
    _cached[:] = _fresh(texts, _PROMPT, turn)
    return timed(runner, [_cached], 1)


def next_turn(runner: Runner, texts: Texts, turn: int) -> Sample:
    """Each round adds to the last, since a recurrent model cannot go back without a checkpoint."""
    if not turn % _TURNS_IN_A_SLOT:
        _cached[:] = _cached[:_PROMPT] or _fresh(texts, _PROMPT, 0)
        runner.generate(_cached, 1)
    _cached.extend(texts.take(_TURN, turn))
    return timed(runner, [_cached], 1)


def one_stream(runner: Runner, texts: Texts, turn: int) -> Sample:
    runner.forget()
    return timed(runner, [_fresh(texts, 2, turn)], _STREAM)


def eight_callers(runner: Runner, texts: Texts, turn: int) -> Sample:
    runner.forget()
    return timed(runner, [_fresh(texts, _OPENING, turn, n) for n in range(CALLERS)], _EACH)


_FLOORS: dict[object, Callable[[Work, Ceilings], float]] = {
    prefill: lambda work, ceilings: work.floor(ceilings, _PROMPT),
    next_turn: lambda work, ceilings: work.floor(ceilings, _TURN, _PROMPT),
    one_stream: lambda work, ceilings: _STREAM * work.floor(ceilings, 1, _STREAM // 2),
    eight_callers: lambda work, ceilings: (
        work.floor(ceilings, _OPENING, 0, CALLERS)
        + (_EACH - 1) * work.floor(ceilings, 1, _EACH // 2, CALLERS)
    ),
}

_OURS = Entry(SERVED, '{"speculation": false}')
_CRAMPED = Entry(SERVED, '{"speculation": false, "cramped": true}')
_SLOTS = "-np 8 -c 12288 --cache-ram 0"
# Repacking is how llama-server uses AMX. Without it, it has other kernels, which can be faster.
_UNPACKED = Entry(SERVER, f"{_SLOTS} -no-kvu -fa on --no-repack", "without repacking")
_SERVERS = [*(Entry(SERVER, f"{_SLOTS} -no-kvu -fa {flash}") for flash in ("on", "off")), _UNPACKED]
_FORKS = [Entry(FORK, f"{_SLOTS} -fa on{repack}") for repack in (" -rtr", "")]
_OPENVINOS = [
    Entry(OPENVINO, f'{{"max_num_batched_tokens": {tokens}}}') for tokens in (256, _PROMPT)
]
_ANY_SERVER = (SERVER, _UNPACKED.column)
_ANY_PEER = (*_ANY_SERVER, FORK, OPENVINO)
_TRAINED = {"granite-q4_k_m": "ibm-granite/granite-3.1-1b-a400m-instruct:Q4_K_M"}
"""A trained router favours some experts, where a random one picks all alike."""
_ONLY_TO_LEAD = (
    "dense-iq3_xxs",
    "dense-q2_k",
    "gemma-q4_k_m",
    "latent-q4_k_m",
    "mamba-q4_k_m",
    "qwen3.6-q4_k_m",
    "gpt-oss-mxfp4",
    "lfm-q4_k_m",
    "dense-bf16",
    *_TRAINED,
)
"""No margin is set for these."""
_OFTEN_CRAMPED = ("qwen3.6-q4_k_m", "gpt-oss-mxfp4")
"""Their whole models fill most of the memory of the machines that run them."""


def races_for(shape: str) -> list[Race]:
    """openvino-genai loads only dense Llamas, in few types. The fork has no Granite 4 or LFM2."""
    loads = shape in ("dense-q4_k_m", "dense-q4_0")
    peers = [
        *_SERVERS,
        *([] if shape.startswith(("mamba", "lfm")) else _FORKS),
        *(_OPENVINOS if loads else []),
    ]
    first, dense = shape == "dense-q4_k_m", shape.startswith("dense")
    targets: dict[str, dict[tuple[str, ...], float]] = {
        "prefill": {_ANY_PEER: 1.7, (SERVER,): 3} if first else {_ANY_PEER: 1.8},
        "turn": {_ANY_SERVER: 1} if dense else {_ANY_PEER: 1.8},
        "stream": {_ANY_SERVER: 1.4, _ANY_PEER: 1},
        "callers": {_ANY_SERVER: 1} if first else {_ANY_PEER: 1.8},
    }
    if shape in _ONLY_TO_LEAD:
        targets = {workload: {_ANY_PEER: 1} for workload in targets}
    races = [
        Race(f"{shape}: prefill", prefill, _OURS, peers, targets["prefill"]),
        Race(f"{shape}: a turn", next_turn, _OURS, peers, targets["turn"], 3),
        Race(f"{shape}: one stream", one_stream, _OURS, peers, targets["stream"], 3),
        Race(f"{shape}: eight callers", eight_callers, _OURS, peers, targets["callers"], 2),
    ]
    # The peers may still repack, though that takes a copy too.
    return races + [
        dataclasses.replace(race, title=race.title.replace(":", ", no copy:"), ours=_CRAMPED)
        for race in races
        if shape in _OFTEN_CRAMPED
    ]


def run(setup: track.Setup, rounds: int, only: str) -> bool:
    """A shared host's ceilings drift, so each of our rounds is held to those right after it."""
    all_met = True
    measured: list[Ceilings] = []
    with tempfile.TemporaryDirectory() as folder:
        probe = Probe(Path(folder), BareContext.best(), setup.threads)
        for shape in (*SHAPES, *_TRAINED):
            if not (chosen := [race for race in races_for(shape) if only.lower() in race.title]):
                continue
            shaped = _setup_for(shape, setup)
            work = Work.of(shaped.model)
            races = track.run(chosen, shaped, rounds, lambda: measured.append(probe.measure()))
            for race, results in races:
                all_met &= _report(race, results, work, measured)
                measured.clear()
    return all_met


def _setup_for(shape: str, setup: track.Setup) -> track.Setup:
    if shape in _TRAINED:
        model = find_model(_TRAINED[shape])
        return dataclasses.replace(setup, model=model, texts=read(model))
    return dataclasses.replace(setup, model=shaped_model(shape, setup.model))


def _report(race: Race, results: track.Results, work: Work, ceilings: list[Ceilings]) -> bool:
    shares = [
        _FLOORS[race.workload](work, each) / sample.seconds
        for each, sample in zip(ceilings, results[race.ours], strict=True)
    ]
    share = statistics.median(shares)
    at_ceiling = race.workload is one_stream and share >= _LEAST_SHARE_OF_BANDWIDTH
    waiver = "short, but it passes by its share of the bandwidth" if at_ceiling else ""
    table, met = report.describe(race, results, waiver)
    usual = Ceilings(*map(statistics.median, zip(*map(dataclasses.astuple, ceilings), strict=True)))
    spread = f"{min(shares):.0%}-{max(shares):.0%}"
    print(f"{table}- {share:.0%} ({spread}) of the ceiling: {usual}\n", flush=True)
    peers = [track.median(samples) for entry, samples in results.items() if entry != race.ours]
    headline.note(race.title, min(peers) / track.median(results[race.ours]))
    return met
