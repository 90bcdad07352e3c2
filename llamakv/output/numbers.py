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


def favour_ends(
    logits: NDArray[np.float32], forbidden: NDArray[np.bool_], vocabulary: Vocabulary
) -> None:
    """After a digit, make an allowed end as likely as the best token that the mask will forbid."""
    if len(logits) - np.count_nonzero(forbidden) > _MOST_ALLOWED:
        return
    allowed = np.flatnonzero(~forbidden).tolist()
    ends = [token for token in allowed if (vocabulary.piece(token) or b" ")[0] not in _GOING_ON]
    own, lost = (logits[part].max(initial=-math.inf) for part in (ends, forbidden))
    if math.isfinite(own) and own < lost < math.inf:
        logits[ends] += lost - own
