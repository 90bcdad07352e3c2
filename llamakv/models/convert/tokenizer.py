"""Describe a `tokenizer.json` in llama.cpp's terms, or refuse one that it would not reproduce."""

import json
import re

from gguf import TokenType

from llamakv.models.convert.checkpoint import Damaged, Json, Unsupported
from llamakv.models.convert.layout import Metadata

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = "Split " + _WORDS.replace("DIGITS", r"\p{N}{1,3}")
_QWEN2 = "Split " + _WORDS.replace("DIGITS", r"\p{N}")

# llama.cpp does not read a pre-tokenizer's rules: it has them built in, under these names.
# The key is the tokenizer's steps, and whether a word in the vocabulary skips the merges.
_BYTE_LEVEL = {
    (("ByteLevel words",), False): "gpt-2",
    (("Digits singly", "ByteLevel words"), False): "smollm",
    ((_LLAMA3, "ByteLevel"), True): "llama-bpe",
    ((_LLAMA3, "ByteLevel"), False): "smaug-bpe",
    ((_QWEN2, "ByteLevel"), False): "qwen2",
}
# These differ in where a space is added: after every special token too, at the start, or nowhere.
_SENTENCEPIECE = {
    ("Prepend ▁", "Replace spaces"): "always",
    ("Metaspace first",): "first",
    ("Metaspace never",): "never",
    ("Replace spaces",): "never",
}


def vocabulary(tokenizer: Json, size: int) -> tuple[list[str], Metadata]:
    """The tokens by id, padded to the `size` of the embedding table, and their GGUF keys."""
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise Unsupported(f"its tokenizer is {model['type']}, not BPE")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise Unsupported(f"its tokenizer has a {key}")
    steps = (*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer")))
    whole_words = bool(model.get("ignore_merges"))
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    tokens, types = token_table(tokenizer, size)

    keys: Metadata
    if pre := _BYTE_LEVEL.get((steps, whole_words)):
        keys = {"model": "gpt2", "pre": pre, "merges": [" ".join(pair) for pair in merges]}
    elif steps in _SENTENCEPIECE and model.get("byte_fallback") and not whole_words:
        if types.count(TokenType.BYTE) != 256:
            raise Unsupported("its tokenizer lacks some byte tokens")
        keys = _sentencepiece(tokens, merges, _SENTENCEPIECE[steps])
    else:
        raise Unsupported(f"its pre-tokenizer ({', '.join(steps) or 'none'}) is not a known one")
    keys |= {"tokens": tokens, "token_type": types, "clean_spaces": False}
    return tokens, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _sentencepiece(tokens: list[str], merges: list[list[str]], prepend: str) -> Metadata:
    joined = ["".join(pair) for pair in merges]
    if prepend == "first":
        # Only llama.cpp's BPE has this scheme. "sarvam-moe" is its name for raw UTF-8 that is
        # split nowhere but around newlines.
        if any("\n" in token and token.strip("\n") for token in joined):
            raise Unsupported("its tokenizer merges newlines with other characters")
        return {
            "model": "gpt2",
            "pre": "sarvam-moe",
            "merges": [" ".join(pair) for pair in merges],
            "metaspace.prepend_scheme": "first",
        }
    # llama.cpp joins the pair whose result scores highest, so earlier merges score higher.
    ranks = {token: rank for rank, token in reversed(list(enumerate(joined)))}
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": prepend == "always",
    }


def _steps(step: Json | None) -> list[str]:
    """Name each step by all that affects its output. An unknown one is named by its JSON."""
    match step:
        case None:
            return []
        case {"normalizers": parts} | {"pretokenizers": parts}:
            return [name for part in parts for name in _steps(part)]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["ByteLevel words" if step.get("use_regex", True) else "ByteLevel"]
        case {"type": "Digits", "individual_digits": True}:
            return ["Digits singly"]
        case {"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False}:
            return [f"Split {rule}"]
        case {"type": "Prepend", "prepend": "▁"}:
            return ["Prepend ▁"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["Replace spaces"]
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            return [f"Metaspace {scheme}"]
    return [json.dumps(step, ensure_ascii=False)]


def token_table(tokenizer: Json, size: int) -> tuple[list[str], list[int]]:
    model = tokenizer["model"]
    entries = {index: (text, TokenType.NORMAL) for text, index in model["vocab"].items()}
    for added in tokenizer.get("added_tokens") or ():
        for rule in ("lstrip", "rstrip", "single_word"):
            if added.get(rule):
                raise Unsupported(f"its token {added['content']!r} sets {rule}")
        kind = TokenType.CONTROL if added.get("special") else TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    if max(entries) >= size:
        raise Damaged(f"the tokenizer has the id {max(entries):,}, but vocab_size is {size:,}")

    tokens, types = [], []
    for index in range(size):
        text, kind = entries.get(index, (f"[PAD{index}]", TokenType.UNUSED))
        if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", text):
            kind = TokenType.BYTE
        tokens.append(text)
        types.append(int(kind))
    if len(set(tokens)) != size:
        raise Damaged("the tokenizer gives one token two ids")
    return tokens, types
