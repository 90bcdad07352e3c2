"""Plan the steps that compute what could follow a request's tokens: its lookahead's branches.

Such a request has computed all of its own tokens, and waits as for a job. A short branch goes into
a fork that lasts for one step, so many share a step. A long one, or one for which no sequence can
be spared, goes into the request's own sequence, a step's worth of logits at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from llamakv.cache.tree import Sequence, common_length
from llamakv.output.lookahead import Branch, Lookahead, Node
from llamakv.worker.jobs import Job, Jobs
from llamakv.worker.request.state import Request
from llamakv.worker.scheduling.scheduler import Scheduler

# A fork may push an idle sequence out of the pool, so a step takes only this many that do.
_MOST_EVICTIONS = 16
# Beside ordinary requests, those of negative priority get one step in this many.
_LOW_PRIORITY_PERIOD = 32


@dataclass(frozen=True, slots=True)
class BranchSlice:
    """Tokens of one branch in a step. Each gives a row of logits, for one of `nodes`."""

    request: Request
    sequence: Sequence
    start: int
    tokens: list[int]
    nodes: list[Node]

    @property
    def sequence_id(self) -> int:
        return self.sequence.id

    @property
    def outputs(self) -> int:
        return len(self.tokens)

    @property
    def is_fork(self) -> bool:
        return self.sequence is not self.request.sequence


class Brancher:
    """The requests that wait for a lookahead. A step gives at most `rows` rows of logits."""

    def __init__(self, scheduler: Scheduler, jobs: Jobs, rows: int) -> None:
        self.waiting: dict[Request, Lookahead] = {}
        """Whoever has gone longest without a step is first."""
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._jobs = jobs
        self._rows = rows
        self._passes = 0

    def start(self, request: Request, lookahead: Lookahead) -> None:
        """If the request loses its place, its job ends. The lookahead keeps what it has learnt."""
        job = self._wait(request, lookahead)
        next(job)
        self._jobs[request] = job

    def end(self, request: Request) -> None:
        """A reply goes on from its own tokens. A scored continuation may stay, as cache."""
        if not _only_scores(request):
            self._move(request, [])
        self._jobs.end(request)

    def plan(self, others: list[Request]) -> list[BranchSlice]:
        """The next step, with room made for it. `others` have just had one, and wait for this."""
        self._passes += 1
        ready = sorted(self.waiting, key=lambda request: -request.settings.priority)
        if self._passes % _LOW_PRIORITY_PERIOD and any(
            request.settings.priority >= 0 for request in (*others, *ready)
        ):
            ready = [request for request in ready if request.settings.priority >= 0]
        budget = self._scheduler.budget
        holds_up = len({request.salt for request in self._scheduler.running}) > 1 or any(
            request.generates and request not in self.waiting for request in others
        )
        rows = min(self._rows, budget.shared() if holds_up else budget.lone())
        slices: list[BranchSlice] = []
        for request in ready:
            if request in self.waiting and request.adapters == ready[0].adapters:
                before = len(slices)
                self._add(request, slices, rows)
                if len(slices) > before:
                    self.waiting[request] = self.waiting.pop(request)
        return slices

    def settle(self, slices: list[BranchSlice], *, computed: bool) -> None:
        """Bring the pool up to date after a step."""
        for part in slices:
            if part.is_fork:
                self._pool.drop(part.sequence)
            elif computed:
                self._pool.extend(part.sequence, part.tokens)
            else:
                self._pool.roll_back(part.sequence)

    def _wait(self, request: Request, lookahead: Lookahead) -> Job[None]:
        self.waiting[request] = lookahead
        try:
            while True:
                yield False
        finally:
            del self.waiting[request]

    def _add(self, request: Request, slices: list[BranchSlice], rows: int) -> None:
        """Add its branches to the step, while they fit."""
        lookahead = self.waiting[request]
        planned: set[Node] = set()
        for branch in lookahead.wanted():
            if branch.nodes[-2] in planned:
                continue
            # A lone continuation stays cached, because a reply may go on from it.
            forks = not request.pending and len(lookahead.branches) > 1
            if forks and (length := len(branch.tokens) - 1) <= rows:
                if length > rows - _count(slices) or not self._make_room(request, slices, length):
                    return
                if (fork := self._fork(request, slices)) is not None:
                    nodes = branch.nodes[1:-1]
                    slices.append(BranchSlice(request, fork, len(fork.tokens), branch.path, nodes))
                    planned.update(nodes)
                    continue
                if slices:
                    return
            if not planned:
                slices += self._in_own_sequence(request, branch, slices, rows)
            return

    def _fork(self, request: Request, slices: list[BranchSlice]) -> Sequence | None:
        assert request.sequence is not None
        if len(slices) >= _MOST_EVICTIONS and self._pool.is_full:
            return None
        return self._pool.fork(request.sequence)

    def _in_own_sequence(
        self, request: Request, branch: Branch, slices: list[BranchSlice], rows: int
    ) -> Iterator[BranchSlice]:
        sequence, path = request.sequence, branch.path
        assert sequence is not None
        if _count(slices) == rows:
            return
        self._move(request, path[: branch.known])
        if request.pending > 0:  # The scheduler computes its tokens again, and then it is back.
            self._jobs.end(request)
            return
        if not request.pending and not self._pool.memory.can_roll_back:
            self._keep(sequence)
        done = -request.pending
        tokens = path[done : done + rows - _count(slices)]
        if self._make_room(request, slices, len(tokens)):
            nodes = branch.nodes[done + 1 : done + 1 + len(tokens)]
            yield BranchSlice(request, sequence, len(sequence.tokens), tokens, nodes)

    def _move(self, request: Request, path: list[int]) -> None:
        """Leave in its sequence as much of its tokens and of `path` as the pool can give."""
        pool, sequence, wanted = self._pool, request.sequence, request.tokens + path
        assert sequence is not None
        if (common := common_length(sequence.tokens, wanted)) < len(sequence.tokens):
            if _only_scores(request):
                self._keep(sequence)
            pool.truncate(sequence, common if pool.memory.can_roll_back else 0)
        if len(sequence.tokens) < len(wanted):
            pool.catch_up(sequence, wanted)

    def _keep(self, sequence: Sequence) -> None:
        """Leave a copy in the cache."""
        if (fork := self._pool.fork(sequence)) is not None:
            self._pool.release(fork, lasting=False)

    def _make_room(self, request: Request, slices: list[BranchSlice], cells: int) -> bool:
        """The first in a step may preempt requests, itself among them, so that some go on."""
        scheduler = self._scheduler
        while not self._pool.make_room(_count(slices) + cells, pinned=len(scheduler.running) == 1):
            if slices:
                return False
            scheduler.preempt_for_room()
            if request not in self.waiting:
                return False
        return True


def _only_scores(request: Request) -> bool:
    return request.prompt is not None and bool(request.prompt.continuations)


def _count(slices: list[BranchSlice]) -> int:
    return sum(len(part.tokens) for part in slices)
