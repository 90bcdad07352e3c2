"""Find out whether a grammar lists values at a place, by following all that it allows there.

That a value is allowed does not show it. A free string allows every other field's values, and a
mask may not tell it from a list, because both begin with the same quotation mark.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher

WORD = re.compile(rb"[0-9A-Za-z\x80-\xff]")
"""A byte of a word or a number, which cannot be what ends a value."""


def listed_among(
    texts: Iterable[bytes], matcher: "LLMatcher", byte_tokens: Mapping[int, int]
) -> list[bytes]:
    """The texts that the grammar lists next. None of them if it allows others on the way."""
    try:
        return _Walk(matcher.deep_copy(), byte_tokens).forced(sorted(texts), 0)
    except _NotListed:
        return []


class _NotListed(Exception):
    pass


class _Walk:
    """Its methods take sorted texts, whose first `at` bytes the matcher has consumed."""

    def __init__(self, matcher: "LLMatcher", byte_tokens: Mapping[int, int]) -> None:
        self._matcher = matcher
        self._byte_tokens = byte_tokens

    def forced(self, texts: list[bytes], at: int) -> list[bytes]:
        """Through the bytes that the grammar forces, if any."""
        forced = self._matcher.compute_ff_bytes()
        end = at + len(forced)
        if reaching := [text for text in texts if text[at:end] == forced]:
            self._consume(forced)
            found = self._fork(reaching, end)
            self._take_back(len(forced))
            if found:
                return found
        # Of several that end among those bytes, the shorter ones are another field's.
        inside = (text for text in texts if len(text) < end and forced.startswith(text[at:]))
        return [text for text in inside if not WORD.match(forced, len(text) - at)][-1:]

    def _fork(self, texts: list[bytes], at: int) -> list[bytes]:
        """From a place at which the model has a choice."""
        ended = [text for text in texts[:1] if len(text) == at]
        others = self._next_bytes()
        groups = groupby(texts[len(ended) :], lambda text: text[at : at + 1])
        ways = {byte: list(group) for byte, group in groups if byte in others}
        if not (ended or ways):
            return []
        # Before the first byte, whatever else is allowed has tokens of its own to compete with.
        may_leave = bool(ended) or not at
        _check(others - ways.keys(), may_leave)
        found = []
        for byte, group in ways.items():
            self._consume(byte)
            if further := self.forced(group, at + 1):
                found += further
                others.remove(byte)
            self._take_back(1)
        if found or ended:
            _check(others, may_leave)
        return ended + found if others else found

    def _next_bytes(self) -> set[bytes]:
        """With an empty one if the grammar may end here."""
        if self._matcher.is_stopped():
            return {b""}
        mask = self._matcher.compute_bitmask()
        tokens = self._byte_tokens.items()
        allowed = {bytes([byte]) for byte, token in tokens if mask[token >> 3] >> (token & 7) & 1}
        return allowed | {b""} if self._matcher.is_accepting() else allowed

    def _consume(self, text: bytes) -> None:
        tokens = [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]
        if len(tokens) < len(text) or (tokens and not self._matcher.consume_tokens(tokens)):
            raise _NotListed

    def _take_back(self, count: int) -> None:
        if count and not self._matcher.rollback(count):
            raise _NotListed


def _check(others: set[bytes], may_leave: bool) -> None:
    if others and (not may_leave or any(map(WORD.match, others))):
        raise _NotListed
