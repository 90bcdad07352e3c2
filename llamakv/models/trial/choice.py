"""Choose a model's code path, and warn once about those that crashed."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from llamakv.core.config import EngineConfig
from llamakv.core.progress import LoadMonitor
from llamakv.models.plan import Plan, budgets_for
from llamakv.models.shape import Shape
from llamakv.models.trial.crash import Crash, remedy
from llamakv.models.trial.files import try_model
from llamakv.models.trial.survey import Survey, survey
from llamakv.native.code_path import CodePath

_logger = logging.getLogger("llamakv")

# A recurrent layer may multiply with a dimension for the sequences. llama.cpp's AMX code then reads
# past the weights for all but the first (`ggml_backend_amx_mul_mat`). These are tested not to.
_FLATTEN_SEQUENCES = ("lfm2", "qwen35")


def choose_code_path(
    path: Path, shape: Shape, config: EngineConfig, plan: Plan, monitor: LoadMonitor
) -> Survey:
    """Survey the machine and try the model. The result's first code path is the one to load on."""
    found = survey(
        shape.weights,
        monitor,
        experts=shape.experts,
        kernels=config.kernels == "auto" and plan.n_gpu_layers >= 0,
        packs=budgets_for(path, config, plan).budget > 0,
        repacks=not plan.pages,  # That would read all the experts into RAM.
        amx=not shape.recurrent or shape.architecture in _FLATTEN_SEQUENCES,
    )
    if config.trial_run:
        chosen, crashes = try_model(path, shape, config, plan, found.code_paths, monitor)
        found = Survey([chosen], [*found.crashes, *crashes], found.seconds)
    if found.crashes:
        _warn_once(crash_warning(found.crashes, found.code_paths[0]))
    _logger.info("Using %s.", found.code_paths[0])
    return found


def crash_warning(crashes: Sequence[Crash], chosen: CodePath) -> str:
    """It names llama.cpp's own path if that crashed, since ours run on top of it."""
    named = next((crash for crash in crashes if crash.code_path.isa is None), crashes[0])
    if not chosen.rotates:
        return (
            f"In a trial on this machine, {named}, so the quantized cache goes unrotated, which "
            "is less exact. Leave kv_type out if the answers suffer."
        )
    result = "another path is used" if chosen.embeds else "embeddings are refused"
    return f"In a trial on this machine, {named}, so {result}. {remedy(crashes)}"


@functools.cache
def _warn_once(warning: str) -> None:
    """A draft model, and every other engine of the process, finds the same."""
    _logger.warning("%s", warning)
