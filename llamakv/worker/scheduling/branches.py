"""Plan the computing of what could follow a request's tokens: its lookahead's branches.

Such a request has computed all of its own tokens, and waits as for a job. A short branch goes into
a fork that lasts for one step, so many share a step. A long one, or one for which no sequence can
be spared, goes into the request's own sequence, a step's worth of logits at a time.
"""

from dataclasses import dataclass, field

from llamakv.cache.tree import Sequence, common_length
from llamakv.output.lookahead import Branch, Guess, Lookahead, Node
from llamakv.worker.jobs import Job, Jobs
from llamakv.worker.request.state import Request
from llamakv.worker.scheduling.priorities import LOW_PRIORITY_PERIOD, taking_part
from llamakv.worker.scheduling.scheduler import Scheduler
from llamakv.worker.step import RequestSlice

# A fork may push an idle sequence out of the pool, so a step takes only this many that do.
_MOST_EVICTIONS = 16


@dataclass(frozen=True, eq=False, slots=True)
class BranchSlice:
    """Tokens of one branch in a step. Each gives a row of logits, for one of `nodes`.

    The slice that ends a guess has no nodes, and only its last token gives a row.
    """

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
        return len(self.nodes) or 1

    @property
    def is_fork(self) -> bool:
        return self.sequence is not self.request.sequence

    def as_own(self) -> RequestSlice:
        """For when the request has taken these tokens."""
        return RequestSlice(self.request, self.sequence_id, self.start, self.tokens, self.outputs)


@dataclass(slots=True)
class _Step:
    """The branches that are planned so far, and how many more tokens and rows of logits fit."""

    width: int
    """The longest path that a step of branches alone would take into a fork."""
    tokens: int
    rows: int
    cells: int = 0
    """The cells that it needs, with those of any ordinary slices."""
    slices: list[BranchSlice] = field(default_factory=list)

    @property
    def room(self) -> int:
        """For tokens that each give a row."""
        return min(self.tokens, self.rows)

    def add(self, part: BranchSlice) -> None:
        self.slices.append(part)
        self.tokens -= len(part.tokens)
        self.rows -= part.outputs
        self.cells += len(part.tokens)


class Brancher:
    """The requests that wait for a lookahead. A step holds at most `n_batch` tokens and `rows`."""

    def __init__(self, scheduler: Scheduler, jobs: Jobs, n_batch: int, rows: int) -> None:
        self.waiting: dict[Request, Lookahead] = {}
        """Whoever has gone longest without a step is first."""
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._jobs = jobs
        self._n_batch = n_batch
        self._rows = rows
        self._passes = 0
        self._passed_over = False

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

    def beside(self, others: list[RequestSlice]) -> list[BranchSlice]:
        """Branches for an ordinary step to take along, with room made for them.

        They do not hold up the first token of another user's reply.
        """
        step = self._step(self._scheduler.budget.shared(), others)
        if not others[0].media:
            ready = self._ready([part.request for part in others], all_priorities=False)
            firsts = {
                p.request.salt for p in others if p.outputs and not p.request.output.token_ids
            }
            adapters = others[0].request.adapters
            self._fill(step, [r for r in ready if r.adapters == adapters and firsts <= {r.salt}])
        self._passed_over = not self.waiting.keys() <= {part.request for part in step.slices}
        return step.slices

    def plan(self, others: list[Request]) -> list[BranchSlice]:
        """A step of branches alone, with room made for it. `others` have just had an ordinary one.

        It is empty if the branches can as well wait for the next of those, which is then short.
        """
        passed_over, self._passed_over = self._passed_over, False
        streams = any(
            request.sequence is not None and request.generates and request not in self.waiting
            for request in others
        )
        if streams and not passed_over:
            return []
        self._passes += 1
        ready = self._ready(others, all_priorities=not self._passes % LOW_PRIORITY_PERIOD)
        budget = self._scheduler.budget
        holds_up = streams or len({request.salt for request in self._scheduler.running}) > 1
        step = self._step(budget.shared() if holds_up else budget.lone(), [])
        self._fill(step, [r for r in ready if r.adapters == ready[0].adapters])
        return step.slices

    def abandon(self, slices: list[BranchSlice]) -> None:
        """Bring the pool up to date after a step that was not computed."""
        for sequence, is_fork in {part.sequence: part.is_fork for part in slices}.items():
            if is_fork:
                self._pool.drop(sequence)
            else:
                self._pool.roll_back(sequence)

    def _wait(self, request: Request, lookahead: Lookahead) -> Job[None]:
        self.waiting[request] = lookahead
        try:
            while True:
                yield False
        finally:
            del self.waiting[request]

    def _step(self, budget: int, others: list[RequestSlice]) -> _Step:
        cells = sum(len(part.tokens) for part in others)
        rows = self._rows - sum(part.outputs for part in others)
        width = min(budget, self._n_batch, self._rows)
        return _Step(width, min(budget, self._n_batch - cells), rows, cells)

    def _ready(self, others: list[Request], *, all_priorities: bool) -> list[Request]:
        ready = sorted(self.waiting, key=lambda request: -request.settings.priority)
        return ready if all_priorities else taking_part(ready, others)

    def _fill(self, step: _Step, requests: list[Request]) -> None:
        for request in requests:
            if request in self.waiting:
                before = len(step.slices)
                self._add(request, step)
                if len(step.slices) > before:
                    self.waiting[request] = self.waiting.pop(request)

    def _add(self, request: Request, step: _Step) -> None:
        """Add its branches to the step, while they fit."""
        lookahead = self.waiting[request]
        planned: set[Node] = set()
        for branch in lookahead.wanted():
            if branch.nodes[-2] in planned:
                continue
            # A lone continuation stays cached, because a reply may go on from it.
            forks = not request.pending and len(lookahead.branches) > 1
            if forks and (length := len(branch.tokens) - 1) <= step.width:
                if length > step.room or not self._make_room(request, step, length):
                    return
                if (fork := self._fork(request, step)) is not None:
                    nodes = branch.nodes[1:-1]
                    step.add(BranchSlice(request, fork, len(fork.tokens), branch.path, nodes))
                    planned.update(nodes)
                    continue
                if step.cells:
                    return
            if not planned:
                self._add_in_own_sequence(request, branch, step)
            return
        if lookahead.guess is not None and planned:
            self._add_guess(request, lookahead.guess, step, planned)

    def _add_guess(self, request: Request, guess: Guess, step: _Step, planned: set[Node]) -> None:
        """Let the fork that holds the guessed branch's path go on, or a new one."""
        branch = guess.branch
        if not branch.is_scored and branch.nodes[-2] not in planned:
            return  # It could not win in this step.
        holders = (part for part in step.slices if part.nodes[-1:] == [branch.nodes[-2]])
        holder = next(holders, None)
        tokens = [*branch.tokens[len(branch.path) if holder else 0 :], *guess.forced]
        fits = step.rows and len(tokens) <= step.tokens
        if not fits or not self._make_room(request, step, len(tokens)):
            return
        if (fork := holder.sequence if holder else self._fork(request, step)) is not None:
            start = len(fork.tokens) + (len(holder.tokens) if holder else 0)
            step.add(BranchSlice(request, fork, start, tokens, []))

    def _fork(self, request: Request, step: _Step) -> Sequence | None:
        assert request.sequence is not None
        if len(step.slices) >= _MOST_EVICTIONS and self._pool.is_full:
            return None
        return self._pool.fork(request.sequence)

    def _add_in_own_sequence(self, request: Request, branch: Branch, step: _Step) -> None:
        sequence, path = request.sequence, branch.path
        assert sequence is not None
        if step.room <= 0:
            return
        self._move(request, path[: branch.known])
        if request.pending > 0:  # The scheduler computes its tokens again, and then it is back.
            self._jobs.end(request)
            return
        if not request.pending and not self._pool.memory.can_roll_back:
            self._keep(sequence)
        done = -request.pending
        tokens = path[done : done + step.room]
        if self._make_room(request, step, len(tokens)):
            nodes = branch.nodes[done + 1 : done + 1 + len(tokens)]
            step.add(BranchSlice(request, sequence, len(sequence.tokens), tokens, nodes))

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

    def _make_room(self, request: Request, step: _Step, cells: int) -> bool:
        """The first in a step may preempt requests, itself among them, so that some go on."""
        scheduler = self._scheduler
        while not self._pool.make_room(step.cells + cells, pinned=len(scheduler.running) == 1):
            if step.cells:
                return False
            scheduler.preempt_for_room()
            if request not in self.waiting:
                return False
        return True


def _only_scores(request: Request) -> bool:
    return request.prompt is not None and bool(request.prompt.continuations)
