"""Random-weight models with the layers of models that people run."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.random_model import RandomModel
from benchmarks.sdist import CACHE


def _heads(count: int, kv_count: int | list[int], size: int) -> dict[str, Any]:
    return {
        "attention.head_count": count,
        "attention.head_count_kv": kv_count,
        "attention.key_length": size,
        "attention.value_length": size,
    }


def _dense(model: RandomModel, *, layers: int = 16, shrink: int = 1) -> None:
    """Llama 3.2 1B. `shrink` divides its widths and its counts of heads."""
    hidden = 8192 // shrink
    heads = 32 // shrink
    kv_heads = 8 // shrink
    keys = {"feed_forward_length": hidden, "rope.dimension_count": 64, "rope.freq_base": 5e5}
    model.begin("llama", 2048 // shrink, layers, _heads(heads, kv_heads, 64) | keys)
    for layer in range(layers):
        model.norm(f"blk.{layer}.attn_norm")
        model.attention(layer, heads * 64, kv_heads * 64)
        model.norm(f"blk.{layer}.ffn_norm")
        model.feed_forward(layer, hidden)


def _experts(model: RandomModel) -> None:
    """Eight of Qwen3-30B-A3B's 48 layers."""
    keys = {
        "feed_forward_length": 6144,
        "expert_feed_forward_length": 768,
        "expert_count": 128,
        "expert_used_count": 8,
    }
    model.begin("qwen3moe", 2048, 8, _heads(32, 4, 128) | keys)
    for layer in range(8):
        model.norm(f"blk.{layer}.attn_norm")
        model.attention(layer, 32 * 128, 4 * 128)
        model.head_norms(layer, 128)
        model.norm(f"blk.{layer}.ffn_norm")
        model.router(f"blk.{layer}.ffn_gate_inp", 128)
        model.feed_forward(layer, 768, 128)


def _hybrid(model: RandomModel, *, layers: int = 24, shrink: int = 1) -> None:
    """Qwen3.5-0.8B."""
    hidden = 3584 // shrink
    mixers = _Mixers(1024 // shrink, 8 // shrink, 2 // shrink, 16 // shrink, 16 // shrink)
    model.begin("qwen35", mixers.width, layers, mixers.keys() | {"feed_forward_length": hidden})
    for layer in range(layers):
        model.feed_forward(layer, hidden)
        mixers.add(model, layer)


def _hybrid_experts(model: RandomModel, *, layers: int = 8, shrink: int = 1) -> None:
    """Eight of Qwen3.6-35B-A3B's 40 layers."""
    hidden, experts = 512, 256 // shrink**2
    mixers = _Mixers(2048 // shrink, 16 // shrink, 2, 16 // shrink, 32 // shrink)
    keys = {
        "expert_feed_forward_length": hidden,
        "expert_shared_feed_forward_length": hidden,
        "expert_count": experts,
        "expert_used_count": 8,
    }
    model.quantize_only_experts()
    model.begin("qwen35moe", mixers.width, layers, mixers.keys() | keys)
    for layer in range(layers):
        model.router(f"blk.{layer}.ffn_gate_inp", experts)
        model.feed_forward(layer, hidden, experts)
        model.router(f"blk.{layer}.ffn_gate_inp_shexp")
        model.shared_expert(layer, hidden)
        mixers.add(model, layer)


@dataclass(frozen=True)
class _Mixers:
    """Of Qwen3.5 and 3.6: three gated delta nets, then one gated attention layer."""

    width: int
    heads: int
    kv_heads: int
    key_heads: int
    """Of a delta net, as are the states."""
    states: int

    def keys(self) -> dict[str, Any]:
        return _heads(self.heads, self.kv_heads, 256) | {
            "full_attention_interval": 4,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "rope.freq_base": 1e7,
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 128 * self.states,
            "ssm.state_size": 128,
            "ssm.time_step_rank": self.states,
            "ssm.group_count": self.key_heads,
        }

    def add(self, model: RandomModel, layer: int) -> None:
        block, inner = f"blk.{layer}", 128 * self.states
        model.norm(f"{block}.attn_norm")
        model.norm(f"{block}.post_attention_norm")
        if layer % 4 == 3:
            model.attention(layer, self.heads * 256, self.kv_heads * 256, gated=True)
            model.head_norms(layer, 256)
            return
        channels = inner + 2 * 128 * self.key_heads
        model.matrix(f"{block}.attn_qkv", channels, self.width)
        model.matrix(f"{block}.attn_gate", inner, self.width)
        model.matrix(f"{block}.ssm_beta", self.states, self.width)
        model.matrix(f"{block}.ssm_alpha", self.states, self.width)
        model.matrix(f"{block}.ssm_out", self.width, inner)
        model.norm(f"{block}.ssm_norm", 128)
        model.floats(f"{block}.ssm_conv1d.weight", model.random.normal(0, 0.5, (channels, 4)))
        model.floats(f"{block}.ssm_dt.bias", np.full(self.states, -2))
        model.floats(f"{block}.ssm_a", np.full(self.states, -0.05))


def _gpt_oss(model: RandomModel, *, layers: int = 6, width: int = 2880, heads: int = 64) -> None:
    """Six of gpt-oss-20b's 24 layers. Its rows are not whole blocks of 256, and all have a bias."""
    experts, queries, cells = 32, 64 * heads, 8 * heads
    keys = {
        "feed_forward_length": width,
        "expert_feed_forward_length": width,
        "expert_count": experts,
        "expert_used_count": 4,
        "attention.sliding_window": 128,
        "rope.freq_base": 1.5e5,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    model.quantize_only_experts()
    model.begin("gpt-oss", width, layers, _heads(heads, heads // 8, 64) | keys)
    for layer in range(layers):
        block = f"blk.{layer}"
        model.norm(f"{block}.attn_norm")
        model.attention(layer, queries, cells)
        for name, size in (("q", queries), ("k", cells), ("v", cells), ("output", width)):
            model.bias(f"{block}.attn_{name}", size)
        model.norm(f"{block}.attn_sinks", heads)
        model.norm(f"{block}.post_attention_norm")
        model.router(f"{block}.ffn_gate_inp", experts)
        model.bias(f"{block}.ffn_gate_inp", experts)
        model.feed_forward(layer, width, experts)
        for name in ("gate", "up", "down"):
            model.bias(f"{block}.ffn_{name}_exps", experts, width)


def _lfm(model: RandomModel, *, layers: int = 16, shrink: int = 1) -> None:
    """LFM2.5-1.2B: ten gated convolutions, and six attention layers."""
    width, hidden = 2048 // shrink, 8192 // shrink
    kv_heads = [8 // shrink * (layer in (2, 5, 8, 10, 12, 14)) for layer in range(layers)]
    keys = {"feed_forward_length": hidden, "shortconv.l_cache": 3, "rope.freq_base": 1e6}
    model.begin("lfm2", width, layers, _heads(width // 64, kv_heads, 64) | keys, "token_embd_norm")
    for layer, attending in enumerate(kv_heads):
        block = f"blk.{layer}"
        model.norm(f"{block}.attn_norm")
        model.norm(f"{block}.ffn_norm")
        model.feed_forward(layer, hidden)
        if attending:
            model.attention(layer, width, attending * 64)
            model.head_norms(layer, 64)
            continue
        model.matrix(f"{block}.shortconv.in_proj", 3 * width, width)
        model.floats(f"{block}.shortconv.conv.weight", model.random.normal(0, 0.5, (width, 3)))
        model.matrix(f"{block}.shortconv.out_proj", width, width)


def _gemma(model: RandomModel, *, shrink: int = 1) -> None:
    """Six layers of Gemma 4, at the default sizes in transformers. The last has no window."""
    width, hidden, extra = 2304 // shrink, 9216 // shrink, 256
    sliding = [True] * 5 + [False]
    keys = {
        "feed_forward_length": hidden,
        "embedding_length_per_layer_input": extra,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": sliding,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
        "final_logit_softcapping": 30.0,
    }
    model.begin("gemma4", width, len(sliding), _heads(8, 4, 512) | keys)
    model.matrix("per_layer_token_embd", model.tokens, extra * len(sliding))
    model.matrix("per_layer_model_proj", extra * len(sliding), width, kind=Type.BF16)
    model.norm("per_layer_proj_norm", extra)
    model.norm("rope_freqs", 256)
    for layer, slides in enumerate(sliding):
        for name in ("attn", "post_attention", "ffn", "post_ffw", "post"):
            model.norm(f"blk.{layer}.{name}_norm")
        size = 256 if slides else 512
        model.attention(layer, 8 * size, 4 * size)
        model.head_norms(layer, size)
        model.feed_forward(layer, hidden)
        model.matrix(f"blk.{layer}.inp_gate", extra, width)
        model.matrix(f"blk.{layer}.proj", width, extra)
        model.norm(f"blk.{layer}.layer_output_scale", 1)


def _latent(
    model: RandomModel, *, width: int = 2048, hidden: int = 1536, experts: int = 64
) -> None:
    """Four of GLM-4.7-Flash's 47 layers: multi-head latent attention, and experts."""
    heads = 20
    keys = {
        "attention.value_length": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "attention.q_lora_rank": 768,
        "attention.kv_lora_rank": 512,
        "rope.dimension_count": 64,
        "vocab_size": model.tokens,
        "leading_dense_block_count": 0,
        "feed_forward_length": 10240,
        "expert_feed_forward_length": hidden,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_shared_count": 1,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        "expert_weights_norm": True,
        "expert_weights_scale": 1.8,
    }
    model.begin("deepseek2", width, 4, _heads(heads, 1, 576) | keys)
    for layer in range(4):
        block = f"blk.{layer}"
        model.norm(f"{block}.attn_norm")
        model.matrix(f"{block}.attn_q_a", 768, width)
        model.norm(f"{block}.attn_q_a_norm", 768)
        model.matrix(f"{block}.attn_q_b", heads * 256, 768)
        model.matrix(f"{block}.attn_kv_a_mqa", 576, width)
        model.norm(f"{block}.attn_kv_a_norm", 512)
        model.matrix(f"{block}.attn_k_b", heads, 512, 192, kind=Type.Q5_0)
        model.matrix(f"{block}.attn_v_b", heads, 256, 512)
        model.matrix(f"{block}.attn_output", width, heads * 256)
        model.norm(f"{block}.ffn_norm")
        model.router(f"{block}.ffn_gate_inp", experts)
        model.feed_forward(layer, hidden, experts)
        model.shared_expert(layer, hidden)


def _mamba(model: RandomModel, *, shrink: int = 1) -> None:
    """Ten of Granite-4.0-H-Micro's 40 layers: nine of Mamba-2, and one of attention."""
    width, hidden, heads, state = 2048 // shrink, 8192 // shrink, 64 // shrink, 128
    inner, kv_heads = 64 * heads, [8 // shrink * (layer == 5) for layer in range(10)]
    channels = inner + 2 * state
    keys = {
        "feed_forward_length": hidden,
        "rope.scaling.finetuned": False,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": heads,
        "ssm.group_count": 1,
        "logit_scale": 8.0,
        "residual_scale": 0.22,
    }
    model.begin("granitehybrid", width, 10, _heads(width // 64, kv_heads, 64) | keys)
    for layer, attending in enumerate(kv_heads):
        block = f"blk.{layer}"
        model.norm(f"{block}.attn_norm")
        model.norm(f"{block}.ffn_norm")
        model.feed_forward(layer, hidden)
        if attending:
            model.attention(layer, width, attending * 64)
            continue
        model.matrix(f"{block}.ssm_in", inner + channels + heads, width)
        model.matrix(f"{block}.ssm_out", width, inner)
        model.norm(f"{block}.ssm_norm", inner)
        model.floats(f"{block}.ssm_conv1d.weight", model.random.normal(0, 0.5, (channels, 4)))
        model.floats(f"{block}.ssm_conv1d.bias", np.zeros(channels))
        model.floats(f"{block}.ssm_dt.bias", np.full(heads, -2))
        model.floats(f"{block}.ssm_a", np.full((heads, 1), -0.5))
        model.floats(f"{block}.ssm_d", np.full((heads, 1), 0.1))


SHAPES: dict[str, tuple[Callable[[RandomModel], None], Type]] = {
    "dense-q4_k_m": (_dense, Type.Q4_K),
    "dense-q4_0": (_dense, Type.Q4_0),
    "dense-iq4_xs": (_dense, Type.IQ4_XS),
    "experts-q4_k_m": (_experts, Type.Q4_K),
    "hybrid-q4_k_m": (_hybrid, Type.Q4_K),
    "dense-iq3_xxs": (_dense, Type.IQ3_XXS),
    "dense-q2_k": (_dense, Type.Q2_K),
    "gemma-q4_k_m": (_gemma, Type.Q4_K),
    "latent-q4_k_m": (_latent, Type.Q4_K),
    "mamba-q4_k_m": (_mamba, Type.Q4_K),
    "qwen3.6-q4_k_m": (_hybrid_experts, Type.Q4_K),
    "gpt-oss-mxfp4": (_gpt_oss, Type.MXFP4),
    "lfm-q4_k_m": (_lfm, Type.Q4_K),
    "dense-bf16": (_dense, Type.BF16),
}
_SMALL_SHAPES: dict[str, tuple[Callable[[RandomModel], None], Type]] = {
    "small-dense": (functools.partial(_dense, layers=2, shrink=4), Type.Q4_K),
    "small-hybrid": (functools.partial(_hybrid, layers=4, shrink=2), Type.Q4_K),
    "small-gemma": (functools.partial(_gemma, shrink=9), Type.IQ3_XXS),
    "small-mamba": (functools.partial(_mamba, shrink=8), Type.Q4_K),
    "small-qwen3.6": (functools.partial(_hybrid_experts, layers=4, shrink=4), Type.Q4_K),
    "half-qwen3.6": (functools.partial(_hybrid_experts, layers=4, shrink=2), Type.Q4_K),
    "small-gpt-oss": (functools.partial(_gpt_oss, layers=2, width=320, heads=8), Type.MXFP4),
    "small-lfm": (functools.partial(_lfm, layers=4, shrink=4), Type.Q4_K),
    "small-latent": (functools.partial(_latent, width=256, hidden=256, experts=4), Type.Q4_K),
}
"""For tests, and for prompts so long that the others would take a CPU many minutes."""


def shaped_model(name: str, real: Path) -> Path:
    """It has the real model's vocabulary, so both take the same prompts."""
    return written_once(name, functools.partial(write_shape, name, real))


def written_once(name: str, write: Callable[[Path], Path]) -> Path:
    """The cached file of that name, which `write` makes on first use."""
    path = CACHE / "shapes" / f"{name}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path.with_suffix(".partial")).rename(path)
    return path


def write_shape(name: str, real: Path, path: Path) -> Path:
    add_layers, kind = (SHAPES | _SMALL_SHAPES)[name]
    model = RandomModel(path, real, kind)
    add_layers(model)
    model.close()
    return path
