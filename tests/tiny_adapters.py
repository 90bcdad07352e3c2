"""LoRA adapters with seeded random weights, for the tiny models."""

import gguf
import numpy as np

from tests.tiny_projectors import write_gguf

RANK, ALPHA = 32, 16.0
_TARGETS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "ssm_in")


def deltas(model, seed):
    """For each matrix of the model's blocks, the pair whose product is added to it."""
    random, pairs = np.random.default_rng(seed), {}
    for tensor in gguf.GGUFReader(model).tensors:
        if tensor.name.split(".")[-2] in _TARGETS:
            columns, rows = tensor.shape.tolist()
            a = random.normal(0, columns**-0.5, (RANK, columns)).astype(np.float32)
            pairs[tensor.name] = a, random.normal(0, RANK**-0.5, (rows, RANK)).astype(np.float32)
    return pairs


def write_adapter(model, path, seed=0, *, architecture="llama", keys=None, tensors=None):
    """`keys` and `tensors` add to or replace its own."""
    own = {
        f"{name}.lora_{half}": values
        for name, pair in deltas(model, seed).items()
        for half, values in zip("ab", pair, strict=True)
    }
    facts = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": ALPHA}
    return write_gguf(path, architecture, facts | (keys or {}), own | (tensors or {}))


def write_merged(model, path, scales):
    """A copy of a float32 model with adapters, by seed, added into its weights."""
    path.write_bytes(model.read_bytes())
    reader = gguf.GGUFReader(path, "r+")
    for seed, scale in scales.items():
        pairs = deltas(model, seed)
        for tensor in reader.tensors:
            if tensor.name in pairs:
                a, b = pairs[tensor.name]
                tensor.data[...] += scale * ALPHA / RANK * (b @ a)
    reader.data.flush()
    return path
