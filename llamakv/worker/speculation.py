"""Add draft tokens to a step, when and as far as that is measured to pay.

A draft never changes what is sampled. Each position is sampled as it would be alone, with the same
random number, and a draft token only decides whether the next row of logits is of any use.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from llamakv.cache.pool import Pool
from llamakv.worker.costs import StepCosts
from llamakv.worker.draft_model import DraftModel
from llamakv.worker.lookup import MATCH_LENGTHS, Lookup
from llamakv.worker.request import Request
from llamakv.worker.step import Piece

_SIZES = (1, 2, 3, 5, 7, 11, 15, 23, 31)
_MODEL = -1
_FIRST_RATES = {**dict(zip(MATCH_LENGTHS, (0.2, 0.3, 0.45, 0.65, 0.85), strict=True)), _MODEL: 0.6}
_LEARNING = 0.12
_HOPELESS = 0.15
_MARGIN = 1.08


@dataclass(slots=True)
class _Record:
    """One request's acceptance rates by match length, and the guess that is being tried."""

    rates: dict[int, float] = field(default_factory=lambda: dict(_FIRST_RATES))
    kind: int = 0
    guess: list[int] = field(default_factory=list)
    position: int = 0

    def kind_at(self, offset: int) -> int:
        """Each guessed token that is right makes the match one longer."""
        if self.kind == _MODEL:
            return _MODEL
        return max(length for length in MATCH_LENGTHS if length <= self.kind + offset)


class Speculation:
    def __init__(self, pool: Pool, n_tokens: int, draft_model: DraftModel | None = None) -> None:
        """`n_tokens` is the most tokens with logits that a step may hold."""
        self.costs = StepCosts()
        self._pool, self._n_tokens, self._draft_model = pool, n_tokens, draft_model
        self._lookup = Lookup()
        self._records: WeakKeyDictionary[Request, _Record] = WeakKeyDictionary()
        self._drafted = 0

    def add_drafts(self, pieces: list[Piece]) -> None:
        if any(piece.outputs < len(piece.tokens) for piece in pieces):
            return  # Prompts make better use of this step's time.
        self.costs.select(len(pieces), sum(piece.start for piece in pieces))
        chances = [(p, n) for n, piece in enumerate(pieces) for p in self._chances(piece.request)]
        self._drafted = 0
        if not chances:
            return
        chances.sort(reverse=True)
        chosen = [n for _, n in chances[: self._best_size(pieces, chances)]]
        if chosen and self._pool.make_room(len(pieces) + len(chosen)):
            for n in set(chosen):
                self._draft(pieces[n], chosen.count(n))

    def learn_cost(self, seconds: float) -> None:
        self.costs.learn(self._drafted, seconds)

    def learn_tokens(self, request: Request, *, finished: bool) -> None:
        """Score the last guess, whether or not it went into the step: that costs nothing."""
        if (record := self._records.get(request)) is not None and record.guess:
            pairs = zip(record.guess, request.tokens[record.position :], strict=False)
            for offset, (guessed, sampled) in enumerate(pairs):
                kind = record.kind_at(offset)
                rate = record.rates[kind]
                # A long match is right so often that it takes many tokens to learn how often.
                speed = _LEARNING / 3 if kind == MATCH_LENGTHS[-1] and rate > 0.8 else _LEARNING
                record.rates[kind] += speed * ((guessed == sampled) - rate)
                if guessed != sampled:
                    break
            record.guess = []
        if finished:
            self._lookup.remember(request)

    def _chances(self, request: Request) -> list[float]:
        """For each token that could be drafted, the chance that all up to it are accepted."""
        most = min(request.generation.remaining - 1, _SIZES[-1])
        matched, guess = self._lookup.guess(request, most)
        if not guess and self._draft_model is None:
            return []
        record = self._records.setdefault(request, _Record())
        record.kind, record.guess, record.position = matched, guess, len(request.tokens)
        if self._draft_model is not None and record.rates.get(matched, 0) < record.rates[_MODEL]:
            record.kind, record.guess = _MODEL, []
            record.rates[_MODEL] += 0.002  # It is scored only when used, so it gets a new try.
        chances, chance = [], 1.0
        for offset in range(most if record.kind == _MODEL else len(guess)):
            chance *= min(record.rates[record.kind_at(offset)], 0.999)
            if chance < _HOPELESS:
                break
            chances.append(chance)
        return chances

    def _best_size(self, pieces: list[Piece], chances: list[tuple[float, int]]) -> int:
        """The number of draft tokens, likeliest first, that gives the most tokens a second."""
        table = self.costs.table()
        if 0 not in table:
            return 0
        best, best_speed = 0, _MARGIN * len(pieces) / table[0]
        tokens, drafting = float(len(pieces)), 0.0
        for size, (chance, n) in enumerate(chances[: self._n_tokens - len(pieces)], 1):
            tokens += chance
            if self._draft_model is not None and self._records[pieces[n].request].kind == _MODEL:
                drafting += self._draft_model.seconds_per_token
            # Few sizes: each is then timed often, and llama.cpp can reuse its graph.
            if size in _SIZES:
                speed = tokens / (self.costs.estimate(table, size) + drafting)
                if speed > best_speed:
                    best, best_speed = size, speed
        return best

    def _draft(self, piece: Piece, count: int) -> None:
        record = self._records[piece.request]
        if self._draft_model is not None and record.kind == _MODEL:
            record.guess = self._draft_model.guess(piece.request, count)
        draft = record.guess[:count]
        piece.tokens += draft
        piece.outputs += len(draft)
        piece.drafted = len(draft)
        self._drafted += len(draft)
