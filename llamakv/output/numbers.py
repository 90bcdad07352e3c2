"""Let a number in JSON end where the model would end it.

A model that would follow 12 with a comma or a unit, where only a brace may come, is left by a
mask with digits that it gave almost nothing to, and writes 1200000 until its context is full.
"""

import math

import numpy as np
from numpy.typing import NDArray

from llamakv.core.vocabulary import Vocabulary

_GOING_ON = b"0123456789.eE"
_MOST_ALLOWED = 4096
"""Where a grammar allows more tokens, the digit was in a string."""


class NumberEnds:
    """After a digit, makes an allowed end as likely as the best token that a mask forbids."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._piece = vocabulary.piece
        self._is_after_digit = False

    def note(self, token: int) -> None:
        self._is_after_digit = self._piece(token)[-1:].isdigit()

    def favour(self, logits: NDArray[np.float32], forbidden: NDArray[np.bool_]) -> None:
        """Before the mask is applied."""
        if not self._is_after_digit or len(logits) - np.count_nonzero(forbidden) > _MOST_ALLOWED:
            return
        allowed = np.flatnonzero(~forbidden).tolist()
        ends = [token for token in allowed if (self._piece(token) or b" ")[0] not in _GOING_ON]
        own, lost = (logits[part].max(initial=-math.inf) for part in (ends, forbidden))
        if math.isfinite(own) and own < lost < math.inf:
            logits[ends] += lost - own
