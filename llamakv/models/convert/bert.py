"""The BERT architecture's settings and tensors, its tokenizer and its pooling."""

import json
from pathlib import Path

from gguf import PoolingType, TokenType

from llamakv.models.convert.checkpoint import Damaged, Json, Unsupported, read_json
from llamakv.models.convert.generation import framing
from llamakv.models.convert.layout import Layout, Metadata, Weight
from llamakv.models.convert.tokenizer import token_table
from llamakv.models.convert.unigram import unigram_keys
from llamakv.models.sources import MODULES, POOLING

# llama.cpp's graph is fixed to these. The first value of each is transformers' default.
_FIXED = {
    "hidden_act": ("gelu", "gelu_new", "gelu_pytorch_tanh"),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
}
_POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


def bert_layout(config: Json) -> Layout:
    """Lay out a `BertModel`, or a cross-encoder on one."""
    for key, allowed in _FIXED.items():
        if config.get(key, allowed[0]) not in allowed:
            raise Unsupported(f"its {key} is {config[key]!r}")
    width, hidden = config["hidden_size"], config["intermediate_size"]
    layers, vocab = config["num_hidden_layers"], config["vocab_size"]
    positions, types = config["max_position_embeddings"], config.get("type_vocab_size", 2)

    tables = [
        ("token_embd", "word", vocab),
        ("position_embd", "position", positions),
        ("token_types", "token_type", types),
    ]
    weights = [
        Weight(
            f"{ours}.weight",
            f"embeddings.{theirs}_embeddings.weight",
            (rows, width),
            exact=theirs != "word",
        )
        for ours, theirs, rows in tables
    ]
    modules: list[tuple[str, str, tuple[int, ...]]] = [
        ("token_embd_norm", "embeddings.LayerNorm", (width,))
    ]
    for layer in range(layers):
        modules += [
            (f"blk.{layer}.{ours}", f"encoder.layer.{layer}.{theirs}", shape)
            for ours, theirs, shape in (
                ("attn_q", "attention.self.query", (width, width)),
                ("attn_k", "attention.self.key", (width, width)),
                ("attn_v", "attention.self.value", (width, width)),
                ("attn_output", "attention.output.dense", (width, width)),
                ("attn_output_norm", "attention.output.LayerNorm", (width,)),
                ("ffn_up", "intermediate.dense", (hidden, width)),
                ("ffn_down", "output.dense", (width, hidden)),
                ("layer_output_norm", "output.LayerNorm", (width,)),
            )
        ]
    for name, source, shape in modules:
        weights += [
            Weight(f"{name}.weight", f"{source}.weight", shape),
            Weight(f"{name}.bias", f"{source}.bias", shape[:1]),
        ]
    if _is_cross_encoder(config):
        labels = len(config.get("id2label") or range(config.get("num_labels", 2)))
        if labels != 1:
            raise Unsupported(f"it is a classifier with {labels} labels, where a reranker has one")
        for name, source, rows in (("cls", "pooler.dense", width), ("cls.output", "classifier", 1)):
            weights += [
                Weight(f"{name}.weight", f"{source}.weight", (rows, width), exact=True),
                Weight(f"{name}.bias", f"{source}.bias", (rows,)),
            ]

    settings: Metadata = {
        "block_count": layers,
        "context_length": positions,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": float(config.get("layer_norm_eps", 1e-12)),
        "attention.causal": False,
    }
    ignored = ("position_ids", "pooler.dense.weight", "pooler.dense.bias")
    return Layout("bert", vocab, settings, weights, "bert.", ignored)


def bert_metadata(folder: Path, config: Json, tokenizer: Json) -> Metadata:
    """The GGUF keys for the tokenizer and the pooling of the checkpoint in `folder`."""
    processor = tokenizer.get("post_processor") or {}
    if processor.get("type") in ("BertProcessing", "RobertaProcessing"):
        before, after = processor["cls"][1:], processor["sep"][1:]
    else:
        before, after = framing(processor or None) or ([], [])
    if (len(before), len(after)) != (1, 1):
        raise Unsupported("its tokenizer does not put one token before a text and one after")
    keys: Metadata = {
        "token_type_count": config.get("type_vocab_size", 2),
        "bos_token_id": before[0],
        "seperator_token_id": after[0],  # As llama.cpp spells it.
        "padding_token_id": config.get("pad_token_id") or 0,
    }
    if tokenizer["model"].get("type") == "Unigram":
        keys |= unigram_keys(tokenizer, config["vocab_size"]) | {"eos_token_id": after[0]}
        keys |= {f"add_{token}_token": True for token in ("bos", "eos", "sep")}
    else:
        keys |= _wordpiece_keys(folder, tokenizer, config["vocab_size"])
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    pooling = PoolingType.RANK if _is_cross_encoder(config) else _pooling(folder)
    return named | {"bert.pooling_type": int(pooling)}


def _wordpiece_keys(folder: Path, tokenizer: Json, size: int) -> Metadata:
    model, normalizer = tokenizer["model"], tokenizer.get("normalizer") or {}
    if (model.get("type"), model.get("continuing_subword_prefix")) != ("WordPiece", "##"):
        raise Unsupported(f"its tokenizer is {model.get('type')}, not Unigram or WordPiece")
    if (
        (tokenizer.get("pre_tokenizer") or {}).get("type") != "BertPreTokenizer"
        or normalizer.get("type") != "BertNormalizer"
        or not (normalizer["clean_text"] and normalizer["handle_chinese_chars"])
    ):
        raise Unsupported("its tokenizer does not clean and split text as BERT's does")

    texts, types = token_table(tokenizer, size)
    # llama.cpp marks the pieces that start a word, and WordPiece those that do not.
    tokens = [
        text if kind != TokenType.NORMAL else text[2:] if text.startswith("##") else f"▁{text}"
        for text, kind in zip(texts, types, strict=True)
    ]
    strips = normalizer.get("strip_accents")
    lowers = read_json(folder / "sentence_bert_config.json").get("do_lower_case")
    keys: Metadata = {
        "model": "bert",
        "pre": "default",
        "tokens": tokens,
        "token_type": types,
        "unknown_token_id": texts.index(model["unk_token"]),
        "normalizer.lowercase": bool(normalizer["lowercase"] or lowers),
        "normalizer.strip_accents": bool(normalizer["lowercase"] if strips is None else strips),
    }
    if "[MASK]" in texts:
        keys["mask_token_id"] = texts.index("[MASK]")
    return keys


def _is_cross_encoder(config: Json) -> bool:
    return "BertForSequenceClassification" in (config.get("architectures") or ())


def _pooling(folder: Path) -> PoolingType:
    """As sentence-transformers reads it. To a plain checkpoint it gives the mean."""
    if not (folder / MODULES).is_file():
        return PoolingType.MEAN
    modules = json.loads((folder / MODULES).read_bytes())
    kinds = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if others := sorted(kinds.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise Unsupported(f"it has a {others[0]} module")
    if f"{kinds.get('Pooling')}/config.json" != POOLING:
        raise Unsupported(f"its pooling is not described by {POOLING}")
    if not (config := read_json(folder / POOLING)):
        raise Damaged(f"{POOLING} is missing")
    modes = config.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, on in config.items()
        if on and key.startswith("pooling_mode_")
    ]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLINGS:
        raise Unsupported(f"its pooling is {mode or 'none'}, not mean, cls or lasttoken")
    return _POOLINGS[mode]
