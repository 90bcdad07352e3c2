"""The least that a model needs of a machine's ceilings."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf

from benchmarks.ceilings import Ceilings

_FOR_QUERIES = {f"attn_{name}" for name in ("q", "q_a", "q_b", "k_b", "v_b", "output")} | {
    "ssm_out",
    "shortconv.out_proj",
}


@dataclass(frozen=True, slots=True)
class Layer:
    """The least that one layer needs."""

    shared_bytes: int
    """Of the weights that every token uses."""
    expert_bytes: int
    mixing_products: int
    """For one token to pass the weights around its attention or its recurrence."""
    query_products: int
    """Of those, the ones whose results no later token needs."""
    feed_forward_products: float
    cell_bytes: int
    cell_products: int
    """For one token to attend to one cell."""
    window: float
    state_bytes: int
    """Of one sequence's recurrent state."""


@dataclass(frozen=True, slots=True)
class Work:
    """The least that a model needs."""

    layers: list[Layer]
    output_bytes: int
    expert_share: float
    """Of the experts, the share that one token uses."""
    quantized: bool
    """If not, weights are multiplied in 16 bits, as attention is."""

    @classmethod
    def of(cls, path: Path) -> "Work":
        reader = gguf.GGUFReader(path)
        tensors = {tensor.name: tensor for tensor in reader.tensors}

        def value(key: str) -> Any:
            found = (field for name, field in reader.fields.items() if name.endswith(key))
            return next((field.contents() for field in found), 0)

        share = value(".expert_used_count") / max(value(".expert_count"), 1)
        sliding = value(".sliding_window_pattern")

        def layer(index: int) -> Layer:
            own = {
                name.split(".", 2)[2].removesuffix(".weight"): tensor
                for name, tensor in tensors.items()
                if name.startswith(f"blk.{index}.") and name.endswith(".weight")
                if len(tensor.shape) > 1
            }

            def width(name: str, axis: int = 1) -> int:
                return int(own[name].shape[axis]) if name in own else 0

            # In latent attention, every head's key is the whole cell, and its value most of it.
            latent = width("attn_kv_a_mqa")
            latent_products = width("attn_v_b", 2) * (latent + width("attn_v_b", 0))
            # Without a list, the file does not say which layers slide. All is the least work.
            slides = sliding[index] if isinstance(sliding, list) else True
            return Layer(
                shared_bytes=sum(t.n_bytes for name, t in own.items() if "_exps" not in name),
                expert_bytes=sum(t.n_bytes for name, t in own.items() if "_exps" in name),
                mixing_products=sum(t.n_elements for name, t in own.items() if "ffn_" not in name),
                query_products=sum(own[name].n_elements for name in own.keys() & _FOR_QUERIES),
                feed_forward_products=sum(
                    tensor.n_elements * (share if "_exps" in name else 1)
                    for name, tensor in own.items()
                    if "ffn_" in name
                ),
                cell_bytes=2 * (latent or width("attn_k") + width("attn_v")),
                cell_products=latent_products or 2 * width("attn_output", 0),
                window=(slides and value(".sliding_window")) or math.inf,
                state_bytes=4 * width("ssm_out", 0) * value(".ssm.state_size"),
            )

        output = tensors.get("output.weight", tensors["token_embd.weight"])
        if value(".shared_kv_layers"):
            raise SystemExit("There is no floor for layers that share their cells.")
        count = value(".block_count") - value(".nextn_predict_layers")
        quantized = gguf.GGML_QUANT_SIZES[output.tensor_type][0] > 1
        return cls([*map(layer, range(count))], output.n_bytes, share, quantized)

    def floor(self, ceilings: Ceilings, tokens: int, depth: int = 0, sequences: int = 1) -> float:
        """The fewest seconds for one step: to read its bytes or to multiply, whichever is longer.

        Each sequence has `tokens` new tokens on `depth` of its own. Routing is taken to be even.
        """
        read: float = self.output_bytes
        products = attending = 0.0
        for layer in self.layers:
            # Of a token that gives no logits, the last layer needs only the key and the value.
            whole = range(tokens - 1 if layer is self.layers[-1] else 0, tokens)
            fed = len(whole) * sequences
            read += layer.shared_bytes + layer.expert_bytes * (1 - (1 - self.expert_share) ** fed)
            read += sequences * (min(depth, layer.window) * layer.cell_bytes + layer.state_bytes)
            products += tokens * sequences * (layer.mixing_products - layer.query_products)
            products += fed * (layer.query_products + layer.feed_forward_products)
            pairs = sum(min(depth + token + 1, layer.window) for token in whole)
            attending += sequences * pairs * layer.cell_products
        rate = ceilings.weight_products if self.quantized else ceilings.attention_products
        multiplying = products / rate + attending / ceilings.attention_products
        return max(read / ceilings.bytes_read, multiplying)
