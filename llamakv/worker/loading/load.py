"""From a model's name and the engine's options to a warmed-up context."""

import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llamakv.core.config import EngineConfig
from llamakv.core.errors import InvalidRequestError, ModelError
from llamakv.core.options import check_options
from llamakv.core.progress import LoadMonitor
from llamakv.core.shards import shard_paths
from llamakv.models import resolve
from llamakv.models.fingerprint import Fingerprint
from llamakv.models.fit import fit
from llamakv.models.footprint import with_footprint
from llamakv.models.mtp import Mtp, find_mtp, with_mtp_cells
from llamakv.models.plan import Estimator, Plan, budgets_for, size_text
from llamakv.models.shape import Shape, read_shape
from llamakv.models.trial.choice import choose_code_path
from llamakv.models.trial.files import CrashError
from llamakv.models.trial.survey import Survey
from llamakv.native.context import Context
from llamakv.native.model import Model
from llamakv.native.ranking import embedding_context
from llamakv.worker.loading.pace import Pace, measure_pace
from llamakv.worker.loading.shortfalls import shortfalls
from llamakv.worker.loading.sizing import parallel_for, plan_for, sizes_for, this_machine

_logger = logging.getLogger("llamakv")

_DENSE_SEQUENCES = 8
_DRAFTERS = ("gemma4-assistant", "eagle3", "dflash")
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "penalty_last_n",
}


@dataclass(frozen=True, slots=True)
class Loaded:
    model: Model
    context: Context
    fingerprint: Fingerprint
    parallel: int
    limit: int
    """The most tokens that one request may hold."""
    shape: Shape
    plan: Plan
    pace: Pace | None
    survey: Survey
    mtp: Mtp | None

    def sampling_defaults(self) -> dict[str, Any]:
        """The request options that the model's file recommends."""
        defaults: dict[str, Any] = {}
        for key, option in _SAMPLING_KEYS.items():
            with contextlib.suppress(InvalidRequestError):
                defaults |= check_options({option: self.model.metadata(f"general.sampling.{key}")})
        return defaults

    def overflow_advice(self) -> str:
        if self.limit < self.context.sizes.n_ctx or self.limit == self.model.n_ctx_train:
            return f"the model's context is {self.limit:,}. Shorten the prompt."
        return (
            f"n_ctx is {self.limit:,}. Raise n_ctx, shorten the prompt, or in Python pass "
            "overflow=DropMiddle()."
        )

    def close(self) -> None:
        self.context.close()
        self.model.close()


def load(
    name: str | os.PathLike[str],
    config: EngineConfig,
    monitor: LoadMonitor,
    extra_bytes: Callable[[Path], int] = lambda path: 0,
) -> Loaded:
    """`extra_bytes` gets the model's file, and says how much will be loaded beside it."""
    path = resolve(name, monitor, projector=config.projector is None)
    fingerprint = Fingerprint(shard_paths(path))
    shape = read_shape(path, config.kv_overrides)
    if shape.architecture in _DRAFTERS:
        raise ModelError(f"{path} only drafts for another model. Name that one.", "resolve")
    mtp = find_mtp(path, shape, config)
    extra = extra_bytes(path) + (mtp.extra_bytes if mtp else 0)
    estimator = Estimator(shape, config, this_machine(config), extra)
    while True:
        plan = None
        try:
            shape = _with_footprint(path, estimator, monitor)
            sized = replace(estimator, shape=with_mtp_cells(shape) if mtp else shape)
            plan = plan_for(sized)
            for warning in shortfalls(sized, plan):
                _logger.warning("%s", warning)
            return _load(path, sized.shape, config, plan, monitor, fingerprint, mtp)
        except ModelError as error:
            fingerprint.check_unchanged()  # That would be the real cause.
            if (humbler := _asking_less(estimator, plan, error)) is None:
                raise
            less = "no GPU layers" if humbler.config.n_gpu_layers == 0 else "less on the GPU"
            _logger.warning("Trying %s, because: %s", less, error)
            estimator = humbler


def _with_footprint(path: Path, estimator: Estimator, monitor: LoadMonitor) -> Shape:
    """A new model is first tried in a child process, on a plan for its weights alone."""
    shape, config = estimator.shape, estimator.config
    wanted = sizes_for(shape, config)

    def try_in_child() -> None:
        if config.trial_run:
            choose_code_path(path, shape, config, fit(estimator, wanted), monitor)

    return with_footprint(path, shape, config, wanted, monitor, try_in_child)


def _asking_less(estimator: Estimator, plan: Plan | None, error: ModelError) -> Estimator | None:
    """For the next attempt, if the error may be a GPU's doing.

    A plan is an estimate, and another program may have taken memory since.
    """
    config, machine = estimator.config, estimator.machine
    may_leave = config.n_gpu_layers is None and bool(machine.gpus)
    if isinstance(error, CrashError):
        on_cpu = config.model_copy(update={"n_gpu_layers": 0})
        return replace(estimator, config=on_cpu) if may_leave else None
    lacks_memory = "alloc" in str(error).lower() or "memory" in str(error).split(". ")[0]
    if plan is None or plan.n_gpu_layers == 0 or not lacks_memory:
        return None
    if config.context_share != 0 and plan.sizes.n_ctx > sizes_for(estimator.shape, config).n_ctx:
        return replace(estimator, config=config.model_copy(update={"context_share": 0}))
    if not may_leave:
        return None
    taken = {need.place: need.total - (need.total - need.reserve) // 4 for need in plan.needs}
    gpus = [replace(gpu, free=taken.get(gpu.name, 0)) for gpu in machine.gpus]
    return replace(estimator, machine=replace(machine, gpus=gpus))


def _load(
    path: Path,
    shape: Shape,
    config: EngineConfig,
    plan: Plan,
    monitor: LoadMonitor,
    fingerprint: Fingerprint,
    mtp: Mtp | None,
) -> Loaded:
    survey = choose_code_path(path, shape, config, plan, monitor)
    code_path = survey.code_paths[0]
    if not code_path.packs:
        plan = plan.without_packing()
    with contextlib.ExitStack() as undo:
        model = Model(
            path,
            config,
            plan.n_gpu_layers,
            monitor,
            code_path,
            generates=shape.generates,
            cpu_experts=plan.cpu_experts,
            budgets=budgets_for(path, config, plan),  # Free memory may have changed in the trial.
            mtp=mtp is not None and mtp.is_inside,
        )
        undo.callback(model.close)
        fingerprint.check_unchanged()
        sizes = plan.sizes
        context = (Context if model.generates else embedding_context)(model, config, sizes)
        undo.callback(context.close)
        monitor.report("warmup", 0, 1)
        try:
            context.warm_up()
            pace = measure_pace(context, model, monitor.check) if model.generates else None
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"{path} does not run: {error}. Lower n_ctx.", "warmup") from error
        model.release_file_pages()
        if model.kernels is not None and code_path.packs:
            _logger.info("The packed copy has %s.", size_text(model.kernels.packed_bytes()))
        monitor.report("warmup", 1, 1)
        undo.pop_all()
    if config.n_seq_max is None and _pays_for_idle_cells(model, context, config):
        fewer = max(config.parallel or 0, _DENSE_SEQUENCES)
        context.sizes = sizes = replace(sizes, n_seq_max=min(sizes.n_seq_max, fewer))
    limit = min(sizes.n_ctx, _model_limit(model, config))
    parallel = parallel_for(shape, config, sizes)
    return Loaded(model, context, fingerprint, parallel, limit, shape, plan, pace, survey, mtp)


def _pays_for_idle_cells(model: Model, context: Context, config: EngineConfig) -> bool:
    """Then idle branches are better off in the RAM tier. Our attention skips masked cells."""
    ours = model.kernels is not None and not context.on_gpu and config.flash_attn is not False
    return bool(context.cell_bytes) and not context.skips_other_cells and not ours


def _model_limit(model: Model, config: EngineConfig) -> int:
    """RoPE settings of the user's own are a way to go past the trained context."""
    stretched = config.rope_freq_base or config.rope_freq_scale or config.yarn_orig_ctx
    return 1 << 24 if stretched and model.has_rope else model.n_ctx_train
