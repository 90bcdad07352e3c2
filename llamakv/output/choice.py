"""One choice among whole values, which looks ahead only at those that could still win."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from llamakv.native.sampling import Logits, log_total
from llamakv.output.listed import Offer
from llamakv.output.lookahead import Branch, Lookahead, Node, stems, whole_logprobs

_NEGLIGIBLE = 10.0
"""A value whose logprob is this far below the best, times the temperature, is never drawn."""
_LIKELY_LOSS = 8.0
"""Values this far below an unscored one wait for its score, which will seldom fall so far."""
_MOST_AT_A_PLACE = 8
"""Of the values that wait for one row of logits, a step takes so many. That row sorts the rest."""
_MOST_ROWS = 512
"""After this many tokens of lookahead, the values that have not been scored are estimated."""
_TIE = 0.01
_UNREAD_LOSS = 2.0
"""What the search for a favourite takes off a value's logprob for each token that is unread."""
_FAVOURITE_SHARE = 0.4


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
        self.offer = offer
        self.adjusted = adjusted
        self._margin = _NEGLIGIBLE * temperature
        self._known = np.zeros(len(self.branches))
        """Each value's logprob as far as it has been read, which is an upper bound."""
        self._depths = [0] * len(self.branches)
        self._waiting = {self.root: [n for n, tokens in enumerate(offer.tokens) if tokens]}
        """The unscored values, by the place whose logits they need next."""
        self._later: list[float] = []
        """The logprobs of the tokens that have been read after the first ones."""
        self.read(self.root, logits)
        firsts = _shifts([tokens[0] if tokens else 0 for tokens in offer.tokens], logits, adjusted)
        self._shifts = np.array(
            [
                first + sum(bias.get(token, 0) for token in tokens[1:]) if tokens else 0
                for first, tokens in zip(firsts.tolist(), offer.tokens, strict=True)
            ]
        )
        self._elsewhere = -math.inf
        if offer.others and b"" not in offer.rests:
            others = adjusted[offer.others] - log_total(logits)
            self._elsewhere = float(np.logaddexp.reduce(others))
        self._stems = stems(self.branches)
        self._wanted: tuple[int, list[Branch]] = (0, [])

    def read(self, node: Node, logits: Logits) -> None:
        super().read(node, logits)
        if node in self._waiting and node is not self.root:
            self._later += [child.logprob for child in node.children.values()]
        for n in self._waiting.pop(node, ()):
            self._depths[n] += 1
            reached = self.branches[n].nodes[self._depths[n]]
            self._known[n] += reached.logprob
            if self._depths[n] < len(self.branches[n].tokens):
                self._waiting.setdefault(reached, []).append(n)

    def logprobs(self) -> Logits:
        """Of each value, and last of beginning something else."""
        values = self._scored() + self._shifts
        if self.rows > _MOST_ROWS and self._waiting:
            # Each unread token counts as an average one. No such guess beats the best score.
            average, most = statistics.fmean(self._later), values.max() - _TIE
            for n in self._unscored():
                unread = len(self.branches[n].tokens) - self._depths[n]
                values[n] = min(self._known[n] + unread * average + self._shifts[n], most)
        return np.append(values, self._elsewhere).astype(np.float32)

    def favourite(self) -> Branch | None:
        """The value that will probably win, if there is one."""
        unread = [len(b.tokens) - at for b, at in zip(self.branches, self._depths, strict=True)]
        values = self._known + self._shifts - _UNREAD_LOSS * np.array(unread)
        best = int(values.argmax())
        total = np.logaddexp.reduce(values, initial=self._elsewhere)
        is_likely = values[best] > total + math.log(_FAVOURITE_SHARE)
        return self.branches[best] if is_likely and self.branches[best].tokens else None

    def wanted(self) -> Iterator[Branch]:
        if self._wanted[0] != self.rows:
            self._wanted = self.rows, self._contenders()
        return iter(self._wanted[1])

    def _scored(self) -> Logits:
        known = self._known.copy()
        known[self._unscored()] = -math.inf
        return whole_logprobs(known.tolist(), self._stems)

    def _unscored(self) -> list[int]:
        return [n for group in self._waiting.values() for n in group]

    def _contenders(self) -> list[Branch]:
        best = max(self._elsewhere, float((self._scored() + self._shifts).max()))
        if not self._waiting or (self.rows > _MOST_ROWS and best > -math.inf):
            return []
        known, bounds = self._known.tolist(), (self._known + self._shifts).tolist()
        # A value's own probability is known only with those of the values that go on from it.
        for n, stem in self._stems.items():
            bounds[n] = max(bounds[n], bounds[stem])
        unscored = self._unscored()
        floor = max(best - self._margin, max(bounds[n] for n in unscored) - _LIKELY_LOSS)
        near = [n for n in unscored if bounds[n] >= floor and bounds[n] > -math.inf]
        taken: Counter[Node] = Counter()
        wanted = []
        for n in sorted(near, key=lambda n: (-bounds[n], -known[n])):
            taken[place := self.branches[n].nodes[self._depths[n]]] += 1
            if taken[place] <= _MOST_AT_A_PLACE:
                wanted.append(self.branches[n])
        return wanted


def _shifts(tokens: list[int], logits: Logits, adjusted: Logits) -> Logits:
    """What the bias and the penalties add to these."""
    with np.errstate(invalid="ignore"):
        shifts: Logits = adjusted[tokens] - logits[tokens]
    return np.nan_to_num(shifts, nan=-math.inf, neginf=-math.inf)
