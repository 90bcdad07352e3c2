"""Draft by copying what followed the same tokens before: in the request, or in earlier replies.

Tokens are kept as the characters of a string, so that `str.rfind` does the search and there is
no index to build.
"""

from weakref import WeakKeyDictionary

from llamakv.cache.spans import FIRST_CELL
from llamakv.cache.tree import PrefixTree
from llamakv.worker.request.state import Request

MATCH_LENGTHS = (2, 3, 5, 8, 16)
"""The lengths of match that are told apart. A longer match is likelier to go on."""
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


class EarlierReplies:
    """Kept by prefix tree, so that they stay within one salt and go with its cache."""

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[PrefixTree, str] = WeakKeyDictionary()

    def of(self, request: Request) -> str:
        return "" if request.tree is None else self._texts.get(request.tree, "")

    def add(self, request: Request) -> None:
        if request.tree is not None and request.tree.keeps:
            lead_in = max(0, request.prompt_length - MATCH_LENGTHS[1])
            reply = _spell(request.tokens[lead_in:]) + _END
            self._texts[request.tree] = (self.of(request) + reply)[-_REMEMBERED_TOKENS:]


def _spell(tokens: list[int]) -> str:
    """A draft ends before a cell of media."""
    try:
        return "".join(map(chr, tokens))
    except (ValueError, OverflowError):
        return "".join(chr(token) if token < FIRST_CELL else _END for token in tokens)
