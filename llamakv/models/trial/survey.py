"""The code paths that work on this machine for some weight types, the fastest first."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from llamakv.core.errors import ModelError
from llamakv.core.progress import LoadMonitor
from llamakv.models.trial import timing
from llamakv.models.trial.crash import Crash, remedy
from llamakv.models.trial.probe import probe
from llamakv.models.trial.stand_in import StandIn
from llamakv.native import devices
from llamakv.native.code_path import CodePath
from llamakv.native.kernels import binding, usable_isas
from llamakv.native.kernels.packing import is_packable
from llamakv.native.library import lib

_logger = logging.getLogger("llamakv")

Q4_K_M = {lib.GGML_TYPE_Q4_K: 3 << 30, lib.GGML_TYPE_Q6_K: 1 << 30}
"""The commonest mix of weights, for when there is no model to ask."""

_PLAIN, _REPACKED = CodePath(), CodePath(repacks=True)


@dataclass(frozen=True, slots=True)
class Survey:
    code_paths: list[CodePath]
    """Best first, and never empty."""
    crashes: list[Crash]
    seconds: dict[CodePath, float]
    """Of those that were timed."""


def survey(
    weights: Mapping[int, int],
    monitor: LoadMonitor,
    *,
    experts: bool,
    kernels: bool,
    packs: bool,
    repacks: bool = True,
    amx: bool = True,
) -> Survey:
    """Probe and time the code paths. `weights` has the bytes of each type.

    `kernels` and `packs` say what we may use of ours, `repacks` and `amx` what of llama.cpp's.
    """
    isas = _isas() if kernels else []
    parts = [*(CodePath(isa, packs=True) for isa in isas), _REPACKED, _PLAIN]
    crashes = probe(StandIn.with_each(weights, experts), parts, monitor)
    # It is the one part that is known to be miscompiled, so it is never entered untried.
    doubts_amx = (crashes is None or not amx) and "AMX_INT8" in devices.cpu_features()
    if doubts_amx or not repacks:
        parts.remove(_REPACKED)
    crashes = [crash for crash in crashes or () if crash.code_path in parts]
    sound, embeds = _sound(parts, crashes)

    packable = {kind for kind in weights if is_packable(kind)}
    foreign = weights.keys() - packable - {lib.GGML_TYPE_F32}
    rivals, spares = _combine(sound, multiplies=bool(packable), packs=packs, mixed=bool(foreign))
    seconds: dict[CodePath, float] = {}
    forced = bool(os.environ.get("LLAMAKV_ISA"))
    if len(rivals) > 1 and not forced and (stand_in := StandIn.with_mix(weights, experts)):
        seconds, timing_crashes = timing.measure(stand_in, rivals, monitor)
        crashes += timing_crashes
        crashed = {crash.code_path for crash in timing_crashes}
        rivals = [rival for rival in rivals if rival not in crashed]
    if not (ranked := timing.fastest_first([*rivals, *spares], seconds)):
        raise _nothing_works(crashes)
    return Survey([replace(each, embeds=embeds) for each in ranked], crashes, seconds)


def _isas() -> list[str]:
    try:
        return usable_isas()
    except binding.Unavailable as reason:
        level = logging.WARNING if os.environ.get("LLAMAKV_ISA") else logging.INFO
        _logger.log(level, "Using llama.cpp's CPU kernels: %s", reason)
        return []


def _sound(parts: Sequence[CodePath], crashes: Sequence[Crash]) -> tuple[list[CodePath], bool]:
    """The parts that work, and whether embeddings do."""
    crashed = {crash.code_path for crash in crashes}
    if sound := [part for part in parts if part not in crashed]:
        return sound, True
    if sound := [crash.code_path for crash in crashes if crash.stage == "embeddings"]:
        return sound, False
    raise _nothing_works(crashes)


def _nothing_works(crashes: Sequence[Crash]) -> ModelError:
    return ModelError(
        f"This build of llama.cpp crashes on this CPU ({crashes[-1].cause}), also on a test model "
        f"with the same types of weights. {remedy(crashes)}"
    )


def _combine(
    sound: Sequence[CodePath], *, multiplies: bool, packs: bool, mixed: bool
) -> tuple[list[CodePath], list[CodePath]]:
    """The code paths that may be the fastest, and those that are only for when the rest crash."""
    isas = [part.isa for part in sound if part.isa is not None]
    theirs = [part for part in sound if part.isa is None]
    repacks = _REPACKED in sound
    rivals: list[CodePath] = []
    spares: list[CodePath] = []

    def add(best_first: list[CodePath], timed: int) -> None:
        rivals.extend(best_first[:timed])
        spares.extend(best_first[timed:])

    only_attention = [CodePath(isa, repacks=repacks) for isa in isas]
    if isas and multiplies and packs:
        add([CodePath(isa, packs=True) for isa in isas], timed=2)  # A newer one can be slower.
        if mixed and repacks:  # llama.cpp then repacks some types that we would multiply, too.
            rivals.append(CodePath(isas[0], packs=True, repacks=True))
        rivals.append(only_attention[0])
    elif isas:
        if multiplies and repacks:  # We still multiply wide steps, if we can see the weights.
            rivals.append(CodePath(isas[0]))
        add(only_attention, timed=1)
    add(theirs, timed=1)
    return rivals, spares
