"""One choice among whole values, which looks ahead only at those that could still win.

The sums are in plain floats. A step has just emptied the CPU's caches, so a call to numpy costs
more than a loop over the usual handful of values.
"""

import math
import operator
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping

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
"""What a value is expected to lose with each later token, until it has been scored once."""
_NEWEST_SHARE = 0.25
"""Of a value's usual logprob, the part that is from its latest score."""
_FAVOURITE_SHARE = 0.4

UsualScores = MutableMapping[bytes, float]
"""The logprob that each value has had after its first token, in a salt's earlier choices."""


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
        usual: UsualScores,
    ) -> None:
        super().__init__(tokens[:room] for tokens in offer.tokens)
        self.offer = offer
        self._usual = usual
        self.adjusted = adjusted
        self._margin = _NEGLIGIBLE * temperature
        self._known = [0.0] * len(self.branches)
        """Each value's logprob as far as it has been read, which is an upper bound."""
        self._depths = [0] * len(self.branches)
        self._waiting = {self.root: [n for n, tokens in enumerate(offer.tokens) if tokens]}
        """The unscored values, by the place whose logits they need next."""
        self._later: list[float] = []
        """The logprobs of the tokens that have been read after the first ones."""
        self.read(self.root, logits)
        self._shifts = [_shift(tokens, logits, adjusted, bias) for tokens in offer.tokens]
        self._elsewhere = -math.inf
        if offer.others and b"" not in offer.rests:
            self._elsewhere = log_total(adjusted[offer.others]) - self.root.total
        self._stems = stems(self.branches)
        self.favourite = self._favourite()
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
        values = self._scored()
        if self.rows > _MOST_ROWS and self._waiting:
            # Each unread token counts as an average one. No such guess beats the best score.
            average, most = statistics.fmean(self._later), max(values) - _TIE
            for n in self._unscored():
                values[n] = min(self._estimate(n, average), most)
        return np.array([*values, self._elsewhere], np.float32)

    def learn(self) -> None:
        """Let later choices among these values find their favourite by this one's scores."""
        usual = self._usual
        for rest, branch, known in zip(self.offer.rests, self.branches, self._known, strict=True):
            if branch.tokens and branch.is_scored and known > -math.inf:
                later = known - branch.nodes[1].logprob
                usual[rest] = later + (usual.get(rest, later) - later) * (1 - _NEWEST_SHARE)

    def wanted(self) -> Iterator[Branch]:
        if self._wanted[0] != self.rows:
            self._wanted = self.rows, self._contenders()
        return iter(self._wanted[1])

    def _favourite(self) -> Branch | None:
        """The likely winner, as far as first tokens and usual scores tell."""
        usual = self._usual
        values = [
            self._estimate(n, 0 if rest in usual else -_UNREAD_LOSS) + usual.get(rest, 0)
            for n, rest in enumerate(self.offer.rests)
        ]
        branch = self.branches[values.index(best := max(values))]
        total = log_total(np.array([*values, self._elsewhere], np.float32))
        return branch if branch.tokens and best > total + math.log(_FAVOURITE_SHARE) else None

    def _estimate(self, n: int, each_unread: float) -> float:
        unread = len(self.branches[n].tokens) - self._depths[n]
        return self._known[n] + unread * each_unread + self._shifts[n]

    def _scored(self) -> list[float]:
        known = self._known.copy()
        for n in self._unscored():
            known[n] = -math.inf
        return list(map(operator.add, whole_logprobs(known, self._stems), self._shifts))

    def _unscored(self) -> list[int]:
        return [n for group in self._waiting.values() for n in group]

    def _contenders(self) -> list[Branch]:
        if not self._waiting:
            return []
        best = max(self._elsewhere, *self._scored())
        if self.rows > _MOST_ROWS and best > -math.inf:
            return []
        known, bounds = self._known, list(map(operator.add, self._known, self._shifts))
        # A value's own probability is known only with those of the values that go on from it.
        for n, stem in self._stems.items():
            bounds[n] = max(bounds[n], bounds[stem])
        unscored = self._unscored()
        alive = [n for n in unscored if bounds[n] >= best - self._margin and bounds[n] > -math.inf]
        floor = max(bounds[n] for n in unscored) - _LIKELY_LOSS
        near = [n for n in alive if bounds[n] >= floor or self.branches[n] is self.favourite]
        taken: Counter[Node] = Counter()
        wanted = []
        for n in sorted(near, key=lambda n: (-bounds[n], -known[n])):
            taken[place := self.branches[n].nodes[self._depths[n]]] += 1
            if taken[place] <= _MOST_AT_A_PLACE:
                wanted.append(self.branches[n])
        return wanted


def _shift(tokens: list[int], logits: Logits, adjusted: Logits, bias: Mapping[int, float]) -> float:
    """What the bias and the penalties add to a value's logprob."""
    if not tokens:
        return 0.0
    shift = adjusted.item(tokens[0]) - logits.item(tokens[0])
    shift += sum(bias.get(token, 0) for token in tokens[1:])
    return -math.inf if math.isnan(shift) else shift
