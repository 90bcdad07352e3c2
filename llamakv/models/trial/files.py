"""Try a model or a projector in a child process, the first time that its header is seen.

llama.cpp aborts on many headers that contradict themselves: while it loads, builds a graph or
tokenizes. No list of checks keeps up with its architectures, so a child takes the risk.
"""

import logging
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.core.progress import LoadMonitor
from llamakv.core.shards import shard_paths
from llamakv.host.notes import Note
from llamakv.models.check import read_whole
from llamakv.models.fingerprint import Fingerprint
from llamakv.models.plan import Plan
from llamakv.models.shape import Shape
from llamakv.models.trial.crash import Crash, Stage, rebuild_advice, remedy
from llamakv.models.trial.machine import machine_identity, rehearse
from llamakv.native.code_path import CodePath, ProjectorPath

_logger = logging.getLogger("llamakv")

# Those that choose buffers, kernels or a graph. Sizes do not, and the trial has its own.
_OPTIONS = {
    "kv_type",
    "use_mmap",
    "use_mlock",
    "tensor_split",
    "split_mode",
    "main_gpu",
    "flash_attn",
    "kv_overrides",
    *(name for name in EngineConfig.model_fields if name.startswith(("rope_", "yarn_"))),
}
_RISKY = sorted({*_OPTIONS, "adapters"})
_DAMAGED = "Download it again, or use another build of it."


class CrashError(ModelError):
    """A model crashes on every code path."""


def try_model(
    path: Path,
    shape: Shape,
    config: EngineConfig,
    plan: Plan,
    code_paths: Sequence[CodePath],
    monitor: LoadMonitor,
) -> tuple[CodePath, list[Crash]]:
    """The first of `code_paths` that does not crash, and the crashes of those before it."""
    options = config.model_dump(mode="json", include=_OPTIONS)
    adapters = [file.expanduser() for file, _ in config.adapters.values()]
    headers = [shape.digest, *sorted(read_whole(file).digest for file in adapters)]
    # How many layers a GPU takes changes with its free memory, but the code that runs does not.
    offload = min(plan.n_gpu_layers, 1), bool(plan.cpu_experts)
    arguments = {
        "model": str(path),
        "generates": shape.generates,
        "layers": plan.n_gpu_layers,
        "cpu_experts": plan.cpu_experts,
        "options": options | {"n_threads": config.n_threads},
        "adapters": [str(file) for file in adapters],
    }
    note = Note("tried", machine_identity(), headers, options, offload, code_paths)
    if (found := note.read()) is not None:
        return CodePath(*found[0]), [Crash.from_json(fields) for fields in found[1]]

    crashes: list[Crash] = []
    untried, fingerprint = list(code_paths), Fingerprint([*shard_paths(path), *adapters])
    if config.kv_type != "f16":
        untried += [replace(code_path, rotates=False) for code_path in code_paths]
    while untried:
        code_path = untried.pop(0)
        ending = rehearse("run_model", arguments | {"code_paths": [astuple(code_path)]}, monitor)
        fingerprint.check_unchanged()  # Or the verdict would be on another file.
        if ending.crash is None:
            if ending.finished:
                note.write([astuple(code_path), [crash.to_json() for crash in crashes]])
            return code_path, crashes
        stage: Stage = ending.reports[-1][1] if ending.reports else "starting"
        crashes.append(Crash(code_path, stage, ending.crash))
        untried = [each for each in untried if not _shares_crashed_parts(each, crashes)]
    for crash in crashes:
        if crash.stage == "embeddings":
            code_path = replace(crash.code_path, embeds=False)
            note.write([astuple(code_path), [crash.to_json() for crash in crashes]])
            return code_path, crashes
    on_gpu = plan.n_gpu_layers != 0
    given = [
        name
        for name in _RISKY
        if getattr(config, name)
        != EngineConfig.model_fields[name].get_default(call_default_factory=True)
    ]
    raise CrashError(_blame(path, crashes, given, on_gpu=on_gpu))


def _shares_crashed_parts(code_path: CodePath, crashes: Sequence[Crash]) -> bool:
    """After two crashes that say the same, only llama.cpp's own paths are still worth a child."""
    causes = [crash.cause for crash in crashes if crash.code_path.rotates == code_path.rotates]
    return code_path.isa is not None and causes.count(crashes[-1].cause) > 1


def _blame(path: Path, crashes: Sequence[Crash], given: Sequence[str], *, on_gpu: bool) -> str:
    """The error for a model that crashes on every path. `given` names the options that were set.

    The probe has passed on the CPU with the same types, so what is new is those and the file.
    """
    last = crashes[-1]
    if last.cause == "SIGILL" or last.stage == "starting":
        said = f"This build of llama.cpp crashes on this CPU ({last.cause}) with {path}."
        return f"{said} {remedy(crashes)}"
    said = f"{path} crashes llama.cpp ({last.cause})."
    if given:
        return f"{said} Leave {' and '.join(given)} out, to see whether the file is at fault."
    if on_gpu:
        return f"{said} Pass n_gpu_layers=0, to see whether the GPU's backend is at fault."
    if last.stage == "loading":
        return f"{said} {_DAMAGED}"
    # It may be a header that contradicts itself, or a fault in one of llama.cpp's operations.
    return f"{said} It loads, but does not run. Use another build of it or of llama.cpp."


def choose_projector_path(
    path: Path,
    model: Path,
    shape: Shape,
    monitor: LoadMonitor,
    most_cells: int | None,
    candidates: Sequence[ProjectorPath],
) -> ProjectorPath:
    """The first that does not crash. Raises the last one's CrashError if all do."""
    failed: list[tuple[ProjectorPath, CrashError]] = []
    for candidate in candidates:
        try:
            _try_projector(path, model, shape, monitor, most_cells, candidate)
        except CrashError as error:
            failed.append((candidate, error))
            continue
        if failed:
            _logger.warning("The projector will run %s. When run %s, %s", candidate, *failed[0])
        return candidate
    raise failed[-1][1]


def _try_projector(
    path: Path,
    model: Path,
    shape: Shape,
    monitor: LoadMonitor,
    most_cells: int | None,
    way: ProjectorPath,
) -> None:
    """Raise CrashError if llama.cpp dies while it loads the projector or reads media with it."""
    options = {"most_cells": most_cells, "path": astuple(way), "generates": shape.generates}
    note = Note("tried", machine_identity(), shape.digest, read_whole(path).digest, options)
    if note.read():
        return
    ending = rehearse(
        "run_projector", {"model": str(model), "projector": str(path), **options}, monitor
    )
    if ending.finished:
        note.write(True)
    if ending.crash == "SIGILL":
        raise CrashError(
            f"This build of llama.cpp crashes on this CPU (SIGILL) with {path}. {rebuild_advice()}"
        )
    if ending.crash is not None:
        loading = ending.reports == ["loading"] and not way.use_gpu
        fix = _DAMAGED if loading else "Use another build of it or of llama.cpp."
        raise CrashError(f"{path} crashes llama.cpp ({ending.crash}). {fix}")
