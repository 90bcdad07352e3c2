"""Where a grammar forbids what a model wants to write, find what it allows that means the same.

A mask alone leaves the model with tokens that it gave almost nothing to, and any of them may win.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llamakv.core.vocabulary import Vocabulary
from llamakv.native.sampling import Logits

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.bool_]

BRACKETS = (b"[", b"{")
_GOING_ON = b"0123456789.eE"
_VALUE_STARTS = '"[{-0123456789tfn \n'
_MOST_ALLOWED = 4096
"""Where a grammar allows more tokens, the model is in a string."""


def end_number(logits: Logits, forbidden: Mask, vocabulary: Vocabulary) -> None:
    """After a digit. A model that would follow 12 with a unit would otherwise write 1200000."""
    starts = _first_bytes(forbidden, vocabulary)
    _favour([token for token, start in starts.items() if start not in _GOING_ON], logits, forbidden)


def end_calls(logits: Logits, forbidden: Mask, vocabulary: Vocabulary) -> None:
    """After a call. A model that would go on with text would otherwise call for ever."""
    _favour([end for end in vocabulary.end_of_generation if not forbidden[end]], logits, forbidden)


def keep_open(logits: Logits, forbidden: Mask, vocabulary: Vocabulary) -> None:
    """After a bracket. A model that wants a line break, or anything but its end, would fill it."""
    if forbidden[best := int(logits.argmax())] and vocabulary.piece(best)[:1] not in b"]}":
        starts = _first_bytes(forbidden, vocabulary)
        _favour([token for token, start in starts.items() if start not in b"]}"], logits, forbidden)


def filled(piece: bytes, matcher: "LLMatcher", encode: Callable[[str], list[int]]) -> int | None:
    """For a piece that ends in a bracket, a longer token that also begins what must be in it.

    A model writes `[` alone before a line break. It has never seen `"` follow that as a token of
    its own, and takes it for the end of a string.
    """
    token = None
    while piece.endswith(BRACKETS) and piece.isascii():
        ways = [encode(piece.decode() + start) for start in _VALUE_STARTS]
        allowed = [n for n, way in enumerate(ways) if matcher.validate_tokens(way) == len(way)]
        if len(allowed) != 1 or len(ways[allowed[0]]) != 1:
            break
        piece, token = piece + _VALUE_STARTS[allowed[0]].encode(), ways[allowed[0]][0]
    return token


def _first_bytes(forbidden: Mask, vocabulary: Vocabulary) -> dict[int, int]:
    """Of each allowed token. There are none in a string."""
    if len(forbidden) - np.count_nonzero(forbidden) > _MOST_ALLOWED:
        return {}
    allowed = np.flatnonzero(~forbidden).tolist()
    return {token: (vocabulary.piece(token) or b" ")[0] for token in allowed}


def _favour(tokens: list[int], logits: Logits, forbidden: Mask) -> None:
    """Make the best of these as likely as the best token that the mask will forbid."""
    if not tokens:
        return
    own, lost = (logits[part].max(initial=-math.inf) for part in (tokens, forbidden))
    if math.isfinite(own) and own < lost < math.inf:
        logits[tokens] += lost - own
