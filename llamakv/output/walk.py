"""Find out which values a grammar lists at a place, by following all that it allows there.

That a value is allowed does not show it. A free string allows every other field's values, and a
mask may not tell it from a list, because both begin with the same quotation mark.
"""

import re
from bisect import bisect_left
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher

WORD = re.compile(rb"[0-9A-Za-z\x80-\xff]")
"""A byte of a word or a number, which cannot be what ends a value."""
_MOST_FORKS = 200
"""A grammar that has allowed nothing else at so many is taken for a list."""


def listed_among(
    values: list[bytes], begun: bytes, matcher: "LLMatcher", byte_tokens: Mapping[int, int]
) -> list[bytes]:
    """Those of the sorted values that the grammar lists. None of them if it allows others too.

    They start with `begun`, which reaches to the end of any bytes that the grammar forces.
    """
    try:
        return sorted(_Walk(values, matcher.deep_copy(), byte_tokens).start(begun))
    except _NotListedError:
        return []


def could_be_listed(values: list[bytes], begun: bytes, seen: set[bytes], *, forced: bool) -> bool:
    """False if a mask already shows that `listed_among` would not find two, which spares its walk.

    `seen` are the bytes with which allowed tokens go on after `begun`. Unless the grammar has
    `forced` the last bytes of that, they are all that it allows there.
    """
    if len(_beginning(values, begun)) < 2:
        return False
    goes_on = (bool(_beginning(values, begun + byte)) for byte in seen)
    if not forced:
        return any(goes_on)
    return all(goes_on) or _is_among(values, begun) or begun.endswith(b"\\")


class _NotListedError(Exception):
    pass


class _Walk:
    """Its methods give the listed values that start with a text, which the matcher has consumed."""

    def __init__(
        self, values: list[bytes], matcher: "LLMatcher", byte_tokens: Mapping[int, int]
    ) -> None:
        self._values = values
        self._matcher = matcher
        self._byte_tokens = byte_tokens
        self._forks = 0

    def start(self, text: bytes) -> list[bytes]:
        self._consume(forced := self._matcher.compute_ff_bytes())
        # With nothing forced, whatever else is allowed has tokens of its own to compete with.
        return self._fork(text, may_leave=not forced)

    def _fork(self, text: bytes, *, may_leave: bool = False) -> list[bytes]:
        """From a place at which the model has a choice."""
        self._forks += 1
        ended = [text] if _is_among(self._values, text) else []
        others = self._next_bytes()
        sizes = {byte: len(_beginning(self._values, text + byte)) for byte in others if byte}
        # A pattern shows itself where the values are sparse, so those ways get the forks first.
        ways = sorted(filter(sizes.get, sizes), key=lambda byte: (sizes[byte], byte))
        if not (ended or ways):
            return []

        def check(leaving: set[bytes]) -> None:
            if not leaving or text.endswith(b"\\"):  # An escape has several spellings.
                return
            if not (ended or may_leave) or any(map(WORD.match, leaving)):
                raise _NotListedError

        check(others.difference(ways))
        found = []
        for byte in ways:
            self._consume(byte)
            if further := self._forced(text + byte):
                found += further
                others.remove(byte)
            self._take_back(1)
        if found or ended:
            check(others)
        return ended + found if others else found

    def _forced(self, text: bytes) -> list[bytes]:
        """Through the bytes that the grammar forces, if any."""
        if self._forks > _MOST_FORKS:
            values = (self._values[n] for n in _beginning(self._values, text))
            return [value for value in values if self._allows(value[len(text) :])]
        forced = self._matcher.compute_ff_bytes()
        if _beginning(self._values, text + forced):
            self._consume(forced)
            found = self._fork(text + forced)
            self._take_back(len(forced))
            if found:
                return found
        # Of several that end among those bytes, the shorter ones are another field's.
        found = []
        for n in range(len(forced)):
            if not _beginning(self._values, start := text + forced[:n]):
                break
            if _is_among(self._values, start) and not WORD.match(forced, n):
                found = [start]
        return found

    def _next_bytes(self) -> set[bytes]:
        """With an empty one if the grammar may end here."""
        if self._matcher.is_stopped():
            return {b""}
        mask = self._matcher.compute_bitmask()
        tokens = self._byte_tokens.items()
        allowed = {bytes([byte]) for byte, token in tokens if mask[token >> 3] >> (token & 7) & 1}
        return allowed | {b""} if self._matcher.is_accepting() else allowed

    def _allows(self, text: bytes) -> bool:
        return not text or self._matcher.validate_tokens(self._tokens(text)) == len(text)

    def _consume(self, text: bytes) -> None:
        if text and not self._matcher.consume_tokens(self._tokens(text)):
            raise _NotListedError

    def _take_back(self, count: int) -> None:
        if count and not self._matcher.rollback(count):
            raise _NotListedError

    def _tokens(self, text: bytes) -> list[int]:
        try:
            return [self._byte_tokens[byte] for byte in text]
        except KeyError:
            raise _NotListedError from None


def _is_among(values: list[bytes], text: bytes) -> bool:
    at = bisect_left(values, text)
    return values[at : at + 1] == [text]


def _beginning(values: list[bytes], text: bytes) -> range:
    """Where those are that start with it."""
    return range(bisect_left(values, text), bisect_left(values, text + b"\xff"))  # Not in UTF-8.
