"""Name the prefixes of a request's prompt, in any of the server's protocols, with no tokenizer."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

_BLOCK = 512
_MOST_BLOCKS = 2048
_LEADING = ("tools", "system", "instructions", "input_extra", "input_prefix", "prompt")


def prefix_keys(body: Mapping[str, Any], caller: bytes) -> list[bytes]:
    """A key for each block of text and each end of a message, which covers all before it."""
    key = caller + ascii(body.get("cache_salt")).encode()
    keys = []
    for block in islice(_blocks(body), _MOST_BLOCKS):
        key = hashlib.sha256(key + block.encode(errors="surrogatepass")).digest()[:16]
        keys.append(key)
    return keys


def _blocks(body: Mapping[str, Any]) -> Iterator[str]:
    turns = body.get("messages") or body.get("input") or []
    parts = [body.get(name) for name in _LEADING]
    for part in parts + (turns if isinstance(turns, list) else [turns]):
        text = _text(part)
        yield from (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK))


def _text(part: Any) -> str:
    """Clients respell old turns: a string becomes a list of parts, and `cache_control` moves on."""
    if isinstance(part, list):
        return "\n".join(map(_text, part))
    if isinstance(part, dict):
        said = part.get("content") or part.get("text")
        rest = {name: value for name, value in part.items() if name != "cache_control"}
        return _text(said) if said else json.dumps(rest, sort_keys=True)
    return "" if part is None else str(part)
