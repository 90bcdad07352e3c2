"""Draft with MTP layers, from the hidden states that the model's own steps leave."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter as _clock
from weakref import WeakKeyDictionary

import numpy as np

from llamakv.cache.tree import PrefixTree, Sequence
from llamakv.native.batch import Slice
from llamakv.native.cells import Floats
from llamakv.native.context import TokenSlice
from llamakv.native.mtp import MtpContext
from llamakv.worker.drafting.draft_pool import DraftPool
from llamakv.worker.drafting.drafter import Acceptance, Drafter
from llamakv.worker.request.state import Request
from llamakv.worker.step import RequestSlice

# Generated tokens wait to be read with the next draft, or until there are this many.
_BACKLOG = 32
# Up to this many tokens that the cache served, and that left no state, are read without one.
_LONGEST_GAP = 2 * _BACKLOG


@dataclass(slots=True)
class _States:
    """The model's hidden states at a request's latest positions."""

    start: int
    rows: Floats

    def update(self, start: int, rows: Floats) -> None:
        if self.start < start <= self.start + len(self.rows):
            self.rows = np.concatenate([self.rows[: start - self.start], rows])
        else:
            self.start, self.rows = start, rows

    def before(self, start: int, end: int) -> Floats:
        """The state before each of these positions. Zeros stand for one that is unknown."""
        found = np.zeros((end - start, self.rows.shape[1]), np.float32)
        indices = np.arange(start, end) - 1 - self.start
        known = (indices >= 0) & (indices < len(self.rows))
        found[known] = self.rows[indices[known]]
        return found

    def forget(self, before: int) -> None:
        if before > self.start:
            self.start, self.rows = before, self.rows[before - self.start :]


class _Mtp(Drafter):
    """What the two kinds share: they follow the model's states, and are timed and scored."""

    reads_every_step = True

    def __init__(self, context: MtpContext) -> None:
        self._context = context
        self._acceptance = Acceptance()
        self._states: WeakKeyDictionary[Request, _States] = WeakKeyDictionary()

    def chances(self, request: Request, most: int) -> list[float]:
        return self._acceptance.chances(request, most) if request in self._states else []

    def draft(self, request: Request, count: int) -> list[int]:
        started = _clock()
        draft = self._predict(request, count)
        self.seconds_per_token += 0.3 * ((_clock() - started) / count - self.seconds_per_token)
        self._acceptance.expect(request, draft)
        return draft

    @abstractmethod
    def _predict(self, request: Request, count: int) -> list[int]: ...


class SharedMtp(_Mtp):
    """Gemma 4's drafter, which attends to the model's cells and so never reads a prompt."""

    def observe(self, slices: list[RequestSlice], before: Iterable[Slice] = ()) -> None:
        if not (outputs := sum(part.outputs for part in slices)):
            return
        first = sum(part.outputs for part in before)
        rows = self._context.target_states(first + outputs)[first:]
        for part in slices:
            own, rows = rows[: part.outputs], rows[part.outputs :]
            if part.outputs:
                self._states[part.request] = _States(part.start + len(part.tokens) - len(own), own)

    def _predict(self, request: Request, count: int) -> list[int]:
        assert request.sequence is not None
        last = len(request.tokens) - 1
        token, state = request.tokens[last], self._states[request].before(last, last + 1)
        draft = []
        for _ in range(count):  # It adds no cell, so the position stays.
            token, state = self._context.predict(
                TokenSlice([token], last, request.sequence.id), state
            )
            draft.append(token)
        return draft


class LayerMtp(_Mtp):
    """A layer with cells of its own, which reads every token after the model has."""

    def __init__(self, context: MtpContext) -> None:
        super().__init__(context)
        self._pool = DraftPool(context)
        self._late_starts: WeakKeyDictionary[Request, tuple[int, PrefixTree]] = WeakKeyDictionary()
        """Where it began with requests whose start came from a tier, and so left no states."""

    def observe(self, slices: list[RequestSlice], before: Iterable[Slice] = ()) -> None:
        if slices[0].media:
            return
        first = sum(len(part.tokens) for part in before)
        rows = self._context.target_states(first + sum(len(part.tokens) for part in slices))[first:]
        for part in slices:
            request = part.request
            own, rows = rows[: len(part.tokens)], rows[len(part.tokens) :]
            if request.media:
                continue
            states = self._states.setdefault(request, _States(part.start, own))
            states.update(part.start, own)
            if part.start < request.prompt_length or len(states.rows) > _BACKLOG:
                self._catch_up(request, part.start + len(own) - part.drafted - part.opening)

    def finish(self, request: Request) -> None:
        if request in self._states and request.settings.cache:
            self._catch_up(request, request.computed)

    def tidy(self) -> None:
        self._pool.tidy()

    def _predict(self, request: Request, count: int) -> list[int]:
        end = len(request.tokens)
        sequence, first = self._acquire(request, end - 1)
        self._read(request, sequence, first, end - _BACKLOG)
        start = first + len(sequence.tokens)
        tokens, states = request.tokens[start:], self._states[request].before(start, end)
        draft: list[int] = []
        while len(draft) < count:
            self._pool.make_room(len(tokens))
            part = TokenSlice(tokens, len(sequence.tokens), sequence.id)
            token, states = self._context.predict(part, states)
            self._pool.extend(sequence, tokens)
            tokens = [token]
            draft.append(token)
        self._pool.truncate(sequence, end - first)  # The rest had guessed states.
        self._release(request, sequence, end)
        return draft

    def _catch_up(self, request: Request, end: int) -> None:
        sequence, first = self._acquire(request, end)
        self._read(request, sequence, first, end)
        self._release(request, sequence, end)

    def _acquire(self, request: Request, end: int) -> tuple[Sequence, int]:
        """A sequence with some of the tokens up to `end`, and the position of its first."""
        first, tree = self._late_starts.get(request) or (0, self._pool.tree_for(request))
        known = self._states[request].start
        held, _ = self._pool.best(tree, request.tokens[first:end])
        if known < first or known - first - held > _LONGEST_GAP:
            first, tree = self._late_starts[request] = known, PrefixTree(keeps=True)
        return self._pool.acquire(tree, request.tokens[first:end]), first

    def _read(self, request: Request, sequence: Sequence, first: int, end: int) -> None:
        while (start := first + len(sequence.tokens)) < end:
            tokens = request.tokens[start : min(end, start + self._context.sizes.n_batch)]
            self._pool.make_room(len(tokens))
            states = self._states[request].before(start, start + len(tokens))
            self._context.read(TokenSlice(tokens, start - first, sequence.id, outputs=0), states)
            self._pool.extend(sequence, tokens)

    def _release(self, request: Request, sequence: Sequence, end: int) -> None:
        self._pool.release(sequence)
        self._states[request].forget(end - 1)
