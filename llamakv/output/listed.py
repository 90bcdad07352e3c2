"""The values that a request's constraints list, and the places where a grammar offers only those.

A mask allows every token that could begin a value, so the token `n` would win for "negative" all
that the model gives to words with an n. At such a place whole values are compared instead.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from llamakv.core.options import Settings
from llamakv.core.vocabulary import Vocabulary
from llamakv.output.spelling import Spelling
from llamakv.output.walk import WORD, could_be_listed, listed_among

if TYPE_CHECKING:
    from llguidance import LLMatcher

# No group is possessive, since Python before 3.11.5 matches those wrongly.
_LITERAL = r'"(?:[^"\\\n]|\\["\\nrt]|\\u[0-9a-fA-F]{4})*"'
_ALTERNATIVES = re.compile(rf"\s*root\s*::=\s*{_LITERAL}(?:\s*\|\s*{_LITERAL})+\s*")
"""How a client writes choices as GBNF."""
_DELIMITING_TOKENS = 256
_FREE_SHARE = 0.9
"""Free text allows more than this share of a vocabulary, and no list does."""
_MOST_WRITTEN = 256
"""Values that have more bytes than this in common are told apart token by token."""


@dataclass(frozen=True, slots=True)
class Offer:
    """What a grammar allows at a place where it lists values."""

    rests: list[bytes]
    """What is left of each value. It is empty for one that has been written whole."""
    tokens: list[list[int]]
    """The same, as the tokenizer spells it."""
    others: list[int]
    """The allowed tokens that go on with no value: they end one, or begin something else."""


class ListedValues:
    """All choices, enums and constants of some constraints. Requests share it."""

    def __init__(self, settings: Settings, vocabulary: Vocabulary, spelling: Spelling) -> None:
        self._values = sorted({text.encode(errors="replace") for text in _listed(settings)})
        self._vocabulary = vocabulary
        self._spelling = spelling
        self._longest = max(map(len, self._values), default=0)
        starts = sum(map(len, self._values)) + _DELIMITING_TOKENS
        self.most_tokens = min(starts, int(vocabulary.size * _FREE_SHARE))
        """Where a grammar allows more tokens, it is not listing values."""
        spelling.remember(self._values)  # Here it holds no step up.

    def __bool__(self) -> bool:
        return len(self._values) > 1

    def offer(self, matcher: "LLMatcher", written: bytearray, allowed: list[int]) -> Offer | None:
        """None unless the grammar is choosing among two or more of the values after `written`."""
        forced = matcher.compute_ff_bytes()
        text, at = bytes(written[-_MOST_WRITTEN:]) + forced, len(forced)
        pieces = {token: self._vocabulary.piece(token) for token in allowed}
        seen = {p[at : at + 1] for p in pieces.values() if len(p) > at and p.startswith(forced)}
        for start in range(max(0, len(text) - self._longest), len(text) + 1):
            begun = text[start:]
            if begun and start and WORD.match(begun) and WORD.match(text, start - 1):
                continue  # No value begins inside a word.
            if not could_be_listed(self._values, begun, seen, forced=bool(forced)):
                continue
            values = listed_among(self._values, begun, matcher, self._spelling.byte_tokens)
            if len(values) > 1:
                rests = [forced + value[len(begun) :] for value in values]
                return self._offer(rests, pieces, has_empty=not values[0])
        return None

    def _offer(
        self, rests: list[bytes], pieces: dict[int, bytes], *, has_empty: bool
    ) -> Offer | None:
        """`pieces` are the allowed tokens'. `has_empty`: the first rest is the empty string's."""
        spelt = {rest: self._spelling.tokens(rest) for rest in rests}
        valid = {r: ids for r, ids in spelt.items() if not r or (ids and ids[0] in pieces)}
        if len(valid) < 2:
            return None
        ordered = list(filter(None, valid))
        others = []
        for token, piece in pieces.items():
            at = bisect_left(ordered, piece)
            if not (at < len(ordered) and ordered[at].startswith(piece)):
                others.append(token)
        if has_empty and others:  # Any text begins with it, so only the tokens that close it count.
            valid.pop(rests[0], None)
        return Offer(list(valid), list(valid.values()), others)


def _listed(settings: Settings) -> Iterator[str]:
    yield from settings.choices or ()
    if settings.grammar is not None and _ALTERNATIVES.fullmatch(settings.grammar):
        yield from (json.loads(s, strict=False) for s in re.findall(_LITERAL, settings.grammar))
    schemas = [tool.schema for tool in settings.callable_tools]
    for schema in filter(None, [settings.schema, *schemas]):
        for value in _constants(schema.json):
            if isinstance(value, str):  # Some formats write a tool's strings bare.
                yield from (value, json.dumps(value, ensure_ascii=False)[1:-1])
            elif not isinstance(value, list | dict):
                yield json.dumps(value)


def _constants(node: Any) -> Iterator[Any]:
    """A value too many does no harm, because the grammar decides which of them stand where."""
    if isinstance(node, dict):
        yield from node["enum"] if isinstance(node.get("enum"), list) else ()
        yield from [node["const"]] if "const" in node else ()
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _constants(child)
