"""Load the drafters that a model has, besides the n-gram one."""

import contextlib
import logging
from dataclasses import replace

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.core.progress import LoadMonitor
from llamakv.models.mtp import Mtp, check_drafter
from llamakv.native.model import Model
from llamakv.native.mtp import MtpContext, mtp_sizes
from llamakv.worker.drafting.draft_model import DraftModel
from llamakv.worker.drafting.drafter import Drafter
from llamakv.worker.drafting.mtp import LayerMtp, SharedMtp
from llamakv.worker.loading.load import Loaded, load

_logger = logging.getLogger("llamakv")

_INHERITED = (
    "n_batch", "n_threads", "n_gpu_layers", "use_mmap", "use_mlock", "trial_run", "kernels",
    "n_ubatch", "main_gpu", "split_mode", "tensor_split", "flash_attn",
)  # fmt: skip


def load_drafters(
    target: Loaded, config: EngineConfig, monitor: LoadMonitor, cleanup: contextlib.ExitStack
) -> list[Drafter]:
    """A `draft_model` takes the place of MTP layers."""
    if config.draft_model:
        small = _load_small(config.draft_model, config, target, monitor)
        cleanup.callback(small.close)
        return [DraftModel(small, target.model.vocabulary)]
    if (mtp := target.mtp) is None:
        return []
    try:
        with contextlib.ExitStack() as undo:
            context = _load_mtp(mtp, target, config, monitor, undo)
            cleanup.push(undo.pop_all())
    except ModelError as error:  # Nobody asked for it, and the model works without.
        _logger.warning("The MTP layers in %s are not used: %s", mtp.path, error)
        return []
    return [SharedMtp(context) if context.shares_cells else LayerMtp(context)]


def _load_small(name: str, config: EngineConfig, target: Loaded, monitor: LoadMonitor) -> Loaded:
    sizes = target.context.sizes
    options = {option: getattr(config, option) for option in _INHERITED}
    small = EngineConfig(
        n_ctx=sizes.n_ctx, n_seq_max=sizes.n_seq_max, projector=False, speculation=False, **options
    )
    return load(name, small, replace(monitor, model=name))


def _load_mtp(
    mtp: Mtp, target: Loaded, config: EngineConfig, monitor: LoadMonitor, undo: contextlib.ExitStack
) -> MtpContext:
    model = target.model
    if not mtp.is_inside:
        check_drafter(mtp.path, model.files[0])
        layers = -1 if model.n_gpu_layers else 0
        model = Model(mtp.path, config, layers, monitor, model.code_path, mtp=True)
        undo.callback(model.close)
    context = MtpContext(model, config, mtp_sizes(model, target.context.sizes), target.context)
    undo.callback(context.close)
    return context
