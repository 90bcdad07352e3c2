"""Work out a context's dimensions from the options, the model and the machine."""

from dataclasses import replace

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.host import free_memory, usable_cores
from llamakv.models.fit import fit
from llamakv.models.growth import grow
from llamakv.models.plan import Estimator, Machine, Plan
from llamakv.models.shape import Shape
from llamakv.native import devices
from llamakv.native.kernels import would_pack
from llamakv.native.model_params import split_mode
from llamakv.native.sequences import MOST_IDS
from llamakv.native.sizes import Sizes

_BASE_N_CTX = 16384
_OUTPUTS = 48
_SMALL_STATES_BYTES = 512 << 20
_PARALLEL = 16
_PIPELINE_DEPTH = 4


def this_machine(config: EngineConfig) -> Machine:
    gpus = devices.gpus()
    if gpus and (config.main_gpu or 0) >= len(gpus):
        names = ", ".join(f"{n} for {gpu.name}" for n, gpu in enumerate(gpus))
        raise ModelError(f"main_gpu is {config.main_gpu}, but there is no such GPU. Pass {names}.")
    if split_mode(config) == "none":
        gpus = gpus[config.main_gpu or 0 :][:1]
    # macOS calls little of its memory free, but compresses and evicts to give Metal its share.
    ram = free_memory(at_least=sum(gpu.free for gpu in gpus if gpu.has_working_set))
    # llama.cpp takes a device that reports nothing to have the host's memory.
    gpus = [gpu if gpu.total else replace(gpu, free=ram, shares_ram=True) for gpu in gpus]
    return Machine(ram, gpus, config.kernels == "auto" and would_pack())


def plan_for(estimator: Estimator) -> Plan:
    shape, config = estimator.shape, estimator.config
    wanted = sizes_for(shape, config)
    if wanted.ids(shape.window) > MOST_IDS:
        raise ModelError(
            f"A sliding-window model can have {MOST_IDS // 2 - 1} sequences, not "
            f"{wanted.n_seq_max}. Lower n_seq_max and parallel."
        )
    plan = fit(estimator, wanted)
    if plan.sizes.n_ctx == wanted.n_ctx:
        plan = grow(estimator, plan)
    return replace(plan, sizes=_with_step_width(plan, shape, config))


def sizes_for(shape: Shape, config: EngineConfig) -> Sizes:
    """The dimensions that a plan starts from. It shrinks them to fit, or grows them."""
    n_ctx = min(shape.n_ctx_train, _BASE_N_CTX) if config.n_ctx is None else config.n_ctx
    n_ctx = n_ctx or shape.n_ctx_train
    threads = config.n_threads or usable_cores()
    sequences = config.n_seq_max or max(_sequences(shape, config), config.parallel or 0)
    if not shape.generates:  # It reads a text in one step, and every token is an output.
        n_ctx = min(n_ctx, shape.n_ctx_train)
        return Sizes(n_ctx, n_ctx, n_ctx, sequences, threads)
    outputs = max(config.parallel or 0, _OUTPUTS)
    n_batch = config.n_batch if _sets_n_batch(config) else max(config.n_batch, config.n_ubatch or 0)
    swa_full = not _keeps_only_window(shape, config)
    return Sizes(n_ctx, min(n_batch, n_ctx), outputs, sequences, threads, config.n_ubatch, swa_full)


def parallel_for(shape: Shape, config: EngineConfig, sizes: Sizes) -> int:
    most = _PARALLEL
    if shape.keeps_states or not sizes.swa_full:
        # A request also keeps checkpoints, each in a sequence: two, or one to let eight run.
        most = min(most, max(sizes.n_seq_max // 3, min(sizes.n_seq_max // 2, 8), 4))
    return config.parallel or min(most, sizes.n_seq_max, sizes.n_batch)


def _sequences(shape: Shape, config: EngineConfig) -> int:
    if _keeps_only_window(shape, config):
        return 16
    if shape.keeps_states:
        state = sum(
            layer.kv.per_id + layer.kv.per_cell_and_id * _BASE_N_CTX for layer in shape.layers
        )
        return 24 if 24 * state <= _SMALL_STATES_BYTES else 16
    return 32 if shape.window else 64


def _keeps_only_window(shape: Shape, config: EngineConfig) -> bool:
    return config.swa_full is False and shape.window > 0 and not shape.recurrent


def _with_step_width(plan: Plan, shape: Shape, config: EngineConfig) -> Sizes:
    """The buffers follow the micro-batch, so a step of several needs no more."""
    sizes = plan.sizes
    if shape.window:
        # Its cells are looked after between steps. Within one, a part could overwrite another's.
        return replace(sizes, n_batch=max(sizes.micro_batch, config.parallel or 0))
    if plan.pipelines and shape.generates and not _sets_n_batch(config):
        n_batch = min(_PIPELINE_DEPTH * sizes.micro_batch, sizes.n_ctx)
        return replace(sizes, n_batch=max(n_batch, sizes.n_batch), n_ubatch=sizes.micro_batch)
    return sizes


def _sets_n_batch(config: EngineConfig) -> bool:
    return "n_batch" in config.model_fields_set
