"""Give up what the options leave open, until a model fits in memory."""

from collections.abc import Iterator
from dataclasses import replace

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.host import usable_cores
from llamakv.models.plan import Estimator, Plan
from llamakv.native.kernels.packing import MOST_THREADS_TO_EXPAND, SHARE_OF_MEMORY
from llamakv.native.model_params import is_evictable
from llamakv.native.sizes import Sizes

# Down to here a default context gives way, so that every layer stays on the GPU or in RAM.
_ROOMY_CONTEXT = 4096
_SMALLEST_CONTEXT = 512
_ROOMY_SEQUENCES, _FEWEST_SEQUENCES = 12, 4
_WINDOWED_SEQUENCES = (16, 8, _FEWEST_SEQUENCES)


def fit(estimator: Estimator, wanted: Sizes) -> Plan:
    """The best plan with at most the `wanted` sizes."""
    for plan in _candidates(estimator, wanted):
        if plan.fits:
            return plan
    raise ModelError(_refusal(plan, estimator.config))


def with_packing(estimator: Estimator, sizes: Sizes, layers: int, *, pages: bool = False) -> Plan:
    """A packed copy only buys speed, so it is there only if it fits."""
    if estimator.machine.packs and layers >= 0:
        if _may_expand(estimator):
            expanded = estimator.plan(sizes, layers, packs=True, expands=True, pages=pages)
            ram = expanded.needs[0]
            if expanded.fits and ram.weights + ram.packed <= SHARE_OF_MEMORY * ram.free:
                return expanded
        packed = estimator.plan(sizes, layers, packs=True, pages=pages)
        if packed.fits:
            return packed
    return estimator.plan(sizes, layers, pages=pages)


def _may_expand(estimator: Estimator) -> bool:
    if not any(layer.weights.expandable for layer in estimator.shape.layers):
        return False
    return (estimator.config.n_threads or usable_cores()) <= MOST_THREADS_TO_EXPAND


def windowed(estimator: Estimator, sizes: Sizes) -> list[Sizes]:
    """The ways to keep only each sequence's window that save memory, most sequences first."""
    shape, config = estimator.shape, estimator.config
    if config.swa_full is not None or not any(layer.sliding_cell for layer in shape.layers):
        return []
    counts = [config.n_seq_max or max(n, config.parallel or 0) for n in _WINDOWED_SEQUENCES]
    ways = [replace(sizes, n_seq_max=count, swa_full=False) for count in dict.fromkeys(counts)]
    return [way for way in ways if way.window_cells(shape.window) < way.cells]


def _candidates(estimator: Estimator, wanted: Sizes) -> Iterator[Plan]:
    """In order of preference. The last is the one that asks for least."""
    shape = estimator.shape
    ladder = [[sizes, *windowed(estimator, sizes)] for sizes in _smaller(estimator, wanted)]
    roomy = [ways for ways in ladder if ways[0].n_ctx >= min(_ROOMY_CONTEXT, wanted.n_ctx)]
    most = _layer_counts(estimator)[0]
    for ways in roomy:
        plans = [with_packing(estimator, sizes, most) for sizes in ways]
        yield from sorted(plans, key=lambda plan: bool(plan.cpu_experts))
    # If some layers must stay on the CPU anyway, a few more do not justify a small context.
    may_page = shape.experts and is_evictable(estimator.config)
    stages = [(roomy, False), (ladder, True)] if may_page else [(ladder, False)]
    for rungs, pages in stages:
        for ways in rungs:
            plans = [_most_offloaded(estimator, sizes, pages=pages) for sizes in ways]
            yield from sorted(
                plans, key=lambda plan: -(plan.n_gpu_layers % (len(shape.layers) + 1))
            )


def _most_offloaded(estimator: Estimator, sizes: Sizes, *, pages: bool) -> Plan:
    """Only a GPU's own limit takes layers off it. On the CPU they would need no less RAM."""
    for layers in _layer_counts(estimator):
        if all(need.fits for need in estimator.plan(sizes, layers).needs[1:]):
            break
    return with_packing(estimator, sizes, layers, pages=pages)


def _layer_counts(estimator: Estimator) -> list[int]:
    """How many layers may go to the GPUs, the most first."""
    asked, count = estimator.config.n_gpu_layers, len(estimator.shape.layers)
    if not estimator.machine.gpus:
        return [0]
    if asked is None:
        return [-1, *range(count - 1, -1, -1)]
    return [-1 if asked >= count else asked]


def _smaller(estimator: Estimator, sizes: Sizes) -> Iterator[Sizes]:
    """`sizes`, then less and less of what was left to its default."""
    config = estimator.config
    has_states = config.n_seq_max is None and (estimator.shape.keeps_states or not sizes.swa_full)
    roomy, fewest = (max(config.parallel or 0, n) for n in (_ROOMY_SEQUENCES, _FEWEST_SEQUENCES))
    while True:
        yield sizes
        shrinks = config.n_ctx is None and sizes.n_ctx > _SMALLEST_CONTEXT
        is_roomy = shrinks and sizes.n_ctx > _ROOMY_CONTEXT
        if has_states and sizes.n_seq_max > roomy:
            sizes = replace(sizes, n_seq_max=roomy)
        elif has_states and sizes.n_seq_max > fewest and not is_roomy:
            sizes = replace(sizes, n_seq_max=max(sizes.n_seq_max // 2, fewest))
        elif shrinks:
            n_ctx = 1 << (sizes.n_ctx - 1).bit_length() - 1
            tokens, outputs = (min(n, n_ctx) for n in (sizes.n_batch, sizes.n_outputs))
            sizes = replace(sizes, n_ctx=n_ctx, n_batch=tokens, n_outputs=outputs)
        else:
            return


def _refusal(plan: Plan, config: EngineConfig) -> str:
    need = next(need for need in plan.needs if not need.fits)
    excess, in_ram = need.total - need.free, need is plan.needs[0]
    remedies = {
        "lower n_gpu_layers": not in_ram,
        "raise n_gpu_layers": in_ram and len(plan.needs) > 1 and plan.n_gpu_layers >= 0,
        "lower n_ctx": config.n_ctx is not None and need.kv + need.buffers > excess,
        'pass kv_type="q8_0"': config.kv_type == "f16" and need.kv * 0.45 > excess,
        "pass projector=False, or fewer adapters": need.extra > excess,
        "leave swa_full out": bool(config.swa_full) and need.kv > excess,
        "leave use_mmap and use_mlock out": in_ram and need.experts > excess,
        "lower n_batch": need.buffers / 2 > excess,
        "lower n_seq_max": config.n_seq_max is not None and need.kv + need.buffers > excess,
        "choose a smaller model or quantization": True,
    }
    advice = ", or ".join(remedy for remedy, helps in remedies.items() if helps)
    override = " To count on swap or on paging, set LLAMAKV_FREE_RAM." if in_ram else ""
    return (
        f"The model does not fit: with n_ctx={plan.sizes.n_ctx:,} it needs {need}. "
        f"{advice[0].upper()}{advice[1:]}.{override}"
    )
