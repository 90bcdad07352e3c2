"""One choice among whole values, which looks ahead only at those that could still win."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from llamakv.native.sampling import Logits
from llamakv.output.listed import Offer
from llamakv.output.lookahead import Branch, Lookahead, stems, whole_logprobs
from llamakv.output.sampler import log_softmax

_NEGLIGIBLE = 10.0
"""A value whose logprob is this far below the best, times the temperature, is never drawn."""
_LIKELY_LOSS = 8.0
"""Values this far below an unscored one wait for its score, which will seldom fall so far."""
_MOST_ROWS = 512
"""After this many tokens of lookahead, the choice is among the values that have been scored."""


class Choice(Lookahead):
    """The values of an offer, of which at most `room` tokens are looked at.

    `logits` are the model's own, and `adjusted` have the bias and the penalties.
    """

    def __init__(
        self,
        offer: Offer,
        logits: Logits,
        adjusted: Logits,
        bias: Mapping[int, float],
        temperature: float,
        room: int,
    ) -> None:
        super().__init__(tokens[:room] for tokens in offer.tokens)
        self.read(self.root, logits)
        self.offer = offer
        self.adjusted = adjusted
        self._margin = _NEGLIGIBLE * temperature
        firsts = _shifts([tokens[0] if tokens else 0 for tokens in offer.tokens], logits, adjusted)
        self._shifts = np.array(
            [
                first + sum(bias.get(token, 0) for token in tokens[1:]) if tokens else 0
                for first, tokens in zip(firsts.tolist(), offer.tokens, strict=True)
            ],
            np.float32,
        )
        self._elsewhere = -math.inf
        if offer.others and b"" not in offer.rests:
            others = log_softmax(logits)[offer.others] + _shifts(offer.others, logits, adjusted)
            self._elsewhere = float(np.logaddexp.reduce(others))
        self._stems = stems(self.branches)
        self._wanted: tuple[int, list[Branch]] = (0, [])

    def logprobs(self) -> Logits:
        """Of each value, and last of beginning something else."""
        values = whole_logprobs(self.branches) + self._shifts
        return np.array([*values, self._elsewhere], np.float32)

    def wanted(self) -> Iterator[Branch]:
        if self._wanted[0] != self.rows:
            self._wanted = self.rows, self._contenders()
        return iter(self._wanted[1])

    def _contenders(self) -> list[Branch]:
        own = [branch.logprob for branch in self.branches]
        bounds = own + self._shifts
        # A value's own probability is known only with those of the values that go on from it.
        for n in sorted(range(len(bounds)), key=lambda n: len(self.branches[n].tokens)):
            if (stem := self._stems[n]) is not None:
                bounds[n] = max(bounds[n], bounds[stem])
        unscored = [n for n, branch in enumerate(self.branches) if not branch.is_scored]
        unscored.sort(key=lambda n: (-bounds[n], -own[n]))
        best = float(self.logprobs().max())
        if not unscored or (self.rows > _MOST_ROWS and best > -math.inf):
            return []
        floor = max(best - self._margin, bounds[unscored[0]] - _LIKELY_LOSS)
        return [self.branches[n] for n in unscored if bounds[n] >= floor and bounds[n] > -math.inf]


def _shifts(tokens: list[int], logits: Logits, adjusted: Logits) -> Logits:
    """What the bias and the penalties add to these."""
    with np.errstate(invalid="ignore"):
        shifts: Logits = adjusted[tokens] - logits[tokens]
    return np.nan_to_num(shifts, nan=-math.inf, neginf=-math.inf)
