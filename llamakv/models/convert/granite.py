"""Granite's mixture of experts: Llama with a router in each feed-forward, and four multipliers."""

import re
from dataclasses import replace

from llamakv.models.convert.checkpoint import Json
from llamakv.models.convert.layout import Layout, Metadata, Weight
from llamakv.models.convert.llama import llama_layout

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def granite_moe_layout(config: Json) -> Layout:
    """Lay out a `GraniteMoeForCausalLM`. Defaults are those of transformers' `GraniteMoeConfig`."""
    llama = llama_layout(config)
    width, hidden = config["hidden_size"], config["intermediate_size"]
    experts = config.get("num_local_experts", 8)

    weights = [w for w in llama.weights if not re.search(r"\.ffn_(gate|up|down)\.", w.name)]
    router, joined, down = (experts, width), (experts, 2 * hidden, width), (experts, width, hidden)
    for layer in range(config["num_hidden_layers"]):
        name, source = f"blk.{layer}.ffn", f"layers.{layer}.block_sparse_moe"
        weights += [
            Weight(f"{name}_gate_inp.weight", f"{source}.router.layer.weight", router, exact=True),
            Weight(f"{name}_gate_exps.weight", f"{source}.input_linear.weight", joined, half=0),
            Weight(f"{name}_up_exps.weight", f"{source}.input_linear.weight", joined, half=1),
            Weight(f"{name}_down_exps.weight", f"{source}.output_linear.weight", down),
        ]

    settings: Metadata = {
        **llama.settings,
        **{ours: float(config.get(theirs, 1)) for ours, theirs in _MULTIPLIERS.items()},
        "expert_count": experts,
        "expert_used_count": config.get("num_experts_per_tok", 2),
    }
    return replace(llama, architecture="granitemoe", settings=settings, weights=weights)
