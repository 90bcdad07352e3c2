"""A plan: where a model's parts go, and how many bytes that takes from RAM and from each GPU."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from pydantic import ByteSize

from llamakv.core.config import EngineConfig
from llamakv.models.shape import Shape, Weights
from llamakv.native.devices import Gpu
from llamakv.native.kernels import packing
from llamakv.native.model_params import is_evictable, split_mode
from llamakv.native.sizes import Sizes
from llamakv.native.tensors import tensors

# What no model tells: the vocabulary and Python in RAM, the driver's own needs on a GPU.
_RAM_RESERVE, _GPU_RESERVE = 128 << 20, 512 << 20
_PIPELINE_COPIES = 4  # Of a step's inputs: GGML_SCHED_MAX_COPIES.


@dataclass(frozen=True, slots=True)
class Machine:
    free_ram: int
    gpus: Sequence[Gpu] = ()
    """Those that the model may use."""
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
    experts: int = 0
    """The part of the weights and their packed copy that is experts."""
    replaced: int = 0
    """The file's pages that give way to the packed copy, and so are not counted."""
    paged: int = 0
    """Experts that are read from the file when they are used, and so not counted."""

    @property
    def total(self) -> int:
        return self.weights + self.packed + self.kv + self.buffers + self.extra + self.reserve

    @property
    def fits(self) -> bool:
        return self.total <= self.free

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
    cpu_experts: tuple[int, ...]
    """The blocks on a GPU whose experts stay in RAM."""
    packs: bool
    needs: list[Need]
    """RAM first, then each GPU."""
    pipelines: bool = False
    """Whether one GPU can start on the next part of a step while another has the last."""
    expands: bool = False
    """Whether it also packs the weights whose copy is much larger than they are."""

    @property
    def fits(self) -> bool:
        return all(need.fits for need in self.needs)

    @property
    def pages(self) -> bool:
        return self.needs[0].paged > 0

    def without_packing(self) -> "Plan":
        """For when llama.cpp turns out to multiply. It never needs more."""
        return replace(self.with_copy_of(0), packs=False, expands=False)

    def with_copy_of(self, size: int) -> "Plan":
        """For when the packed copy turns out smaller. The rest of the file's pages then stay."""
        ram, *gpus = self.needs
        packed = min(size, ram.packed)
        kept = min(ram.replaced, ram.packed - packed)
        ram = replace(ram, weights=ram.weights + kept, packed=packed, replaced=ram.replaced - kept)
        return replace(self, needs=[ram, *gpus])


def budgets_for(path: Path, config: EngineConfig, plan: Plan) -> packing.Budgets:
    """How much of the copy that a plan allows is to be made."""
    if not plan.packs:
        return packing.Budgets(0)
    return packing.choose(
        tensors(path),
        evictable=is_evictable(config),
        expands=plan.expands,
        pages=plan.pages,
        gpu_layers=plan.n_gpu_layers,
    )


def size_text(count: int) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ")


@dataclass(frozen=True, slots=True)
class Estimator:
    """Adds up the plans for one model on one machine."""

    shape: Shape
    config: EngineConfig
    machine: Machine
    extra: int = 0
    """The bytes of what will be loaded beside the model, such as a projector."""

    def plan(
        self,
        sizes: Sizes,
        layers: int,
        *,
        packs: bool = False,
        expands: bool = False,
        pages: bool = False,
    ) -> Plan:
        """With `layers` on the GPUs. Experts stay in RAM as far as a GPU has no room for them."""
        shape = self.shape
        ram = Need("RAM", self.machine.free_ram, _RAM_RESERVE, shape.table)
        gpus = [Need(gpu.name, gpu.free, _GPU_RESERVE) for gpu in self.machine.gpus]
        homes = [ram if gpu is None else gpus[gpu] for gpu in self._placement(layers)]
        used = [need for need in gpus if any(home is need for home in homes)]
        for layer, home in zip(shape.layers, homes, strict=True):
            self._add(home, layer.dense, packs=packs and home is ram, expands=expands)
            self._add_experts(
                home,
                layer.experts,
                packs=packs and home is ram,
                expands=expands,
                pages=pages and home is ram,
            )
            home.kv += shape.kv_bytes(layer, sizes)
        if homes[-1] is not ram:
            homes[-1].weights += shape.tied
        (used[0] if used else ram).extra = self.extra
        ram.buffers = shape.logits_bytes(sizes)
        ram.buffers += shape.mask_bytes(sizes) if layers < 0 else shape.graph_bytes(sizes)
        pipelines = layers < 0 and len(used) > 1 and split_mode(self.config) == "layer"
        for need in used:
            copies = (_PIPELINE_COPIES - 1) * shape.mask_bytes(sizes) if pipelines else 0
            need.buffers = shape.graph_bytes(sizes) + copies

        if used and (layers >= 0 or (shape.experts and not all(need.fits for need in used))):
            # A wide step copies the CPU's weights to the first GPU, a matrix or two at a time.
            used[0].buffers += max(layer.weights.size for layer in shape.layers[:-1]) // 2
        cpu_experts = []
        for index, (layer, home) in enumerate(zip(shape.layers, homes, strict=True)):
            if layer.experts.size and home is not ram and not home.fits:
                home.weights -= layer.experts.size
                home.experts -= layer.experts.size
                self._add_experts(ram, layer.experts, packs=packs, expands=expands, pages=pages)
                cpu_experts.append(index)

        if used:  # A wide step uploads from the file's pages, so they stay beside a packed copy.
            ram.weights, ram.replaced = ram.weights + ram.replaced, 0
        for gpu, need in zip(self.machine.gpus, gpus, strict=True):
            if gpu.shares_ram and need in used:
                ram.place = f"RAM, with {gpu.name}'s share"
                for part in ("weights", "kv", "buffers", "extra"):
                    setattr(ram, part, getattr(ram, part) + getattr(need, part))
        needs = [ram, *used]
        return Plan(
            sizes, layers, tuple(cpu_experts), packs, needs, pipelines and not cpu_experts, expands
        )

    def _add(self, need: Need, weights: Weights, *, packs: bool, expands: bool) -> None:
        need.weights += weights.size
        if not packs:
            return
        same_size = weights.packable - weights.expandable
        need.packed += same_size + (weights.expanded if expands else 0)
        if is_evictable(self.config):
            replaced = weights.packable if expands else same_size
            need.replaced += replaced
            need.weights -= replaced

    def _add_experts(
        self, need: Need, experts: Weights, *, packs: bool, expands: bool, pages: bool
    ) -> None:
        if pages:
            need.paged += experts.size
        else:
            self._add(need, experts, packs=packs, expands=expands)
            need.experts += experts.size

    def _placement(self, layers: int) -> list[int | None]:
        """Each layer's GPU. llama.cpp offloads the last ones, in shares that follow free memory."""
        count, gpus = len(self.shape.layers), self.machine.gpus
        offloaded = count if layers < 0 else layers
        shares: list[float] = [*(self.config.tensor_split or ()), *[0] * len(gpus)]
        if not any(shares := shares[: len(gpus)]):
            shares = [max(gpu.free, 1) for gpu in gpus]
        ends = [end / sum(shares) for end in accumulate(shares)]
        on_gpus = (min(bisect_right(ends, n / offloaded), len(ends) - 1) for n in range(offloaded))
        return [*[None] * (count - offloaded), *on_gpus]
