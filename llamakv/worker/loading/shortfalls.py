"""Say where a plan gives less than the options or the machine would lead a user to expect."""

from collections.abc import Iterator

from llamakv.models.plan import Estimator, Plan, size_text
from llamakv.native import advice, devices
from llamakv.native.model_params import split_mode
from llamakv.worker.loading.sizing import sizes_for


def shortfalls(estimator: Estimator, plan: Plan) -> Iterator[str]:
    """A warning for each."""
    shape, config = estimator.shape, estimator.config
    if plan.sizes.n_ctx < sizes_for(shape, config).n_ctx:
        yield f"n_ctx is {plan.sizes.n_ctx:,}, as no more fits in memory."
    if plan.pages:
        ram = plan.needs[0]
        yield (
            f"The experts take {size_text(ram.paged)}, but RAM has room for "
            f"{size_text(ram.free - ram.total)} of them. The rest are read from the file as they "
            "are used, which is slow. A smaller quantization would fit."
        )
    if config.swa_full is False and shape.window and plan.sizes.swa_full:
        yield "swa_full=False has no effect: this model keeps every cell."
    if config.n_gpu_layers != 0:
        yield from _on_gpus(estimator, plan) if estimator.machine.gpus else _without_gpu(estimator)


def _on_gpus(estimator: Estimator, plan: Plan) -> Iterator[str]:
    config, blocks = estimator.config, len(estimator.shape.layers) - 1
    free = ", ".join(f"{gpu.name} has {size_text(gpu.free)} free" for gpu in estimator.machine.gpus)
    if config.n_gpu_layers is None and plan.n_gpu_layers >= 0:
        on_cpu = min(blocks + 1 - plan.n_gpu_layers, blocks)
        yield (
            f"{on_cpu} of {blocks} layers run on the CPU, as {free}. A smaller quantization or "
            "n_ctx would leave room for more on the GPU."
        )
    elif plan.cpu_experts:
        yield f"The experts of {len(plan.cpu_experts)} of {blocks} layers stay in RAM, as {free}."
    if config.main_gpu and split_mode(config) in ("layer", "tensor"):
        yield "main_gpu has no effect on a model that is split this way. Pass split_mode='none'."


def _without_gpu(estimator: Estimator) -> Iterator[str]:
    config = estimator.config
    if idle := advice.idle_backend(devices.backends()):
        yield idle
    elif advice.is_apple_silicon():
        yield advice.missing_backend(advice.hardware())
    elif config.n_gpu_layers not in (None, -1):
        yield "n_gpu_layers has no effect: this llama.cpp build found no GPU."
