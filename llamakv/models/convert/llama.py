"""The Llama architecture's settings and tensors."""

import math

import numpy as np

from llamakv.models.convert.checkpoint import Floats, Json, Unsupported
from llamakv.models.convert.layout import Layout, Metadata, Weight


def llama_layout(config: Json) -> Layout:
    """Lay out a `LlamaForCausalLM`. Defaults are those of transformers' `LlamaConfig`."""
    if config.get("hidden_act", "silu") != "silu":
        raise Unsupported(f"its activation is {config['hidden_act']}, not silu")
    width, hidden = config["hidden_size"], config["intermediate_size"]
    layers, vocab = config["num_hidden_layers"], config["vocab_size"]
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head = config.get("head_dim") or width // heads
    rope_settings, computed = _rope(config, head)

    weights = [
        Weight("token_embd.weight", "embed_tokens.weight", (vocab, width)),
        Weight("output_norm.weight", "norm.weight", (width,)),
    ]
    if not config.get("tie_word_embeddings", False):
        weights.append(Weight("output.weight", "lm_head.weight", (vocab, width)))
    projections = [
        ("attn_q", "self_attn.q_proj", heads * head, width, head),
        ("attn_k", "self_attn.k_proj", kv_heads * head, width, head),
        ("attn_v", "self_attn.v_proj", kv_heads * head, width, 0),
        ("attn_output", "self_attn.o_proj", width, heads * head, 0),
        ("ffn_gate", "mlp.gate_proj", hidden, width, 0),
        ("ffn_up", "mlp.up_proj", hidden, width, 0),
        ("ffn_down", "mlp.down_proj", width, hidden, 0),
    ]
    norms = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    for layer in range(layers):
        for ours, theirs in norms.items():
            name, source = f"blk.{layer}.{ours}", f"layers.{layer}.{theirs}"
            weights.append(Weight(f"{name}.weight", f"{source}.weight", (width,)))
        for ours, theirs, rows, columns, rotary in projections:
            name, source = f"blk.{layer}.{ours}", f"layers.{layer}.{theirs}"
            weights.append(
                Weight(f"{name}.weight", f"{source}.weight", (rows, columns), rotary_head=rotary)
            )
            if config.get("attention_bias" if ours.startswith("attn") else "mlp_bias"):
                weights.append(
                    Weight(f"{name}.bias", f"{source}.bias", (rows,), rotary_head=rotary)
                )

    settings: Metadata = {
        "block_count": layers,
        "context_length": config.get("max_position_embeddings", 2048),
        "embedding_length": width,
        "feed_forward_length": hidden,
        "vocab_size": vocab,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        **rope_settings,
    }
    ignored = ("rotary_emb.inv_freq", "lm_head.weight")
    return Layout("llama", vocab, settings, weights, "model.", ignored, computed)


def _rope(config: Json, head: int) -> tuple[Metadata, dict[str, Floats]]:
    # transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = float(rope.get("rope_theta") or config.get("rope_theta") or 10_000)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        raise Unsupported("it has a partial_rotary_factor")
    settings: Metadata = {"rope.dimension_count": head, "rope.freq_base": base}

    if kind == "llama3":
        return settings, {"rope_freqs.weight": _llama3_divisors(rope, base, head)}
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    elif kind != "default":
        raise Unsupported(f"its RoPE scaling is {kind!r}, not llama3, linear or yarn")
    if kind == "yarn":
        usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
        for key in (*usual, "attention_factor", "mscale", "mscale_all_dim"):
            if rope.get(key) not in (None, usual.get(key)):
                raise Unsupported(f"its YaRN scaling sets {key}")
        settings["rope.scaling.original_context_length"] = (
            rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
        )
    return settings, {}


def _llama3_divisors(rope: Json, base: float, head: int) -> Floats:
    """What each frequency is divided by: 1 for fast ones, `factor` for slow, a blend between."""
    frequencies = base ** -(np.arange(0, head, 2) / head)
    cycles = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.interp(cycles, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)
