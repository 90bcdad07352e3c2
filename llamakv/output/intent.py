"""Where a grammar forbids what a model wants to write, favour what it allows that means the same.

A mask alone leaves the model with tokens that it gave almost nothing to, and any of them may win.
"""

import math
import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from llamakv.core.vocabulary import Vocabulary
from llamakv.native.sampling import Logits

Mask = NDArray[np.bool_]

_GOING_ON = b"0123456789.eE"
_MOST_ALLOWED = 4096
"""Where a grammar allows more tokens, the digit was in a string."""
_BAN = 80
"""A token that is so far behind has a bias such as -100, with which OpenAI's clients ban one."""
_VALUE_END = re.compile(r'["\]}](?=[,\]}\n])')


def end_value(
    logits: Logits, forbidden: Mask, vocabulary: Vocabulary, encode: Callable[[str], list[int]]
) -> None:
    """A token such as `",` ends a string, where only `"}` may. It would otherwise run on."""
    if not forbidden[best := int(logits.argmax())]:
        return
    piece = vocabulary.piece(best).decode(errors="ignore")
    for found in reversed(list(_VALUE_END.finditer(piece))):
        ways = (encode(piece[: found.end()] + after) for after in ("", ",", "]", "}"))
        if tokens := [way[0] for way in ways if len(way) == 1 and not forbidden[way[0]]]:
            _favour(tokens, logits, forbidden)
            return


def break_line(
    logits: Logits, forbidden: Mask, vocabulary: Vocabulary, encode: Callable[[str], list[int]]
) -> None:
    """After a bracket, for a model that would go on in prose. On a new line it writes JSON."""
    if forbidden[best := int(logits.argmax())] and vocabulary.piece(best)[:1] not in b"]}":
        _favour([token for token in encode("\n") if not forbidden[token]], logits, forbidden)


def end_number(logits: Logits, forbidden: Mask, vocabulary: Vocabulary) -> None:
    """After a digit. A model that would follow 12 with a unit would otherwise write 1200000."""
    if len(logits) - np.count_nonzero(forbidden) <= _MOST_ALLOWED:
        allowed = np.flatnonzero(~forbidden).tolist()
        ends = [token for token in allowed if (vocabulary.piece(token) or b" ")[0] not in _GOING_ON]
        _favour(ends, logits, forbidden)


def end_calls(logits: Logits, forbidden: Mask, vocabulary: Vocabulary) -> None:
    """After a call. A model that would go on with text would otherwise call for ever."""
    if ends := [end for end in vocabulary.end_of_generation if not forbidden[end]]:
        _favour(ends, logits, forbidden)


def _favour(tokens: list[int], logits: Logits, forbidden: Mask) -> None:
    """Make the best of these as likely as the best token that the mask will forbid."""
    own, lost = (logits[part].max(initial=-math.inf) for part in (tokens, forbidden))
    if own < lost < own + _BAN:
        logits[tokens] += lost - own
