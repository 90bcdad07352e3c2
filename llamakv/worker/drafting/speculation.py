"""Add draft tokens to a step, when and as far as that is measured to pay.

A draft never changes what is sampled. Each position is sampled as it would be alone, with the same
random number, and a draft token only decides whether the next row of logits is of any use.

Recurrent state cannot give a token back. There a step with drafts leaves a fork behind, and if one
is wrong the request returns to the fork. Its next step *replays* the tokens that were right.
"""

from collections import Counter
from collections.abc import Sequence
from time import perf_counter as _clock
from typing import NamedTuple

from llamakv.cache.pool import Pool
from llamakv.native.batch import Slice
from llamakv.worker.drafting.costs import StepCosts
from llamakv.worker.drafting.drafter import Drafter
from llamakv.worker.drafting.lookup import Copier
from llamakv.worker.request.state import Request
from llamakv.worker.step import RequestSlice

_SIZES = (1, 2, 3, 5, 7, 11, 15, 23, 31)
_MARGIN = 1.08
# A step that replays more takes no drafts, or each wrong one would make the replay longer still.
_MOST_REPLAYED = 8


class _Offer(NamedTuple):
    """One token that could be drafted."""

    chance: float
    """That it is accepted, and all before it."""
    slice_index: int
    drafter: Drafter
    replayed: float
    """The tokens that are expected to be computed again on its account."""


class Speculation:
    """The choice, for each step, of which draft tokens to verify."""

    def __init__(self, pool: Pool, n_tokens: int, drafters: Sequence[Drafter] = ()) -> None:
        """`n_tokens` is the most that a step with drafts may hold."""
        self.costs = StepCosts()
        self.drafters = [Copier(), *drafters]
        self._pool = pool
        self._n_tokens = n_tokens
        self._extra_tokens = 0
        """Of the step under way, beyond one for each request."""
        self._forking_seconds = 0.0

    @property
    def reads_every_step(self) -> bool:
        return any(drafter.reads_every_step for drafter in self.drafters)

    def add_drafts(self, slices: list[RequestSlice]) -> None:
        """For a step in which every slice ends in a token to sample after."""
        offers: list[_Offer] = []
        depth = self._extra_tokens = 0
        self._forking_seconds = 0.0
        for n, part in enumerate(slices):
            depth += part.start
            self._extra_tokens += len(part.tokens) - 1
            offers += self._offers(n, part)
        self.costs.select(len(slices), depth)
        if not offers:
            return
        offers.sort(key=lambda offer: -offer.chance)
        size = self._best_size(len(slices), offers)
        if size and self._pool.make_room(len(slices) + self._extra_tokens + size):
            counts = Counter((offer.slice_index, offer.drafter) for offer in offers[:size])
            for (n, drafter), count in counts.items():
                self._draft(slices[n], drafter, count)

    def learn_cost(self, seconds: float) -> None:
        self.costs.learn(self._extra_tokens, seconds + self._forking_seconds)

    def observe(self, slices: list[RequestSlice], before: Sequence[Slice] = ()) -> None:
        for drafter in self.drafters:
            drafter.observe(slices, before)

    def finish(self, request: Request) -> None:
        for drafter in self.drafters:
            drafter.finish(request)

    def tidy(self) -> None:
        for drafter in self.drafters:
            drafter.tidy()

    def _offers(self, index: int, part: RequestSlice) -> list[_Offer]:
        """Those of the drafter that is likeliest to get the next token right."""
        request = part.request
        if request.output.lookahead is not None:  # It samples nothing, so a draft only rewinds it.
            return []
        room = request.context - len(request.tokens)
        most = min(request.output.remaining - 1, room, _SIZES[-1])
        bids = [(drafter.chances(request, most), drafter) for drafter in self.drafters]
        chances, drafter = max(bids, key=lambda bid: bid[0][:1])
        if not chances or self._pool.memory.can_undo_step:
            return [_Offer(chance, index, drafter, 0) for chance in chances]
        # A prompt's token that was replayed would count twice in its usage.
        if len(part.tokens) - 1 > _MOST_REPLAYED or part.start < request.prompt_length:
            return []
        return [
            _Offer(chance, index, drafter, (before - chance) * (len(part.tokens) + n))
            for n, (before, chance) in enumerate(zip([1, *chances], chances, strict=False))
        ]

    def _best_size(self, requests: int, offers: list[_Offer]) -> int:
        """The number of draft tokens, likeliest first, that gives the most tokens a second."""
        table = self.costs.table()
        if 0 not in table:
            return 0
        extra = self._extra_tokens
        best = 0
        best_speed = _MARGIN * requests / table[0]
        # This step's replay is paid for either way. Counting it would make every draft look cheap.
        sunk = self.costs.estimate(table, extra) - table[0] if extra else 0
        tokens = float(requests)
        drafting = replayed = 0.0
        for size, offer in enumerate(offers[: max(0, self._n_tokens - requests - extra)], 1):
            tokens += offer.chance
            drafting += offer.drafter.seconds_per_token
            replayed += offer.replayed
            # Few sizes: each is then timed often, and llama.cpp can reuse its graph.
            if size in _SIZES:
                seconds = self.costs.estimate(table, extra + size + replayed) - sunk + drafting
                speed = tokens / max(seconds, table[0])
                if speed > best_speed:
                    best, best_speed = size, speed
        return best

    def _draft(self, part: RequestSlice, drafter: Drafter, count: int) -> None:
        if not (draft := drafter.draft(part.request, count)):
            return
        if not self._pool.memory.can_undo_step:
            assert part.request.sequence is not None
            started = _clock()
            part.fork = self._pool.fork(part.request.sequence)
            self._forking_seconds += _clock() - started
            if part.fork is None:
                return
        part.tokens += draft
        part.outputs += len(draft)
        part.drafted = len(draft)
        self._extra_tokens += len(draft)
