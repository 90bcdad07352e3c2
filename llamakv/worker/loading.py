"""From a model's name and the engine's options to a warmed-up context."""

import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamakv.config import EngineConfig
from llamakv.errors import InvalidRequestError, ModelError
from llamakv.models import resolve, usable_cores
from llamakv.models.fingerprint import Fingerprint
from llamakv.native.context import Context, Sizes
from llamakv.native.kernels.packing import shards
from llamakv.native.model import Model, has_gpu
from llamakv.native.sequences import MOST_IDS, ids_for
from llamakv.options import check_options
from llamakv.progress import LoadMonitor

_logger = logging.getLogger("llamakv")

_DEFAULT_N_CTX = 16384
_OUTPUTS = 48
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
        return f"n_ctx is {self.limit:,}. Raise n_ctx, shorten the prompt, or pass overflow=."

    def close(self) -> None:
        self.context.close()
        self.model.close()


def load(name: str | os.PathLike[str], config: EngineConfig, monitor: LoadMonitor) -> Loaded:
    """Unless `n_gpu_layers` is given, use as many GPU layers as turn out to load."""
    path = resolve(name, monitor)
    if not has_gpu():
        if config.n_gpu_layers not in (None, 0, -1):
            _logger.warning("n_gpu_layers has no effect: this llama.cpp build found no GPU.")
        return _load(path, config, 0, monitor)
    if config.n_gpu_layers is not None:
        return _load(path, config, config.n_gpu_layers, monitor)
    for layers in (-1, 48, 32, 24, 16, 8):
        try:
            return _load(path, config, layers, monitor)
        except ModelError as error:
            if "alloc" not in str(error).lower() and "memory" not in str(error).split(". ")[0]:
                raise
            _logger.warning("Trying fewer GPU layers, because: %s", error)
    return _load(path, config, 0, monitor)


def _load(path: Path, config: EngineConfig, n_gpu_layers: int, monitor: LoadMonitor) -> Loaded:
    with contextlib.ExitStack() as undo:
        fingerprint = Fingerprint(shards(path))
        model = Model(path, config, n_gpu_layers, monitor)
        undo.callback(model.close)
        sizes, parallel = _sizes(model, config)
        context = Context(model, config, sizes)
        undo.callback(context.close)
        monitor.report("warmup", 0, 1)
        try:
            context.warm_up()
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"{path} does not run: {error}. Lower n_ctx.", "warmup") from error
        model.release_file_pages()
        monitor.report("warmup", 1, 1)
        undo.pop_all()
    limit = min(sizes.n_ctx, _model_limit(model, config))
    return Loaded(model, context, fingerprint, parallel, limit)


def _model_limit(model: Model, config: EngineConfig) -> int:
    """RoPE settings of the user's own are a way to go past the trained context."""
    stretched = config.rope_freq_base or config.rope_freq_scale or config.yarn_orig_ctx
    return 1 << 24 if stretched and model.has_rope else model.n_ctx_train


def _sizes(model: Model, config: EngineConfig) -> tuple[Sizes, int]:
    n_ctx = min(model.n_ctx_train, _DEFAULT_N_CTX) if config.n_ctx is None else config.n_ctx
    n_ctx = n_ctx or model.n_ctx_train
    # Recurrent state is allocated for every sequence id, at tens of megabytes each.
    sequences, parallel = (12, 4) if model.recurrent else (32 if model.window else 64, 16)
    sequences = config.n_seq_max or max(sequences, config.parallel or 0)
    if ids_for(sequences, model.window) > MOST_IDS:
        raise ModelError(
            f"A sliding-window model can have {MOST_IDS // 2 - 1} sequences, not {sequences}. "
            "Lower n_seq_max and parallel."
        )
    parallel = config.parallel or min(parallel, sequences, config.n_batch)
    outputs = max(parallel, _OUTPUTS)
    threads = config.n_threads or usable_cores()
    return Sizes(n_ctx, min(config.n_batch, n_ctx), outputs, sequences, threads), parallel
