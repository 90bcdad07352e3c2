"""Draft by copying what followed the same tokens before: in the request, or in earlier replies.

Tokens are kept as the characters of a string, so that `str.rfind` does the search and there is
no index to build.
"""

from weakref import WeakKeyDictionary

from llamakv.cache.tree import PrefixTree
from llamakv.worker.request import Request

MATCH_LENGTHS = (2, 3, 5, 8, 16)
"""The lengths of match that are told apart. A longer match is likelier to go on."""
_REMEMBERED_TOKENS = 16384
_END = chr(0x10FFFF)


class Lookup:
    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Request, str] = WeakKeyDictionary()
        # Keyed by tree, so earlier replies stay within one salt and go with its cache.
        self._replies: WeakKeyDictionary[PrefixTree, str] = WeakKeyDictionary()

    def guess(self, request: Request, count: int) -> tuple[int, list[int]]:
        """The length of the best match for the request's last tokens, and what followed it."""
        text = self._texts.get(request, "")
        text = self._texts[request] = text + "".join(map(chr, request.tokens[len(text) :]))
        earlier = self._replies.get(request.tree, "") if request.tree is not None else ""
        matched, following = 0, ""
        for source, end in ((text, len(text) - 1), (earlier, len(earlier))):
            for length in MATCH_LENGTHS:
                if length <= matched:
                    continue
                at = source.rfind(text[-length:], 0, end) if length < len(text) else -1
                if at < 0:
                    break
                end = at + length  # A longer match cannot end later than this one.
                if after := source[end : end + count].partition(_END)[0]:
                    # A match that reaches the end of the text is a loop, and the draft loops too.
                    matched, following = (
                        length,
                        (after * count)[:count] if source is text else after,
                    )
        return matched, list(map(ord, following))

    def remember(self, request: Request) -> None:
        """Keep a finished reply for later requests under its salt."""
        if request.tree is not None and request.tree.keeps:
            lead_in = max(0, request.prompt_length - MATCH_LENGTHS[1])
            reply = "".join(map(chr, request.tokens[lead_in:])) + _END
            replies = self._replies.get(request.tree, "") + reply
            self._replies[request.tree] = replies[-_REMEMBERED_TOKENS:]
