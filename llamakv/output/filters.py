"""Typical sampling and XTC, which keep tokens that are not simply the likeliest.

They take their places in llama.cpp's order: top-k, typical, top-p, min-p, XTC. So all five are done
here when one of the two is on, and the compiled draw is left with the temperature.
"""

import numpy as np
from numpy.typing import NDArray

from llamakv.core.options import Settings
from llamakv.native.sampling import Logits

# Tokens this far below the best one hold under a millionth together, and would be slow to sort.
_FARTHEST = 27.0


def survivors(logits: Logits, settings: Settings, *, excludes_top: bool) -> NDArray[np.intp]:
    """The ids that the filters leave, best first. The best logit must be finite."""
    fewest = max(1, settings.min_keep)
    ids = np.flatnonzero(logits >= logits.max() - _FARTHEST * max(1, settings.temperature))
    ids = ids[(-logits[ids]).argsort()[: settings.top_k or None]]
    if settings.typical_p < 1:
        logprobs = _logprobs(logits[ids])
        shares = np.exp(logprobs)
        order = np.abs(logprobs - shares @ logprobs).argsort()
        count = int(shares[order].cumsum().searchsorted(settings.typical_p, "right")) + 1
        ids = ids[np.sort(order[: max(fewest, count)])]
    shares = np.exp(_logprobs(logits[ids]))
    by_top_p = int(shares.cumsum().searchsorted(settings.top_p)) + 1
    by_min_p = int(np.count_nonzero(shares >= settings.min_p * shares[0]))
    ids = ids[: max(fewest, min(by_top_p, by_min_p))]
    if excludes_top:
        likely = np.count_nonzero(np.exp(_logprobs(logits[ids])) >= settings.xtc_threshold)
        if likely > 1 and len(ids) - (likely - 1) >= fewest:
            ids = ids[likely - 1 :]
    return ids


def _logprobs(best_first: Logits) -> NDArray[np.float64]:
    gaps = best_first.astype(np.float64) - best_first[0]
    logprobs: NDArray[np.float64] = gaps - np.log(np.exp(gaps).sum())
    return logprobs
