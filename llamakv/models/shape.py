"""The bytes that each part of a model needs. `footprint.py` adds all but the weights."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from llamakv.core.config import Override
from llamakv.core.gguf_header import read_header
from llamakv.core.shards import shard_paths
from llamakv.native.kernels.packing import is_expanded, is_packable, packed_size
from llamakv.native.model_params import EXPERTS
from llamakv.native.sizes import Sizes
from llamakv.native.tensors import sized_tensors

_BLOCK = re.compile(r"blk\.(\d+)\.(.*)")
_RECURRENT = ("ssm_", "shortconv", "time_mix")
_FOR_EACH_TOKEN = ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type")
_FLOAT = 4
# A narrower mask may lie in a gap between activations, and so save nothing by shrinking.
_SMALL_MASK_CELLS = 1024


class Cost(NamedTuple):
    """Bytes that grow with a context's cells and sequence ids."""

    fixed: float = 0
    per_cell: float = 0
    per_id: float = 0
    per_cell_and_id: float = 0
    """Where each sequence has cells of its own, as in DeepSeek V4."""

    def at(self, cells: int, ids: int) -> int:
        for_each_id = self.per_id + self.per_cell_and_id * cells
        return max(round(self.fixed + self.per_cell * cells + for_each_id * ids), 0)


@dataclass(frozen=True, slots=True)
class Weights:
    size: int = 0
    packable: int = 0
    """The part that our kernels would copy."""
    expandable: int = 0
    """Of that, the part whose copy would be much larger."""
    expanded: int = 0
    """The size of that part's copy."""

    @classmethod
    def of(cls, kind: int, size: int) -> "Weights":
        if is_expanded(kind):
            return cls(size, size, size, packed_size(kind, size))
        return cls(size, size * is_packable(kind))

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(
            self.size + other.size,
            self.packable + other.packable,
            self.expandable + other.expandable,
            self.expanded + other.expanded,
        )


@dataclass(slots=True)
class Layer:
    dense: Weights = field(default_factory=Weights)
    experts: Weights = field(default_factory=Weights)
    kv: Cost = field(default_factory=Cost)
    """Its cells and recurrent state."""
    sliding_cell: float = 0
    """The part of a cell that is not needed once it has left the window."""

    @property
    def weights(self) -> Weights:
        return self.dense + self.experts


@dataclass(frozen=True, slots=True)
class Shape:
    table: int
    """The bytes that tokens are looked up in. They always stay in RAM."""
    layers: list[Layer]
    """The blocks, then the output."""
    tied: int
    """The bytes that the output shares with the table."""
    n_ctx_train: int
    recurrent: bool
    generates: bool
    n_vocabulary: int
    window: int = 0
    graph: Cost = field(default_factory=Cost)
    """A step's masks and activations, for each of its tokens."""
    sliding_mask: float = 0
    """The part of the graph's `per_cell` that a cell outside the window does not need."""
    long_rope_from: int | None = None
    """A larger context than this would rotate every key differently."""
    digest: bytes = field(default=b"", compare=False)
    """Of the headers."""
    weights: Mapping[int, int] = field(default_factory=dict, compare=False)
    """The bytes of each ggml type, leaving out a table that is only looked up in."""
    architecture: str = ""
    has_mtp: bool = False
    """Whether its last block is a layer for multi-token prediction."""
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def experts(self) -> bool:
        return any(layer.experts.size for layer in self.layers)

    @property
    def keeps_states(self) -> bool:
        """Whether each sequence id takes memory of its own."""
        return self.recurrent or any(layer.kv.per_id >= 1 for layer in self.layers)

    def kv_bytes(self, layer: Layer, sizes: Sizes) -> int:
        spared = layer.sliding_cell * (sizes.cells - sizes.window_cells(self.window))
        return layer.kv.at(sizes.cells, sizes.ids(self.window)) - round(spared)

    def pool_bytes(self, sizes: Sizes) -> int:
        return sum(self.kv_bytes(layer, sizes) for layer in self.layers)

    def logits_bytes(self, sizes: Sizes) -> int:
        rows = max(sizes.n_outputs, sizes.ids(self.window))
        return rows * self.n_vocabulary * _FLOAT if self.generates else 0

    def graph_bytes(self, sizes: Sizes) -> int:
        sliding_cells = min(max(sizes.window_cells(self.window), _SMALL_MASK_CELLS), sizes.cells)
        spared = self.sliding_mask * (sizes.cells - sliding_cells)
        per_token = self.graph.at(sizes.cells, sizes.ids(self.window)) - spared
        return round(max(per_token, 0) * sizes.graph_tokens(self.window))

    def mask_bytes(self, sizes: Sizes) -> int:
        """The part of the graph that grows with the context."""
        fixed = self.graph.at(0, sizes.ids(self.window)) * sizes.graph_tokens(self.window)
        return max(self.graph_bytes(sizes) - fixed, 0)


def read_shape(path: Path, overrides: Mapping[str, Override] | None = None) -> Shape:
    """Of a file that `check_gguf` has passed. So far it costs nothing but its weights."""
    headers = []
    for shard in shard_paths(path):
        with shard.open("rb") as file:
            file.seek(4)
            headers.append(read_header(file))
    values = {**headers[0].values, **(overrides or {})}
    architecture = str(values["general.architecture"])
    blocks = _number(headers[0].values, "block_count")
    generates = values.get(f"{architecture}.attention.causal") is not False
    generates &= not architecture.startswith("gemma-embedding")
    tensors = {name: (kind, size) for h in headers for name, kind, size in sized_tensors(h)}

    table, tied, layers = 0, 0, [Layer() for _ in range(blocks + 1)]
    by_type: Counter[int] = Counter()
    for name, (kind, size) in tensors.items():
        weights, layer = Weights.of(kind, size), layers[layer_of(name, blocks)]
        if name == "token_embd.weight" and "output.weight" not in tensors:
            table, tied = table + size, size * generates
            layer.dense += replace(weights, size=0) if generates else Weights()
        elif is_table(name):
            table += size
            continue
        elif re.search(EXPERTS, name):
            layer.experts += weights
        else:
            layer.dense += weights
        by_type[kind] += size

    has_long_rope = any("rope_factors_long" in name for name in tensors)
    original_context = _number(values, "rope.scaling.original_context_length")
    return Shape(
        table,
        layers,
        tied,
        n_ctx_train=_number(values, "context_length"),
        recurrent=any(name.split(".", 2)[-1].startswith(_RECURRENT) for name in tensors),
        generates=generates,
        n_vocabulary=len(headers[0].values["tokenizer.ggml.tokens"]),
        long_rope_from=original_context if has_long_rope and original_context else None,
        digest=b"".join(header.digest for header in headers),
        weights=by_type,
        architecture=architecture,
        has_mtp=f"blk.{blocks - 1}.nextn.eh_proj.weight" in tensors,
        metadata={k: v for k, v in values.items() if v is not None and k not in _FOR_EACH_TOKEN},
    )


def layer_of(tensor: str, blocks: int) -> int:
    block = _BLOCK.fullmatch(tensor)
    return min(int(block[1]), blocks) if block else blocks


def is_table(tensor: str) -> bool:
    return not _BLOCK.fullmatch(tensor) and "embd" in tensor and "norm" not in tensor


def _number(values: Mapping[str, Any], key: str) -> int:
    """One of the architecture's. If it is missing or malformed it is 0, for llama.cpp to judge."""
    value = values.get(f"{values['general.architecture']}.{key}")
    return max(int(value), 0) if isinstance(value, int) else 0
