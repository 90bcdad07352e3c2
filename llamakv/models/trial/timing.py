"""Time code paths against each other on this machine, and put them in order."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from operator import truediv
from statistics import geometric_mean, median

from llamakv.core.progress import LoadMonitor
from llamakv.host.notes import Note
from llamakv.models.trial.crash import Crash
from llamakv.models.trial.machine import machine_identity, rehearse
from llamakv.models.trial.stand_in import StandIn
from llamakv.native.code_path import CodePath

_logger = logging.getLogger("llamakv")

# A near tie is noise, and the stand-in has none of the depth and forks that our kernels gain on.
_MARGIN = 1.05
# A newer set of vector instructions is seldom slower, and a wrong choice is kept.
_OLDER_MARGIN = 1.1

Timings = list[list[list[float]]]
"""The seconds of a step, by width, round and code path."""


def measure(
    stand_in: StandIn, code_paths: Sequence[CodePath], monitor: LoadMonitor
) -> tuple[dict[CodePath, float], list[Crash]]:
    """Each path's geometric mean of narrow and wide steps, and the crashes of those that have none.

    There are no timings if no child could tell.
    """
    note = Note("timed", machine_identity(), stand_in, code_paths)
    if (found := note.read()) is not None:
        seconds, crashes = found[0], [Crash.from_json(fields) for fields in found[1]]
    else:
        _logger.info("Timing the kernels on this machine, which is done once.")
        try:
            timings, crashes = _run(stand_in, code_paths, monitor)
        except OSError:
            return {}, []
        if not (seconds := usual_seconds(timings)):
            return {}, crashes
        note.write([seconds, [crash.to_json() for crash in crashes]])
    crashed = {crash.code_path for crash in crashes}
    timed = [code_path for code_path in code_paths if code_path not in crashed]
    return dict(zip(timed, seconds, strict=True)), crashes


def usual_seconds(timings: Timings) -> list[float]:
    """For each path, or none if the clock was too coarse to see a step.

    A shared host's speed can halve from one round to the next. So each time counts by its ratio to
    the others of its round, and a path that was lucky once gains nothing.
    """
    by_width = []
    for rounds in timings:
        if min(map(min, rounds)) <= 0:
            return []
        levels = [geometric_mean(paths) for paths in rounds]
        by_width.append(
            [
                median(levels) * median(map(truediv, own, levels))
                for own in zip(*rounds, strict=True)
            ]
        )
    return [geometric_mean(own) for own in zip(*by_width, strict=True)]


def _run(
    stand_in: StandIn, code_paths: Sequence[CodePath], monitor: LoadMonitor
) -> tuple[Timings, list[Crash]]:
    """One child times them all. After a crash, another starts again without that path."""
    left = list(code_paths)
    crashes: list[Crash] = []
    with stand_in.written() as path:
        while left:
            arguments = {"model": str(path), "code_paths": [astuple(each) for each in left]}
            ending = rehearse("time_steps", arguments, monitor)
            if ending.finished:
                return ending.reports[-1], crashes
            if ending.crash is None or not ending.reports:
                break
            running = ending.reports[-1]
            if not isinstance(running, int):  # It died after its work was done.
                return running, crashes
            crashes.append(Crash(left.pop(running), "steps", ending.crash))
    return [], crashes


def fastest_first(
    code_paths: Sequence[CodePath], seconds: Mapping[CodePath, float]
) -> list[CodePath]:
    """Those that were not timed come last, in the order given. Ours must come newest first."""
    # Tiles get no such favour: they are used only where they win.
    vectors = [each.isa for each in code_paths if each.packs and each.isa != "amx"]

    def score(code_path: CodePath) -> float:
        left_to_llama_cpp = (code_path.isa is None) + (not code_path.packs)
        older = code_path.packs and code_path.isa in vectors and code_path.isa != vectors[0]
        margin = _OLDER_MARGIN if older else _MARGIN**left_to_llama_cpp
        return seconds.get(code_path, float("inf")) * margin

    return sorted(code_paths, key=score)
