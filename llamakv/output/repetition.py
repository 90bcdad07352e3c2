"""The DRY penalty: lower the logit of a token that would extend a run that has occurred before."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from llamakv.cache.spans import FIRST_CELL
from llamakv.core.options import Settings
from llamakv.native.sampling import Logits

_LONGEST_RUN = 256
"""A longer run is penalized as one of this length."""
_MOST_PENALTY = 1e30


class Dry:
    """One request's DRY penalty. `piece` gives a token's bytes."""

    def __init__(self, settings: Settings, piece: Callable[[int], bytes]) -> None:
        self._settings = settings
        self._piece = piece
        self._breakers = [breaker.encode() for breaker in settings.dry_sequence_breakers]

    def penalize(self, logits: Logits, tokens: list[int]) -> None:
        settings = self._settings
        allowed = settings.dry_allowed_length
        recent = (
            tokens if settings.dry_penalty_last_n < 0 else tokens[-settings.dry_penalty_last_n :]
        )
        for token, length in _runs(recent, self._unbroken(recent), allowed).items():
            excess = length - allowed
            if token < FIRST_CELL and not self._breaks(token):
                exponent = min(excess * math.log(settings.dry_base), math.log(_MOST_PENALTY))
                logits[token] -= settings.dry_multiplier * math.exp(exponent)

    def _breaks(self, token: int) -> bool:
        piece = self._piece(token)
        return any(breaker in piece for breaker in self._breakers)

    def _unbroken(self, tokens: list[int]) -> int:
        """How many of the last tokens follow the one in which the latest breaker ends."""
        pieces: list[bytes] = []
        for token in reversed(tokens[-_LONGEST_RUN:]):
            if token >= FIRST_CELL:
                break
            pieces.append(self._piece(token))
        text = b"".join(reversed(pieces))
        ends = (at + len(b) for b in self._breakers if (at := text.rfind(b)) >= 0)
        after = len(text) - max(ends, default=0)
        return int(np.cumsum([len(piece) for piece in pieces]).searchsorted(after, "right"))


def _runs(tokens: Sequence[int], most: int, fewest: int) -> dict[int, int]:
    """The tokens that have followed `fewest` or more of the last ones before, and how many."""
    ids = np.array(tokens, np.int64)
    followers = np.arange(1, len(ids))
    lengths = np.zeros(len(ids), np.intp)
    for length in range(1, most + 1):
        followers = followers[followers >= length]
        followers = followers[ids[followers - length] == ids[-length]]
        if not len(followers):
            break
        lengths[followers] = length
    found = np.flatnonzero(lengths[1:] >= fewest) + 1
    found = found[lengths[found].argsort()]
    return dict(zip(ids[found].tolist(), lengths[found].tolist(), strict=True))
