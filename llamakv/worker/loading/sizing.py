"""Work out a context's dimensions from the options, the model and the machine."""

from typing import Protocol

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.host import free_memory, usable_cores
from llamakv.models.fit import Machine, Plan, choose_plan
from llamakv.models.shape import Shape
from llamakv.native import devices
from llamakv.native.sizes import Sizes
from llamakv.native.kernels import would_pack
from llamakv.native.sequences import MOST_IDS, ids_for

_DEFAULT_N_CTX = 16384
_OUTPUTS = 48
_STATES_BYTES = 512 << 20


class Traits(Protocol):
    """What a header suggests, and the loaded model then settles."""

    @property
    def n_ctx_train(self) -> int: ...
    @property
    def window(self) -> int: ...
    @property
    def recurrent(self) -> bool: ...
    @property
    def generates(self) -> bool: ...


def this_machine(config: EngineConfig) -> Machine:
    return Machine(free_memory(), devices.gpus(), config.kernels == "auto" and would_pack())


def plan_for(shape: Shape, config: EngineConfig, extra_bytes: int = 0) -> Plan:
    return choose_plan(shape, config, sizes_for(shape, config), this_machine(config), extra_bytes)


def sizes_for(model: Traits, config: EngineConfig) -> Sizes:
    """The dimensions that there would be with memory to spare."""
    n_ctx = min(model.n_ctx_train, _DEFAULT_N_CTX) if config.n_ctx is None else config.n_ctx
    n_ctx = n_ctx or model.n_ctx_train
    sequences = _recurrent_sequences(model) if model.recurrent else 32 if model.window else 64
    sequences = config.n_seq_max or max(sequences, config.parallel or 0)
    threads = config.n_threads or usable_cores()
    if not model.generates:  # It reads a text in one step, and every token is an output.
        n_ctx = min(n_ctx, model.n_ctx_train)
        return Sizes(n_ctx, n_ctx, n_ctx, sequences, threads)
    outputs = max(config.parallel or 0, _OUTPUTS)
    n_batch, full = min(config.n_batch, n_ctx), config.swa_full is not False
    return Sizes(n_ctx, n_batch, outputs, sequences, threads, swa_full=full)


def _recurrent_sequences(model: Traits) -> int:
    """State is allocated for every sequence id, at tens of megabytes each."""
    small = isinstance(model, Shape) and 24 * model.state_bytes <= _STATES_BYTES
    return 24 if small else 12


def check_sequences(model: Traits, sizes: Sizes) -> None:
    if ids_for(sizes.n_seq_max, model.window) > MOST_IDS:
        raise ModelError(
            f"A sliding-window model can have {MOST_IDS // 2 - 1} sequences, not "
            f"{sizes.n_seq_max}. Lower n_seq_max and parallel."
        )


def parallel_for(model: Traits, config: EngineConfig, sizes: Sizes) -> int:
    # A recurrent request also keeps checkpoints, each in a sequence.
    most = max(sizes.n_seq_max // 3, 4) if model.recurrent else 16
    return config.parallel or min(16, most, sizes.n_seq_max, config.n_batch)
