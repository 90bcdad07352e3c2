"""Choose GPU layers and a context that fit in memory, before anything is loaded."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from pydantic import ByteSize

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.models.shape import Shape
from llamakv.native.sizes import Sizes
from llamakv.native.devices import Gpu

# What no header tells: the vocabulary and Python in RAM, the driver's own needs on a GPU.
_RAM_RESERVE, _GPU_RESERVE = 128 << 20, 512 << 20
# Down to here a default context gives way, so that every layer stays on the GPU.
_ROOMY_CONTEXT = 4096
_SMALLEST_CONTEXT = 512


@dataclass(frozen=True, slots=True)
class Machine:
    free_ram: int
    gpus: Sequence[Gpu] = ()
    packs: bool = False
    """Whether our kernels would make their own copy of the weights."""


@dataclass(slots=True)
class Need:
    """The bytes that a plan takes from one kind of memory."""

    place: str
    free: int
    reserve: int
    weights: int = 0
    packed: int = 0
    kv: int = 0
    buffers: int = 0
    extra: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.packed + self.kv + self.buffers + self.extra + self.reserve

    def __str__(self) -> str:
        parts = {
            "weights": self.weights,
            "packed weights": self.packed,
            "KV pool": self.kv,
            "buffers": self.buffers,
            "projector and adapters": self.extra,
            "reserve": self.reserve,
        }
        listed = ", ".join(f"{name} {size_text(size)}" for name, size in parts.items() if size)
        return f"{size_text(self.total)} of {self.place} ({listed}), of {size_text(self.free)} free"


@dataclass(frozen=True, slots=True)
class Plan:
    sizes: Sizes
    n_gpu_layers: int
    """As llama.cpp counts them: the output is one, and -1 is all."""
    packs: bool
    needs: list[Need]
    """RAM first, then each GPU."""

    @property
    def fits(self) -> bool:
        return all(need.total <= need.free for need in self.needs)

    def without_packing(self, config: EngineConfig) -> "Plan":
        """For when llama.cpp turns out to multiply. It never needs more."""
        ram, *gpus = self.needs
        mapped = ram.packed if is_evictable(config) else 0
        ram = replace(ram, weights=ram.weights + mapped, packed=0)
        return replace(self, packs=False, needs=[ram, *gpus])


def is_evictable(config: EngineConfig) -> bool:
    """Whether the file's pages give way to a packed copy."""
    return config.use_mmap and not config.use_mlock


def size_text(count: int) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ")


def choose_plan(
    shape: Shape, config: EngineConfig, wanted: Sizes, machine: Machine, extra: int = 0
) -> Plan:
    """The best plan that fits, changing only what `config` leaves open.

    `extra` is the bytes of what will be loaded beside the model, such as a projector.
    """
    asked = config.n_gpu_layers if machine.gpus else 0
    all_sizes = list(_smaller(shape, config, wanted))
    roomy = [sizes for sizes in all_sizes if sizes.n_ctx >= _ROOMY_CONTEXT] or [wanted]
    layer_counts = [-1, *range(len(shape.layers) - 1, -1, -1)] if asked is None else [asked]
    candidates = [(sizes, layer_counts[0]) for sizes in roomy]
    # If some layers must stay on the CPU anyway, a few more do not justify a small context.
    candidates += [(sizes, n) for sizes in all_sizes for n in layer_counts]
    for sizes, layers in candidates:
        # A packed copy only buys speed, so it is the first thing to go.
        for packs in (True, False) if machine.packs and layers >= 0 else (False,):
            plan = estimate(shape, config, sizes, layers, replace(machine, packs=packs), extra)
            if plan.fits:
                return plan
    raise ModelError(_refusal(plan, config))


def estimate(
    shape: Shape, config: EngineConfig, sizes: Sizes, layers: int, machine: Machine, extra: int = 0
) -> Plan:
    ram = Need("RAM", machine.free_ram, _RAM_RESERVE, shape.table.weights)
    gpus = [Need(gpu.name, gpu.free, _GPU_RESERVE) for gpu in machine.gpus]
    homes = [ram if n is None else gpus[n] for n in _placement(shape, config, layers, machine)]
    evictable = is_evictable(config)
    for layer, home in zip(shape.layers, homes, strict=True):
        packed = layer.packable if machine.packs and home is ram else 0
        home.packed += packed
        home.weights += layer.weights - (packed if evictable else 0)
        home.kv += shape.kv_bytes(layer, sizes, config.kv_type)
    if homes[-1] is not ram:
        homes[-1].weights += shape.tied
    used = [
        (gpu, need)
        for gpu, need in zip(machine.gpus, gpus, strict=True)
        if any(home is need for home in homes)
    ]
    for need in (ram, *(need for _, need in used)):
        need.buffers = shape.graph_bytes(sizes)
    ram.buffers += shape.logits_bytes(sizes)
    (used[0][1] if used else ram).extra = extra
    for gpu, need in used:
        if gpu.shares_ram:
            ram.place = f"RAM, with {gpu.name}'s share"
            for part in ("weights", "kv", "buffers", "extra"):
                setattr(ram, part, getattr(ram, part) + getattr(need, part))
    return Plan(sizes, layers, machine.packs, [ram, *(need for _, need in used)])


def _placement(
    shape: Shape, config: EngineConfig, layers: int, machine: Machine
) -> list[int | None]:
    """Each layer's GPU. llama.cpp offloads the last ones, in shares that follow free memory."""
    count = len(shape.layers)
    offloaded = count if layers < 0 else min(layers, count)
    shares: list[float] = [*(config.tensor_split or ()), *[0] * len(machine.gpus)]
    if not any(shares := shares[: len(machine.gpus)]):
        shares = [max(gpu.free, 1) for gpu in machine.gpus]
    ends = [end / sum(shares) for end in accumulate(shares)]
    on_gpus = (min(bisect_right(ends, n / offloaded), len(ends) - 1) for n in range(offloaded))
    return [*[None] * (count - offloaded), *on_gpus]


def _smaller(shape: Shape, config: EngineConfig, sizes: Sizes) -> Iterator[Sizes]:
    """`sizes`, then less and less of what was left to its default."""
    fewest = max(config.parallel or 0, 4)
    while True:
        yield sizes
        shrinks = config.n_ctx is None and sizes.n_ctx > _SMALLEST_CONTEXT
        states = shape.recurrent and config.n_seq_max is None and sizes.n_seq_max > fewest
        if states and not (shrinks and sizes.n_ctx > _ROOMY_CONTEXT):
            sizes = replace(sizes, n_seq_max=max(sizes.n_seq_max // 2, fewest))
        elif shrinks:
            n_ctx = 1 << (sizes.n_ctx - 1).bit_length() - 1
            tokens, outputs = (min(n, n_ctx) for n in (sizes.n_batch, sizes.n_outputs))
            sizes = replace(sizes, n_ctx=n_ctx, n_batch=tokens, n_outputs=outputs)
        else:
            return


def _refusal(plan: Plan, config: EngineConfig) -> str:
    need = next(need for need in plan.needs if need.total > need.free)
    excess, in_ram = need.total - need.free, need is plan.needs[0]
    remedies = {
        "lower n_gpu_layers": not in_ram,
        "raise n_gpu_layers": in_ram and len(plan.needs) > 1 and plan.n_gpu_layers >= 0,
        "lower n_ctx": config.n_ctx is not None and need.kv + need.buffers > excess,
        'pass kv_type="q8_0"': config.kv_type == "f16" and need.kv * 0.45 > excess,
        "pass projector=False, or fewer adapters": need.extra > excess,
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
