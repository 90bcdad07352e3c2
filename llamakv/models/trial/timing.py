"""Time code paths against each other on this machine, and put them in order."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from statistics import geometric_mean

from llamakv.core.progress import LoadMonitor
from llamakv.host.notes import Note
from llamakv.models.trial.machine import machine_identity, rehearse
from llamakv.models.trial.stand_in import StandIn
from llamakv.native.code_path import CodePath

_logger = logging.getLogger("llamakv")

# A near tie is noise, and the stand-in has none of the depth and forks that our kernels gain on.
_MARGIN = 1.05


def measure(
    stand_in: StandIn, code_paths: Sequence[CodePath], monitor: LoadMonitor
) -> dict[CodePath, float]:
    """The geometric mean of each one's narrow and wide steps. Empty if no child could tell."""
    note = Note("timed", machine_identity(), stand_in, code_paths)
    if (steps := note.read()) is None:
        _logger.info("Timing the kernels on this machine, which is done once.")
        try:
            with stand_in.written() as path:
                job = {"model": str(path), "code_paths": [astuple(each) for each in code_paths]}
                outcome = rehearse("time_steps", job, monitor)
        except OSError:
            return {}
        # A clock may be too coarse to see a step.
        if not outcome.finished or min(map(min, steps := outcome.reports[0])) <= 0:
            return {}
        note.write(steps)
    return dict(zip(code_paths, map(geometric_mean, steps), strict=True))


def fastest_first(
    code_paths: Sequence[CodePath], seconds: Mapping[CodePath, float]
) -> list[CodePath]:
    """Those that were not timed come last, in the order given."""

    def score(code_path: CodePath) -> float:
        left_to_llama_cpp = (code_path.isa is None) + (not code_path.packs)
        return seconds.get(code_path, float("inf")) * _MARGIN**left_to_llama_cpp

    return sorted(code_paths, key=score)
