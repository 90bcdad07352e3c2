"""Carry over how a model is meant to be run: special tokens, chat templates and sampling."""

from pathlib import Path
from typing import Any

from llamakv.models.convert.checkpoint import Json, Unsupported, read_json
from llamakv.models.convert.layout import Metadata

# llama.cpp ends generation at tokens with these texts without being told to.
_KNOWN_ENDS = {
    "</s>",
    "<end_of_turn>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
}
_SAMPLING = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def generation_metadata(folder: Path, config: Json, tokenizer: Json, tokens: list[str]) -> Metadata:
    """The GGUF keys for the checkpoint in `folder`."""
    settings = read_json(folder / "special_tokens_map.json")
    settings |= read_json(folder / "tokenizer_config.json")
    generation = read_json(folder / "generation_config.json")
    ids = {text: index for index, text in enumerate(tokens)}

    def declared(role: str) -> list[int]:
        """Every id that any file gives the role, the tokenizer's first."""
        token = settings.get(f"{role}_token")
        found: list[Any] = [ids.get(token["content"] if isinstance(token, dict) else token or "")]
        for source in (generation, config):
            value = source.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        return [n for n in dict.fromkeys(found) if isinstance(n, int) and 0 <= n < len(tokens)]

    ends = declared("eos")
    if not ends:
        raise Unsupported("it names no end-of-sequence token")
    others = [n for n in ends[1:] if tokens[n] not in _KNOWN_ENDS]
    if len(others) > 2:
        raise Unsupported(f"GGUF cannot hold all of its end tokens, {[tokens[n] for n in ends]}")

    before, after = framing(tokenizer.get("post_processor")) or (
        declared("bos")[:1] if settings.get("add_bos_token") else [],
        ends[:1] if settings.get("add_eos_token") else [],
    )
    if len(before) > 1 or after not in ([], ends[:1]):
        raise Unsupported("its tokenizer puts tokens other than BOS and EOS around a text")
    roles = {
        # Without a BOS, llama.cpp would take an ordinary token for it.
        "bos": before or declared("bos") or ends,
        "eos": ends,
        "eot": others[:1],
        "eom": others[1:],
        "unknown": declared("unk"),
        "padding": declared("pad"),
    }
    keys: Metadata = {f"tokenizer.ggml.{role}_token_id": n[0] for role, n in roles.items() if n}
    keys["tokenizer.ggml.add_bos_token"] = bool(before)
    keys["tokenizer.ggml.add_eos_token"] = bool(after)
    for theirs, (ours, kind) in _SAMPLING.items():
        if generation.get(theirs) is not None:
            keys[f"general.sampling.{ours}"] = kind(generation[theirs])
    return keys | _chat_templates(folder, settings)


def framing(processor: Json | None) -> tuple[list[int], list[int]] | None:
    """The ids that the tokenizer puts before and after a text, if it has a rule for that."""
    match processor:
        case {"processors": parts}:
            return next(filter(None, map(framing, parts)), None)
        case {"single": pieces, "special_tokens": special}:
            before: list[int] = []
            after: list[int] = []
            side = before
            for piece in pieces:
                if "Sequence" in piece:
                    side = after
                else:
                    side += special[piece["SpecialToken"]["id"]]["ids"]
            return before, after
        case None | {"type": "ByteLevel"}:
            return None
    raise Unsupported(f"its tokenizer's post-processor is {processor['type']}")


def _chat_templates(folder: Path, settings: Json) -> Metadata:
    inline = settings.get("chat_template")
    inline = inline or read_json(folder / "chat_template.json").get("chat_template") or []
    if isinstance(inline, str):
        templates = {"default": inline}
    else:
        templates = {entry["name"]: entry["template"] for entry in inline}
    # As in transformers, files win over tokenizer_config.json.
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = path.read_text("utf-8")
    if (path := folder / "chat_template.jinja").is_file():
        templates["default"] = path.read_text("utf-8")

    keys: Metadata = {}
    for name, template in templates.items():
        keys["tokenizer.chat_template" + ("" if name == "default" else f".{name}")] = template
    if named := [name for name in templates if name != "default"]:
        keys["tokenizer.chat_templates"] = named
    return keys
