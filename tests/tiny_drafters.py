"""Tiny models with MTP layers: inside the file, or in one beside it.

Only a few tokens are ever likely, so that random layers often guess right.
"""

from pathlib import Path

import numpy as np

from tests.tiny_models import SLIDING_WINDOW, TOKENS, Weights, qwen35, write_gguf

LAYOUTS = ("qwen35", "qwen35 and a file", "gemma4 and a file")
_LIKELY = list(b"abcd")
_WIDTH = _HEAD = 64
_NARROW = 32


def write_with_drafter(layout, folder):
    """Returns the model's path. A drafter file is named `mtp-tiny.gguf`."""
    model, drafter = Path(folder) / "tiny.gguf", Path(folder) / "mtp-tiny.gguf"
    if layout == "gemma4 and a file":
        write_gguf("gemma4", model, *_gemma4())
        write_gguf("gemma4-assistant", drafter, *_gemma4_assistant())
    elif layout == "qwen35":
        write_gguf("qwen35", model, *_qwen35())
    else:
        for path, left_out in ((model, "blk.2."), (drafter, ("blk.0.", "blk.1."))):
            weights, settings = _qwen35()
            weights.tensors = {
                n: t for n, t in weights.tensors.items() if not n.startswith(left_out)
            }
            write_gguf("qwen35", path, weights, settings)
    return model


def _head(weights, name, width):
    weights.matrix(name, len(TOKENS), width, gain=2)
    unlikely = np.setdiff1d(np.arange(len(TOKENS)), _LIKELY)
    rows = weights.tensors[f"{name}.weight"]
    rows[_LIKELY] -= rows[_LIKELY].mean(axis=0)  # So one of them is always above the rest.
    rows[unlikely] *= 0.01
    weights.fill("output_norm.weight", width, 1)


def _qwen35():
    weights = Weights()
    weights.normal("token_embd.weight", (len(TOKENS), _WIDTH), 0.5)
    _head(weights, "output", _WIDTH)
    settings = qwen35(weights)
    weights.attention("blk.2", normed=True, gated=True)
    weights.feed_forward("blk.2", norm="post_attention_norm")
    weights.matrix("blk.2.nextn.eh_proj", _WIDTH, 2 * _WIDTH)
    for name in ("enorm", "hnorm", "shared_head_norm"):
        weights.norm(f"blk.2.nextn.{name}")
    return weights, settings | {"block_count": 3, "nextn_predict_layers": 1}


_GEMMA4 = {
    "block_count": 2,
    "attention.sliding_window": SLIDING_WINDOW,
    "attention.sliding_window_pattern": [True, False],
    "attention.key_length_swa": _HEAD,
    "attention.value_length_swa": _HEAD,
    "embedding_length_per_layer_input": 0,
}


def _gemma4():
    weights = Weights()
    weights.normal("token_embd.weight", (len(TOKENS), _WIDTH), 0.5 / _WIDTH**0.5)
    _head(weights, "output", _WIDTH)
    weights.fill("rope_freqs.weight", _HEAD // 2, 1)
    for block in ("blk.0", "blk.1"):
        weights.attention(block, normed=True)
        weights.norm(f"{block}.attn_q_norm", 0.2)  # Gemma 4 does not scale its scores.
        weights.feed_forward(block)
        weights.norm(f"{block}.post_attention_norm", 0.6)
        weights.norm(f"{block}.post_ffw_norm", 0.3)
    return weights, _GEMMA4


def _gemma4_assistant():
    weights = Weights()
    _head(weights, "token_embd", _NARROW)
    weights.fill("rope_freqs.weight", _HEAD // 2, 1)
    weights.matrix("nextn.pre_projection", _NARROW, 2 * _WIDTH)
    weights.matrix("nextn.post_projection", _WIDTH, _NARROW)
    for block in ("blk.0", "blk.1"):
        for name in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"):
            weights.fill(f"{block}.{name}.weight", _NARROW, 1)
        weights.norm(f"{block}.attn_q_norm", 0.2)
        weights.fill(f"{block}.layer_output_scale.weight", 1, 1)
        for name in ("attn_q", "ffn_gate", "ffn_up"):
            weights.matrix(f"{block}.{name}", _WIDTH, _NARROW)
        for name in ("attn_output", "ffn_down"):
            weights.matrix(f"{block}.{name}", _NARROW, _WIDTH)
    widths = {"embedding_length": _NARROW, "embedding_length_out": _WIDTH}
    return weights, _GEMMA4 | widths | {"nextn_predict_layers": 2}
