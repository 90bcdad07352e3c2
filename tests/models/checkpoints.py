"""Tiny random checkpoints in transformers' format, each with other features to convert."""

import json

import numpy as np

from tests import tiny_models

TEXTS = [
    "hello there, the user is in the hall",
    " It's 12345 and I'LL say:\n\n  café 🦙\tdone. ",
    "<s>user\nhello</s> and then<s>the other",
]
PROMPT = "In the beginning there was nothing, and then the other thing was in there. " * 3

_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

VARIANTS = {
    "llama3": {"tokenizer": "llama3", "dtype": "BF16", "shards": 2, "rope_scaling": _LLAMA3_ROPE},
    "early-llama3": {"tokenizer": "early-llama3", "tie_word_embeddings": True, "head_dim": 32},
    "llama2": {
        "tokenizer": "prepend",
        "dtype": "F16",
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "metaspace": {"tokenizer": "first", "rope_parameters": _YARN | {"rope_theta": 5000.0}},
    "no-prefix": {"tokenizer": "never"},
    "biased": {"tokenizer": "qwen2", "attention_bias": True, "mlp_bias": True},
    "granite-moe": {
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.5,
    },
}


def write_checkpoint(folder, *, tokenizer="llama3", dtype="F32", shards=1, **settings):
    """`settings` go to config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 416,
        "hidden_size": 256,
        "intermediate_size": 80,  # Not a multiple of a quantized block.
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": 0,
        "eos_token_id": 1,
    } | settings
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", _tokenizer(tokenizer))
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"})

    tensors = list(_tensors(config).items())
    files = {f"model-{n + 1:05d}-of-{shards:05d}": tensors[n::shards] for n in range(shards)}
    for stem, part in files.items():
        _write_safetensors(folder / f"{stem if shards > 1 else 'model'}.safetensors", part, dtype)
    if shards > 1:
        places = {name: f"{stem}.safetensors" for stem, part in files.items() for name, _ in part}
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    return folder


def write_json(path, value):
    path.write_text(json.dumps(value))


def update_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def _tensors(config):
    random = np.random.RandomState(0)  # Its stream is frozen, which the reference values need.
    width, hidden = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", 64)
    tensors = {}

    def linear(name, rows, columns, bias=False):
        tensors[f"{name}.weight"] = random.normal(0, 1.3 / columns**0.5, (rows, columns))
        if bias:
            tensors[f"{name}.bias"] = random.normal(0, 0.5, rows)

    linear("model.embed_tokens", config["vocab_size"], width)
    if not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], width)
    tensors["model.norm.weight"] = random.normal(1, 0.1, width)
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}.{norm}.weight"] = random.normal(1, 0.1, width)
        bias = config.get("attention_bias")
        for name, heads in (("q", 4), ("k", 2), ("v", 2)):
            linear(f"{layer}.self_attn.{name}_proj", heads * head, width, bias)
        linear(f"{layer}.self_attn.o_proj", width, 4 * head, bias)
        if experts := config.get("num_local_experts"):
            linear(f"{layer}.block_sparse_moe.router.layer", experts, width)
            for name, shape in (("input", (2 * hidden, width)), ("output", (width, hidden))):
                matrices = random.normal(0, 1.3 / shape[1] ** 0.5, (experts, *shape))
                tensors[f"{layer}.block_sparse_moe.{name}_linear.weight"] = matrices
            continue
        bias = config.get("mlp_bias")
        linear(f"{layer}.mlp.gate_proj", hidden, width, bias)
        linear(f"{layer}.mlp.up_proj", hidden, width, bias)
        linear(f"{layer}.mlp.down_proj", width, hidden, bias)
    return tensors


def _write_safetensors(path, tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, tensor in tensors:
        values = tensor.astype("<f2" if dtype == "F16" else "<f4")
        raw = (values.view("<u2")[..., 1::2] if dtype == "BF16" else values).tobytes()
        span = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _tokenizer(style):
    special = ["<s>", "</s>", "<unk>", "<stop>", "<halt>", "<quit>"]
    merges = [merge.split(" ") for merge in [*tiny_models.MERGES, "1 2", "12 3", "3 4"]]
    normalizer = pre_tokenizer = None
    if sentencepiece := style in ("prepend", "first", "never"):
        merges = [[part.replace("Ġ", "▁") for part in pair] for pair in merges]
        tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", *map(chr, range(33, 127))]
        if style == "prepend":
            replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
            steps = [{"type": "Prepend", "prepend": "▁"}, replace]
            normalizer = {"type": "Sequence", "normalizers": steps}
        else:
            pre_tokenizer = {"type": "Metaspace", "replacement": "▁", "split": False}
            pre_tokenizer["prepend_scheme"] = style
    else:
        # No merge makes "Ġhall", so only a tokenizer that looks whole words up will use it.
        tokens = [*tiny_models.PLAIN[:256], "Ġhall"]
        pattern = {"Regex": _SPLIT % ("" if style == "qwen2" else "{1,3}")}
        split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        steps = [split, as_bytes | {"use_regex": False}]
        pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}

    # Ids run against the order of the merges, so that neither can stand in for the other.
    tokens = special + tokens + ["".join(pair) for pair in reversed(merges)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    pieces = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    add_bos = {
        "type": "TemplateProcessing",
        "single": pieces,
        "pair": [*pieces, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
    }
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": text, "special": True} | flags for n, text in enumerate(special)
        ],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": None if style in ("qwen2", "early-llama3") else add_bos,
        "decoder": None,
        "model": {
            "type": "BPE",
            "byte_fallback": sentencepiece,
            "ignore_merges": style == "llama3",
            "vocab": {text: n for n, text in enumerate(tokens)},
            "merges": merges,
        },
    }
