"""Draft by copying what followed the same tokens before: in the request, or in earlier replies.

Tokens are kept as the characters of a string, so that `str.rfind` does the search and there is
no index to build.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from llamakv.cache.spans import FIRST_CELL
from llamakv.cache.tree import PrefixTree
from llamakv.worker.drafting.drafter import LEARNING, Drafter, compound
from llamakv.worker.request.state import Request

MATCH_LENGTHS = (2, 3, 5, 8, 16)
"""The lengths of match that are told apart. A longer match is likelier to go on."""
_FIRST_RATES = dict(zip(MATCH_LENGTHS, (0.2, 0.3, 0.45, 0.65, 0.85), strict=True))
_REMEMBERED_TOKENS = 16384
_END = chr(0x10FFFF)


class Lookup:
    """One request's search. `earlier` is the text of earlier replies."""

    def __init__(self, earlier: str = "") -> None:
        self._text = ""
        self._earlier = earlier

    def guess(self, tokens: list[int], count: int) -> tuple[int, list[int]]:
        """The length of the best match for the last tokens, and up to `count` that followed it."""
        self._text += _spell(tokens[len(self._text) :])
        text = self._text
        matched = 0
        following = ""
        for source, end in ((text, len(text) - 1), (self._earlier, len(self._earlier))):
            for length in MATCH_LENGTHS:
                if length <= matched:
                    continue
                if length >= len(text) or (at := source.rfind(text[-length:], 0, end)) < 0:
                    break
                end = at + length  # A longer match cannot end later than this one.
                if after := source[end : end + count].partition(_END)[0]:
                    # A match that reaches the end of the text is a loop, and the draft loops too.
                    matched = length
                    following = (after * count)[:count] if source is text else after
        return matched, list(map(ord, following))


@dataclass(slots=True)
class _Record:
    """One request's acceptance rates by match length, and the guess that is being tried."""

    tokens: list[int]
    lookup: Lookup
    rates: dict[int, float] = field(default_factory=lambda: dict(_FIRST_RATES))
    matched: int = 0
    guess: list[int] = field(default_factory=list)
    position: int = 0

    def length_at(self, offset: int) -> int:
        """Each guessed token that is right makes the match one longer."""
        return MATCH_LENGTHS[bisect_right(MATCH_LENGTHS, self.matched + offset) - 1]

    def score(self, tokens: list[int]) -> None:
        """Learn from the last guess, whether or not it went into a step: that costs nothing."""
        pairs = zip(self.guess, tokens[self.position :], strict=False)
        for offset, (guessed, sampled) in enumerate(pairs):
            length = self.length_at(offset)
            rate = self.rates[length]
            # A long match is right so often that it takes many tokens to learn how often.
            speed = LEARNING / 3 if length == MATCH_LENGTHS[-1] and rate > 0.8 else LEARNING
            self.rates[length] += speed * ((guessed == sampled) - rate)
            if guessed != sampled:
                break


class Copier(Drafter):
    """The n-gram drafter.

    Earlier replies are kept by prefix tree, so they stay within one salt and go with its cache.
    """

    def __init__(self) -> None:
        self._replies: WeakKeyDictionary[PrefixTree, str] = WeakKeyDictionary()
        self._records: WeakKeyDictionary[Request, _Record] = WeakKeyDictionary()

    def chances(self, request: Request, most: int) -> list[float]:
        record = self._records.get(request)
        if record is None or record.tokens is not request.tokens:  # A drop makes a new list.
            lookup = Lookup(self._earlier(request))
            record = self._records[request] = _Record(request.tokens, lookup)
        if record.guess:
            record.score(request.tokens)
        record.matched, record.guess = record.lookup.guess(request.tokens, most)
        record.position = len(request.tokens)
        return compound(record.rates[record.length_at(n)] for n in range(len(record.guess)))

    def draft(self, request: Request, count: int) -> list[int]:
        return self._records[request].guess[:count]

    def finish(self, request: Request) -> None:
        if request.tree is not None and request.tree.keeps:
            lead_in = max(0, request.prompt_length - MATCH_LENGTHS[1])
            reply = _spell(request.tokens[lead_in:]) + _END
            self._replies[request.tree] = (self._earlier(request) + reply)[-_REMEMBERED_TOKENS:]

    def _earlier(self, request: Request) -> str:
        return "" if request.tree is None else self._replies.get(request.tree, "")


def _spell(tokens: list[int]) -> str:
    """A draft ends before a cell of media."""
    try:
        return "".join(map(chr, tokens))
    except (ValueError, OverflowError):
        return "".join(chr(token) if token < FIRST_CELL else _END for token in tokens)
