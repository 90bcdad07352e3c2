"""How many bytes each part of a model needs, from its header alone."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llamakv.core.gguf_header import read_header
from llamakv.core.shards import shard_paths
from llamakv.native.sizes import Sizes
from llamakv.native.kernels.packing import is_packable
from llamakv.native.sequences import ids_for

_KV_BYTES = {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}
_BLOCK = re.compile(r"blk\.(\d+)\.(.*)")
_RECURRENT = ("ssm_", "shortconv", "time_mix")
_FLOAT = 4
_GAPS = 1.2  # ggml cannot reuse every byte that a graph frees.


@dataclass(slots=True)
class Layer:
    weights: int = 0
    packable: int = 0
    """The part of the weights that our kernels would copy."""
    cell_values: int = 0
    state_values: int = 0
    """Of recurrent state, for each sequence."""


@dataclass(frozen=True, slots=True)
class Shape:
    table: Layer
    """What tokens are looked up in. It always stays in RAM."""
    layers: list[Layer]
    """The blocks, then the output."""
    tied: int
    """The bytes that the output shares with the table."""
    n_ctx_train: int
    window: int
    recurrent: bool
    generates: bool
    n_vocabulary: int
    token_values: int
    """The most activations that are alive together, for one token."""
    digest: bytes = field(default=b"", compare=False)
    """Of the headers."""
    weights: Mapping[int, int] = field(default_factory=dict, compare=False)
    """The bytes of each ggml type, leaving out a table that is only looked up in."""
    experts: bool = False
    architecture: str = ""

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state."""
        return sum(layer.state_values for layer in self.layers) * _FLOAT

    def kv_bytes(self, layer: Layer, sizes: Sizes, kv_type: str) -> int:
        cells = layer.cell_values * _KV_BYTES[kv_type] * sizes.cells
        return int(cells) + layer.state_values * _FLOAT * ids_for(sizes.n_seq_max, self.window)

    def logits_bytes(self, sizes: Sizes) -> int:
        rows = max(sizes.n_outputs, ids_for(sizes.n_seq_max, self.window))
        return rows * self.n_vocabulary * _FLOAT if self.generates else 0

    def graph_bytes(self, sizes: Sizes) -> int:
        """A step's masks and activations. The logits reuse the activations' room."""
        ids = ids_for(sizes.n_seq_max, self.window)
        tokens = min(max(sizes.n_batch, sizes.n_outputs, ids), sizes.cells)
        masks = 2 if self.window else any(layer.cell_values for layer in self.layers)
        mask = tokens * sizes.cells * 2 * (masks if self.generates else 1)
        states = 3 * max(layer.state_values for layer in self.layers) * _FLOAT * ids
        activations = max(tokens * self.token_values * _FLOAT + states, self.logits_bytes(sizes))
        return int((mask + activations) * _GAPS)


def read_shape(path: Path) -> Shape:
    """Of a file that `check_gguf` has passed. llama.cpp's sizes are in its llama-hparams.cpp."""
    headers = []
    for shard in shard_paths(path):
        with shard.open("rb") as file:
            file.seek(4)
            headers.append(read_header(file))
    keys = _Keys(headers[0].values)
    count = keys("block_count")
    table, layers = Layer(), [Layer() for _ in range(count + 1)]
    parts: list[set[str]] = [set() for _ in layers]
    sizes = {}
    weights: Counter[int] = Counter()
    untied = any(name == "output.weight" for header in headers for name, _, _ in header.tensors)
    for name, kind, size in (tensor for header in headers for tensor in header.tensors):
        block = _BLOCK.fullmatch(name)
        index = min(int(block[1]), count) if block else count
        layer = table if not block and "embd" in name and "norm" not in name else layers[index]
        layer.weights += size
        if layer is not table or (name == "token_embd.weight" and not untied):
            weights[kind] += size
        layer.packable += size * is_packable(kind)
        parts[index].add(block[2] if block else name)
        sizes[name] = size, size * is_packable(kind)

    generates = keys.generates()
    tied = 0
    if generates and "output.weight" not in sizes:
        tied, packable = sizes.get("token_embd.weight", (0, 0))
        layers[-1].packable += packable
    table.packable = 0
    with_memory = count - keys("nextn_predict_layers") - keys("attention.shared_kv_layers")
    for index in range(max(with_memory, 0) if generates else 0):
        recurrent = any(part.startswith(_RECURRENT) for part in parts[index])
        if recurrent:
            layers[index].state_values = keys.state_values()
        if not recurrent or "attn_output.weight" in parts[index]:
            layers[index].cell_values = keys.cell_values(index)
    return Shape(
        table,
        layers,
        tied,
        n_ctx_train=keys("context_length"),
        window=keys("attention.sliding_window"),
        recurrent=any(layer.state_values for layer in layers),
        generates=generates,
        n_vocabulary=len(headers[0].values["tokenizer.ggml.tokens"]),
        token_values=keys.token_values(),
        digest=b"".join(header.digest for header in headers),
        weights=weights,
        architecture=headers[0].values["general.architecture"],
        experts=any("_exps" in name for name in sizes),
    )


class _Keys:
    """An architecture's numbers. One that is missing or malformed is 0, for llama.cpp to judge."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values, self._architecture = values, values["general.architecture"]

    def __call__(self, key: str, layer: int | None = None) -> int:
        value = self._raw(key)
        if isinstance(value, list):
            value = max(value if layer is None else value[layer : layer + 1], default=0)
        return max(int(value), 0) if isinstance(value, int) else 0

    def generates(self) -> bool:
        encoder = self._architecture.startswith("gemma-embedding")
        return not encoder and self._raw("attention.causal") is not False

    def cell_values(self, layer: int) -> int:
        heads = self("attention.head_count", layer)
        if self._raw("attention.head_count_kv") is None:
            kv_heads = heads
        else:
            kv_heads = self("attention.head_count_kv", layer)
        pattern = "attention.sliding_window_pattern"
        slides = isinstance(self._raw(pattern), list) and self(pattern, layer)
        key, value = (
            (slides and self(f"attention.{kind}_length_swa"))
            or self(f"attention.{kind}_length")
            or self("embedding_length") // max(heads, 1)
            for kind in ("key", "value")
        )
        # Latent attention reads its values out of the keys.
        return kv_heads * (key if self("attention.key_length_mla") else key + value)

    def state_values(self) -> int:
        width, history = self("embedding_length"), max(self("ssm.conv_kernel") - 1, 0)
        if head := self("wkv.head_size"):
            return width * ((self("token_shift_count") or 2) + head)
        if length := self("shortconv.l_cache"):
            return width * (length - 1)
        if head := self("kda.head_dim"):
            return self("attention.head_count") * head * (3 * (history or 3) + head)
        inner, state = self("ssm.inner_size"), self("ssm.state_size")
        return history * (inner + 2 * self("ssm.group_count") * state) + state * inner

    def token_values(self) -> int:
        width = self("embedding_length")
        expert = self("expert_feed_forward_length") or self("feed_forward_length")
        hidden = max(self("feed_forward_length"), self("expert_used_count") * (expert + width))
        queries = self("attention.head_count") * self("attention.key_length")
        return 4 * width + max(3 * hidden, 4 * queries, 8 * self("ssm.inner_size"))

    def _raw(self, key: str) -> Any:
        return self._values.get(f"{self._architecture}.{key}")
