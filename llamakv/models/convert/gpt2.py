"""The GPT-2 architecture's settings and tensors."""

from llamakv.models.convert.checkpoint import Json, Unsupported
from llamakv.models.convert.layout import Layout, Metadata, Weight

# llama.cpp's graph is fixed to these. The first value of each is transformers' default.
_FIXED = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


def gpt2_layout(config: Json) -> Layout:
    """Lay out a `GPT2LMHeadModel`."""
    for key, allowed in _FIXED.items():
        if config.get(key, allowed[0]) not in allowed:
            raise Unsupported(f"its {key} is {config[key]!r}")
    width, layers, vocab = config["n_embd"], config["n_layer"], config["vocab_size"]
    hidden, positions = config.get("n_inner") or 4 * width, config["n_positions"]

    # GPT-2's last hidden state has huge outliers, which a Q8_0 output matrix turns into noise.
    weights = [
        Weight("token_embd.weight", "wte.weight", (vocab, width), sensitive=True),
        Weight("position_embd.weight", "wpe.weight", (positions, width), exact=True),
    ]
    if not config.get("tie_word_embeddings", True):
        weights.append(Weight("output.weight", "lm_head.weight", (vocab, width), sensitive=True))
    modules: list[tuple[str, str, tuple[int, ...]]] = [("output_norm", "ln_f", (width,))]
    for layer in range(layers):
        modules += [
            (f"blk.{layer}.attn_norm", f"h.{layer}.ln_1", (width,)),
            (f"blk.{layer}.attn_qkv", f"h.{layer}.attn.c_attn", (width, 3 * width)),
            (f"blk.{layer}.attn_output", f"h.{layer}.attn.c_proj", (width, width)),
            (f"blk.{layer}.ffn_norm", f"h.{layer}.ln_2", (width,)),
            (f"blk.{layer}.ffn_up", f"h.{layer}.mlp.c_fc", (width, hidden)),
            (f"blk.{layer}.ffn_down", f"h.{layer}.mlp.c_proj", (hidden, width)),
        ]
    for name, source, shape in modules:
        # GPT-2's `Conv1D` stores its matrices input first.
        weights += [
            Weight(f"{name}.weight", f"{source}.weight", shape, transposed=len(shape) == 2),
            Weight(f"{name}.bias", f"{source}.bias", shape[-1:]),
        ]

    settings: Metadata = {
        "block_count": layers,
        "context_length": positions,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": config["n_head"],
        "attention.layer_norm_epsilon": float(config.get("layer_norm_epsilon", 1e-5)),
    }
    ignored = (".attn.bias", ".attn.masked_bias", "lm_head.weight")
    return Layout("gpt2", vocab, settings, weights, "transformer.", ignored)
