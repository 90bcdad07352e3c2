"""Decide how much of a model's weights our kernels may keep a packed copy of."""

import functools
import math
import re
from collections.abc import Sequence
from ctypes import c_int, c_void_p
from dataclasses import dataclass

from llamakv.host import free_memory
from llamakv.native.kernels import binding
from llamakv.native.library import ggml_function
from llamakv.native.tensors import Tensor

_ACCELERATOR = 3  # GGML_BACKEND_DEVICE_TYPE_ACCEL
SHARE_OF_MEMORY = 0.75
"""The most that weights take with their copy. The rest is for the KV cache and the host program."""
MOST_THREADS_TO_EXPAND = 8
"""A copy that is larger than the weights saves a stream arithmetic, and costs it bandwidth.

By estimate, that is a loss from about ten of Zen 5's cores on two channels of memory.
"""


@dataclass(frozen=True, slots=True)
class Budgets:
    """Weights beyond the budgets are read from the file in every step."""

    budget: int
    """Bytes that the packed copies of single matrices may take."""
    expert_budget: int = 0
    expands: bool = True
    """Whether a copy may be much larger than its weights."""
    nearly_all: bool = False
    """Whether so little of the file is still read that its pages are cheap to let go of."""


def choose(
    tensors: Sequence[Tensor],
    *,
    evictable: bool = True,
    expands: bool = True,
    pages: bool = False,
    gpu_layers: int = 0,
) -> Budgets:
    """`evictable`: the file is mapped and not locked, so its pages give way to our copy.

    `pages`: the memory plan has no room for the experts beside the context.
    """
    # A GPU, or an accelerator such as BLAS, multiplies wide steps from the file's own pages.
    evictable = evictable and not gpu_layers and not _has_accelerator()
    tensors = _left_in_ram(tensors, gpu_layers)
    total = sum(tensor.size for tensor in tensors)
    copied = [t for t in tensors if is_packable(t.kind) and (expands or not is_expanded(t.kind))]
    ours = sum(tensor.size for tensor in copied)
    experts = sum(packed_size(t.kind, t.size) for t in copied if "_exps" in t.name)
    matrices = sum(packed_size(t.kind, t.size) for t in copied if "_exps" not in t.name)
    free = free_memory()
    room = int(free * SHARE_OF_MEMORY)
    budget = room - (total - ours if evictable else total)
    if matrices + experts <= budget and not pages:
        return Budgets(budget, budget, expands, nearly_all=evictable and ours > 0.99 * total)
    # A step reads all the matrices but few of the experts, whose pages can come and go.
    if evictable and experts and matrices <= room // 2:
        # Where not all can stay, a copy would push out experts that are used more than its own.
        all_stay = not pages and total <= free
        return Budgets(room // 2, max(budget - matrices, 0) if all_stay else 0, expands)
    return Budgets(0)


def _left_in_ram(tensors: Sequence[Tensor], gpu_layers: int) -> Sequence[Tensor]:
    """llama.cpp offloads the output first, and then blocks from the last."""
    if not gpu_layers:
        return tensors
    blocks = {t: int(t.name.split(".")[1]) for t in tensors if re.match(r"blk\.\d+\.", t.name)}
    kept = max(blocks.values(), default=-1) + 2 - gpu_layers
    return [t for t in tensors if t.name != "output.weight" and blocks.get(t, -math.inf) < kept]


def never_packed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those that steps read, but that get no packed copy.

    Examples are norms, routers, and token embeddings that do not also give the logits.
    """
    untied = any(tensor.name == "output.weight" for tensor in tensors)
    return [
        tensor
        for tensor in tensors
        if not is_packable(tensor.kind) or (untied and tensor.name == "token_embd.weight")
    ]


def is_packable(kind: int) -> bool:
    """Whether our kernels can keep a packed copy of weights of this ggml type."""
    return _packed_ratio(kind) > 0


def is_expanded(kind: int) -> bool:
    """Whether their copy is much larger than they are, as for the types that index a codebook."""
    return _packed_ratio(kind) > 1


def packed_size(kind: int, size: int) -> int:
    """Of the copy of `size` bytes of such weights, or 0 if they get none."""
    return round(size * _packed_ratio(kind))


@functools.cache
def _packed_ratio(kind: int) -> float:
    try:
        return float(binding.load().llamakv_packed_ratio(kind))
    except binding.Unavailable:
        return 0


def _has_accelerator() -> bool:
    return bool(ggml_function("ggml_backend_dev_by_type", c_void_p, c_int)(_ACCELERATOR))
