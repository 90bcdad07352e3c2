"""The values that a request's constraints list, and the places where a grammar offers only those.

A mask allows every token that could begin a value, so the token `n` would win for "negative" all
that the model gives to words with an n. At such a place whole values are compared instead.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from llamakv.core.options import Settings
from llamakv.core.vocabulary import Vocabulary
from llamakv.output.spelling import Spelling
from llamakv.output.walk import WORD, listed_among

if TYPE_CHECKING:
    from llguidance import LLMatcher

# No group is possessive, since Python before 3.11.5 matches those wrongly.
_LITERAL = r'"(?:[^"\\\n]|\\["\\nrt]|\\u[0-9a-fA-F]{4})*"'
_ALTERNATIVES = re.compile(rf"\s*root\s*::=\s*{_LITERAL}(?:\s*\|\s*{_LITERAL})+\s*")
"""How a client writes choices as GBNF."""
_DELIMITING_TOKENS = 256
_MOST_COMPARED = 256
"""More values are first narrowed down by their next token, so that no step is held up."""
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
    is_whole: bool = True
    """False if there are too many values, and it has only their next tokens."""


class ListedValues:
    """All choices, enums and constants of one request."""

    def __init__(self, settings: Settings, vocabulary: Vocabulary, spelling: Spelling) -> None:
        self._values = sorted({text.encode(errors="replace") for text in _listed(settings)})
        self._vocabulary = vocabulary
        self._spelling = spelling
        self._written = b""
        self._longest = max(map(len, self._values), default=0)
        self.most_tokens = sum(map(len, self._values)) + _DELIMITING_TOKENS
        """Where a grammar allows more tokens, it is not listing values."""

    def __bool__(self) -> bool:
        return len(self._values) > 1

    def note(self, token: int) -> None:
        self._written = (self._written + self._vocabulary.piece(token))[-_MOST_WRITTEN:]

    def offer(self, matcher: "LLMatcher", allowed: list[int]) -> Offer | None:
        """None unless the grammar is choosing among two or more of the values here."""
        forced = matcher.compute_ff_bytes()
        text = self._written + forced
        pieces = {token: self._vocabulary.piece(token) for token in allowed}
        firsts = {piece[:1] for piece in pieces.values()} | {b""}
        for start in range(max(0, len(text) - self._longest), len(text) + 1):
            begun = text[start:]
            if begun and start and WORD.match(begun) and WORD.match(text, start - 1):
                continue  # No value begins inside a word.
            rests = (forced + value[len(begun) :] for value in self._beginning(begun))
            possible = [rest for rest in rests if rest[:1] in firsts]
            if len(possible) > 1 and (offer := self._checked(matcher, possible, pieces, forced)):
                return offer
        return None

    def first_byte(self, token: int) -> bytes:
        return self._vocabulary.piece(token)[:1]

    def _beginning(self, begun: bytes) -> list[bytes]:
        after = begun + b"\xff"  # No text has this byte.
        return self._values[bisect_left(self._values, begun) : bisect_left(self._values, after)]

    def _checked(
        self, matcher: "LLMatcher", rests: list[bytes], pieces: dict[int, bytes], forced: bytes
    ) -> Offer | None:
        if len(rests) > _MOST_COMPARED:
            rests = list(self._spelt(rests, pieces))
        if is_whole := len(rests) <= _MOST_COMPARED:
            rests = listed_among(rests, matcher, self._spelling.byte_tokens)
        valid = self._spelt(rests, pieces)
        if len(valid) < 2:
            return None
        ordered = sorted(filter(None, valid))
        others = []
        for token, piece in pieces.items():
            at = bisect_left(ordered, piece)
            begins_one = at < len(ordered) and ordered[at].startswith(piece)
            if not (begins_one or any(piece[:n] in valid for n in range(1, len(piece)))):
                if WORD.match(piece, len(forced)):
                    return None
                others.append(token)
        if not is_whole:
            valid = {pieces[ids[0]] if ids else b"": ids[:1] for ids in valid.values()}
        return Offer(list(valid), list(valid.values()), others, is_whole)

    def _spelt(self, rests: list[bytes], allowed: Container[int]) -> dict[bytes, list[int]]:
        """The tokens of those that begin with an allowed one."""
        spelt = {rest: self._spelling.tokens(rest) for rest in rests}
        return {rest: ids for rest, ids in spelt.items() if not rest or (ids and ids[0] in allowed)}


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
