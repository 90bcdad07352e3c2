"""SentencePiece's unigram tokenizer, which multilingual encoders take from XLM-RoBERTa."""

import base64

from gguf import TokenType

from llamakv.models.convert.checkpoint import Json, Unsupported
from llamakv.models.convert.layout import Metadata
from llamakv.models.convert.tokenizer import token_table


def unigram_keys(tokenizer: Json, size: int) -> Metadata:
    """The keys under `tokenizer.ggml`, but for the tokens around a text."""
    model = tokenizer["model"]
    if model.get("byte_fallback"):
        raise Unsupported("its unigram tokenizer falls back on bytes")
    keys: Metadata = {"model": "t5", "pre": "default", "add_space_prefix": True}
    merges_spaces = marks_words = False
    for step in (*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer"))):
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": encoded}:
                keys["precompiled_charsmap"] = base64.b64decode(encoded)
            case {"type": "WhitespaceSplit"}:
                merges_spaces = True
            case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " " | "▁"}:
                merges_spaces = True
            case {"type": "Strip"}:
                pass  # Merging spaces strips them too.
            case {"type": "Metaspace", "replacement": "▁"}:
                scheme = step.get("prepend_scheme", "always")
                marks_words = step.get("add_prefix_space", True) and scheme != "never"
            case _:
                raise Unsupported(f"its unigram tokenizer has a step {step.get('type')}")
    if not (merges_spaces and marks_words):
        raise Unsupported("its unigram tokenizer does not treat spaces as XLM-RoBERTa's does")

    # Text never becomes a special token, so what one would strip beside it does not matter.
    added = [
        {**token, "lstrip": False, "rstrip": False} if token.get("special") else token
        for token in tokenizer.get("added_tokens") or ()
    ]
    ids = {text: index for index, (text, _) in enumerate(model["vocab"])}
    tokens, types = token_table({"model": {"vocab": ids}, "added_tokens": added}, size)
    types[model["unk_id"]] = int(TokenType.UNKNOWN)
    scores = [float(score) for _, score in model["vocab"]]
    return keys | {
        "tokens": tokens,
        "token_type": types,
        "scores": scores + [0.0] * (size - len(scores)),
        "unknown_token_id": model["unk_id"],
        "remove_extra_whitespaces": True,
    }


def _steps(step: Json | None) -> list[Json]:
    if step is None:
        return []
    parts = step.get("normalizers", step.get("pretokenizers"))
    return [step] if parts is None else [each for part in parts for each in _steps(part)]
