"""Add draft tokens to a step, when and as far as that is measured to pay.

A draft never changes what is sampled. Each position is sampled as it would be alone, with the same
random number, and a draft token only decides whether the next row of logits is of any use.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from llamakv.cache.pool import Pool
from llamakv.worker.drafting.costs import StepCosts
from llamakv.worker.drafting.draft_model import DraftModel
from llamakv.worker.drafting.lookup import MATCH_LENGTHS, EarlierReplies, Lookup
from llamakv.worker.request.state import Request
from llamakv.worker.step import RequestSlice

_SIZES = (1, 2, 3, 5, 7, 11, 15, 23, 31)
_MODEL = -1
_FIRST_RATES = {**dict(zip(MATCH_LENGTHS, (0.2, 0.3, 0.45, 0.65, 0.85), strict=True)), _MODEL: 0.6}
_LEARNING = 0.12
_HOPELESS = 0.15
_MARGIN = 1.08


@dataclass(slots=True)
class _Record:
    """One request's acceptance rates by match length, and the guess that is being tried."""

    tokens: list[int]
    lookup: Lookup
    rates: dict[int, float] = field(default_factory=lambda: dict(_FIRST_RATES))
    kind: int = 0
    guess: list[int] = field(default_factory=list)
    position: int = 0

    def kind_at(self, offset: int) -> int:
        """Each guessed token that is right makes the match one longer."""
        if self.kind == _MODEL:
            return _MODEL
        return MATCH_LENGTHS[bisect_right(MATCH_LENGTHS, self.kind + offset) - 1]

    def score(self, tokens: list[int]) -> None:
        """Learn from the last guess, whether or not it went into a step: that costs nothing."""
        pairs = zip(self.guess, tokens[self.position :], strict=False)
        for offset, (guessed, sampled) in enumerate(pairs):
            kind = self.kind_at(offset)
            rate = self.rates[kind]
            # A long match is right so often that it takes many tokens to learn how often.
            speed = _LEARNING / 3 if kind == MATCH_LENGTHS[-1] and rate > 0.8 else _LEARNING
            self.rates[kind] += speed * ((guessed == sampled) - rate)
            if guessed != sampled:
                break
        self.guess = []


class Speculation:
    """The choice, for each step, of which draft tokens to verify."""

    def __init__(self, pool: Pool, n_tokens: int, draft_model: DraftModel | None = None) -> None:
        """`n_tokens` is the most tokens with logits that a step may hold."""
        self.costs = StepCosts()
        self._pool = pool
        self._n_tokens = n_tokens
        self._draft_model = draft_model
        self._replies = EarlierReplies()
        self._records: WeakKeyDictionary[Request, _Record] = WeakKeyDictionary()
        self._drafted = 0

    def add_drafts(self, slices: list[RequestSlice]) -> None:
        """For a step in which every slice is one token to sample after."""
        chances: list[tuple[float, int]] = []
        depth = self._drafted = 0
        for n, part in enumerate(slices):
            depth += part.start
            for chance in self._chances(part.request):
                chances.append((chance, n))
        self.costs.select(len(slices), depth)
        if not chances:
            return
        chances.sort(reverse=True)
        size = self._best_size(slices, chances)
        if size and self._pool.make_room(len(slices) + size):
            for n, count in Counter(n for _, n in chances[:size]).items():
                self._draft(slices[n], count)

    def learn_cost(self, seconds: float) -> None:
        self.costs.learn(self._drafted, seconds)

    def remember(self, request: Request) -> None:
        """Offer a finished reply to later requests under its salt."""
        self._replies.add(request)

    def _chances(self, request: Request) -> list[float]:
        """For each token that could be drafted, the chance that all up to it are accepted."""
        record = self._records.get(request)
        if record is None or record.tokens is not request.tokens:  # A drop makes a new list.
            lookup = Lookup(self._replies.of(request))
            record = self._records[request] = _Record(request.tokens, lookup)
        if record.guess:
            record.score(request.tokens)
        room = request.context - len(request.tokens)
        most = min(request.output.remaining - 1, room, _SIZES[-1])
        record.kind, record.guess = record.lookup.guess(request.tokens, most)
        record.position, rates = len(request.tokens), record.rates
        if self._draft_model is not None and rates.get(record.kind, 0) < rates[_MODEL]:
            record.kind = _MODEL
            record.guess = []
            rates[_MODEL] += 0.002  # It is scored only when used, so it gets a new try.
        elif rates.get(record.kind, 0) < _HOPELESS:
            return []
        chances = []
        chance = 1.0
        for offset in range(most if record.kind == _MODEL else len(record.guess)):
            chance *= min(rates[record.kind_at(offset)], 0.999)
            if chance < _HOPELESS:
                break
            chances.append(chance)
        return chances

    def _best_size(self, slices: list[RequestSlice], chances: list[tuple[float, int]]) -> int:
        """The number of draft tokens, likeliest first, that gives the most tokens a second."""
        table = self.costs.table()
        if 0 not in table:
            return 0
        best = 0
        best_speed = _MARGIN * len(slices) / table[0]
        tokens = float(len(slices))
        drafting = 0.0
        for size, (chance, n) in enumerate(chances[: self._n_tokens - len(slices)], 1):
            tokens += chance
            if self._draft_model is not None and self._records[slices[n].request].kind == _MODEL:
                drafting += self._draft_model.seconds_per_token
            # Few sizes: each is then timed often, and llama.cpp can reuse its graph.
            if size in _SIZES:
                speed = tokens / (self.costs.estimate(table, size) + drafting)
                if speed > best_speed:
                    best, best_speed = size, speed
        return best

    def _draft(self, part: RequestSlice, count: int) -> None:
        record = self._records[part.request]
        if self._draft_model is not None and record.kind == _MODEL:
            record.guess = self._draft_model.guess(part.request, count)
        draft = record.guess[:count]
        part.tokens += draft
        part.outputs += len(draft)
        part.drafted = len(draft)
        self._drafted += len(draft)
