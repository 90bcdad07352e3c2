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
from llamakv.models.fit import Plan, choose_plan
from llamakv.models.shape import Shape, read_shape
from llamakv.models.trial.choice import choose_code_path
from llamakv.models.trial.files import CrashError
from llamakv.models.trial.survey import Survey
from llamakv.native.context import Context
from llamakv.native.embedding import EmbeddingContext
from llamakv.native.model import Model
from llamakv.worker.loading.pace import Pace, measure_pace
from llamakv.worker.loading.sizing import (
    check_sequences,
    parallel_for,
    plan_for,
    sizes_for,
    this_machine,
)

_logger = logging.getLogger("llamakv")

_DENSE_SEQUENCES = 8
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
    shape = read_shape(path)
    plan = plan_for(shape, config, extra_bytes(path))
    if config.n_gpu_layers not in (None, 0, -1) and plan.n_gpu_layers == 0:
        _logger.warning("n_gpu_layers has no effect: this llama.cpp build found no GPU.")
    if plan.sizes.n_ctx < sizes_for(shape, config).n_ctx:
        _logger.warning("n_ctx is %s, as no more fits in memory.", f"{plan.sizes.n_ctx:,}")
    while True:
        try:
            return _load(path, shape, config, plan, monitor, fingerprint)
        except ModelError as error:
            fingerprint.check_unchanged()  # That would be the real cause.
            layers = _fewer_layers(error, shape, plan) if config.n_gpu_layers is None else None
            if layers is None:
                raise
            _logger.warning("Trying %s GPU layers, because: %s", "fewer" if layers else "no", error)
        fewer = config.model_copy(update={"n_gpu_layers": layers})
        plan = choose_plan(shape, fewer, plan.sizes, this_machine(config), extra_bytes(path))


def _fewer_layers(error: ModelError, shape: Shape, plan: Plan) -> int | None:
    """How many to try on the GPU next, if the error may be its doing."""
    if plan.n_gpu_layers == 0:
        return None
    if isinstance(error, CrashError):
        return 0
    # A plan is an estimate, and another program may have taken memory since.
    if "alloc" in str(error).lower() or "memory" in str(error).split(". ")[0]:
        return (len(shape.layers) if plan.n_gpu_layers < 0 else plan.n_gpu_layers) * 3 // 4
    return None


def _load(
    path: Path,
    shape: Shape,
    config: EngineConfig,
    plan: Plan,
    monitor: LoadMonitor,
    fingerprint: Fingerprint,
) -> Loaded:
    survey = choose_code_path(path, shape, config, plan, monitor)
    code_path = survey.code_paths[0]
    if not code_path.packs:
        plan = plan.without_packing(config)
    with contextlib.ExitStack() as undo:
        model = Model(
            path, config, plan.n_gpu_layers, monitor, code_path, generates=shape.generates
        )
        undo.callback(model.close)
        fingerprint.check_unchanged()
        # A header may name a window that llama.cpp does not use, so the model has the last word.
        sizes = plan.sizes
        if not shape.recurrent:
            sizes = replace(sizes, n_seq_max=sizes_for(model, config).n_seq_max)
        check_sequences(model, sizes)
        context = (Context if model.generates else EmbeddingContext)(model, config, sizes)
        undo.callback(context.close)
        monitor.report("warmup", 0, 1)
        try:
            context.warm_up()
            pace = measure_pace(context, monitor.check) if model.generates else None
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"{path} does not run: {error}. Lower n_ctx.", "warmup") from error
        model.release_file_pages()
        monitor.report("warmup", 1, 1)
        undo.pop_all()
    if config.n_seq_max is None and _pays_for_idle_cells(model, context):
        fewer = max(config.parallel or 0, _DENSE_SEQUENCES)
        context.sizes = sizes = replace(sizes, n_seq_max=min(sizes.n_seq_max, fewer))
    limit = min(sizes.n_ctx, _model_limit(model, config))
    parallel = parallel_for(model, config, sizes)
    return Loaded(model, context, fingerprint, parallel, limit, shape, plan, pace, survey)


def _pays_for_idle_cells(model: Model, context: Context) -> bool:
    """Then idle branches are better off in the RAM tier. Our attention skips masked cells."""
    ours = model.kernels is not None and not context.on_gpu
    return bool(context.cell_bytes) and not context.skips_other_cells and not ours


def _model_limit(model: Model, config: EngineConfig) -> int:
    """RoPE settings of the user's own are a way to go past the trained context."""
    stretched = config.rope_freq_base or config.rope_freq_scale or config.yarn_orig_ctx
    return 1 << 24 if stretched and model.has_rope else model.n_ctx_train
