"""Decide which requests run, and give each its place in the pool. Nothing here needs a model."""

from collections.abc import Sequence

from llamakv.cache.pool import Pool
from llamakv.cache.tree import common_length
from llamakv.core.results import FinishReason
from llamakv.worker.commands import Reset
from llamakv.worker.jobs import Jobs, Need
from llamakv.worker.request import report
from llamakv.worker.request.accounts import Totals
from llamakv.worker.request.shares import Shares
from llamakv.worker.request.state import Request, Status
from llamakv.worker.scheduling.admission import Admission, least_deserving
from llamakv.worker.scheduling.following import awaits_media
from llamakv.worker.scheduling.planner import Planner
from llamakv.worker.scheduling.priorities import taking_part
from llamakv.worker.step import PromptBudget, RequestSlice
from llamakv.worker.tiering.tiers import Tiers

_NEAR_TOKENS = 64


class Scheduler:
    """The queues of unfinished requests. `needs` say which job a request must wait for."""

    def __init__(
        self,
        pool: Pool,
        tiers: Tiers,
        jobs: Jobs,
        parallel: int,
        n_batch: int,
        needs: Sequence[Need] = (),
    ) -> None:
        self.pool = pool
        self._tiers = tiers
        self._jobs = jobs
        self._needs = needs
        self.budget = PromptBudget()
        self.totals = Totals()
        self._planner = Planner(pool.memory, self.budget, n_batch)
        self._admission = Admission(pool, parallel)
        self.waiting: list[Request | Reset] = []
        self.running: list[Request] = []
        self.paused: list[Request] = []
        """Waiting for their readers to catch up."""
        self.background: list[Request] = []
        """Waiting until nothing else is left to do."""
        self.parallel = parallel

    @property
    def first_token_is_near(self) -> bool:
        """Whether a lone request lacks only the last few tokens of its prompt."""
        if len(self.running) != 1:
            return False
        request = self.running[0]
        unanswered = request.samples and len(request.tokens) == request.prompt_length
        return unanswered and 0 < request.pending <= _NEAR_TOKENS

    def requests(self) -> list[Request]:
        waiting = (entry for entry in self.waiting if isinstance(entry, Request))
        return [*self.running, *self.paused, *self.background, *waiting]

    def add(self, request: Request) -> None:
        (self.background if request.background else self.waiting).append(request)

    def resume(self, request: Request) -> None:
        """Queue a paused request again, first in line. It may have finished meanwhile."""
        if request.status is Status.PAUSED:
            request.resume()
            self.paused.remove(request)
            self.waiting.insert(0, request)

    def plan(self) -> list[RequestSlice]:
        """The next step, with room made for it in the pool. Empty if there is nothing to do."""
        self._planner.steps += 1
        if self.background:  # Steady steps would let the unwanted ones pile up.
            for request in [r for r in self.background if r.unwanted]:
                self.finish(request, "cancelled")
        if not (self.waiting or self.paused or self._jobs):
            slices = self._planner.steady(self.running)
            if slices and self.pool.make_room(len(slices)):
                return slices
        for request in self.requests():
            if request.unwanted:
                self.finish(request, request.refusal or "cancelled")
        for request in [r for r in self.running if r.feed.should_pause()]:
            self._vacate(request)
            request.pause()
            self.paused.append(request)
        while True:
            self._put_background_last()
            self._admit()
            if not self.running and self.background:
                continue
            if not self.running:
                return []
            self._catch_up()
            slices = self._choose()
            while not self.pool.make_room(
                sum(len(part.tokens) for part in slices), pinned=len(self.running) == 1
            ):
                self.preempt_for_room()
                slices = self._choose()
            if slices or self._jobs:
                return slices

    def serves_a_flood(self, slices: list[RequestSlice], newcomer: Request) -> bool:
        """Whether a step is all for users with far more requests than this. Any thread may ask."""
        if newcomer.unwanted or any(part.request.salt == newcomer.salt for part in slices):
            return False
        unfinished = Shares({newcomer, *self.requests()})
        return all(unfinished.dwarfs(part.request, newcomer) for part in slices)

    def preempt_for_room(self) -> None:
        victim = least_deserving(self.running)
        self._preempt(victim)
        self.waiting.insert(0, victim)

    def record(self, part: RequestSlice) -> None:
        """Note that a slice's tokens are now in the pool."""
        request = part.request
        assert request.sequence is not None
        self.pool.extend(request.sequence, part.tokens)
        request.note_computed(part.start, len(part.tokens))
        request.last_step = self._planner.steps
        request.is_rewound = False
        if request.checkpoints and request.computed in request.checkpoints:
            self.pool.checkpoint(request.sequence, turn=request.turn_so_far())

    def finish(self, request: Request, outcome: FinishReason | BaseException) -> None:
        """End a request wherever it is. What it computed stays cached."""
        if request.status is Status.RUNNING:
            self._vacate(request)
        else:
            for queue in (self.paused, self.background, self.waiting):
                if request in queue:
                    queue.remove(request)
        tree = request.tree
        if tree is not None and not (tree.keeps and request.drops.is_needed(ended=True)):
            self.pool.drop_idle(tree)
        if not request.background:
            self.totals.add(report.usage(request), request.account.served())
        if isinstance(outcome, BaseException):
            request.finish(outcome)
        else:
            report.finish(request, outcome)

    def _preempt(self, request: Request) -> None:
        self._vacate(request)
        request.preempt()

    def _vacate(self, request: Request) -> None:
        """Take a request's place away. Its cells are ordinary cache, and may be evicted."""
        self.running.remove(request)
        self._jobs.end(request)
        turn = request.turn_so_far()
        self.pool.release(request.let_go(), lasting=not request.background, turn=turn)

    def _put_background_last(self) -> None:
        """Let the latest background request run alone, or make it give way."""
        if self.waiting:
            for request in [r for r in self.running if r.background]:
                self._preempt(request)
                self.background.append(request)
        elif self.background and not self.running:
            self.waiting.append(self.background.pop())

    def _admit(self) -> None:
        while (ahead := self._apply_resets()) and (
            start := self._admission.next(ahead, self.running)
        ):
            for victim in start.victims:
                self._preempt(victim)
                self.waiting.insert(0, victim)
            request = start.request
            self.waiting.remove(request)
            self.running.append(request)
            request.start(start.tree, self._planner.steps - 1)
            request.hold(self.pool.acquire(start.tree, request.reusable))
            request.note_computed(request.computed, 0)
            if start.tree.keeps and self._tiers.restorer.has_sources(request):
                self._jobs[request] = self._tiers.restorer.restore(request)
            if not self.pool.memory.can_roll_back:
                self._plan_checkpoints(request)

    def _plan_checkpoints(self, newcomer: Request) -> None:
        """Let a checkpoint be taken where the newcomer parts from each running request."""
        for other in self.running:
            if other is not newcomer and other.tree is newcomer.tree:
                common = common_length(other.reusable, newcomer.reusable)
                if other.checkpoint_near(common) is not None:
                    newcomer.checkpoint_near(common)

    def _apply_resets(self) -> list[Request]:
        """Apply the resets that are due. Returns the requests that no reset holds back."""
        free: list[Request] = []
        unstarted: list[Request] = []
        barriers: list[Reset] = []
        for entry in list(self.waiting):
            if isinstance(entry, Request):
                if entry.status is Status.WAITING:
                    unstarted.append(entry)
                if not (barriers and any(reset.covers(entry) for reset in barriers)):
                    free.append(entry)
            elif any(map(entry.covers, unstarted)):
                barriers.append(entry)
            else:
                self.waiting.remove(entry)
                self._tiers.reset(entry.scope, entry.done)
        return free

    def _catch_up(self) -> None:
        """Let prompts take over what other requests have computed, and what the tiers have sent."""
        for request in self.running:
            if request.sequence is not None and request.pending and not request.generates:
                request.note_lookup()
                self.pool.catch_up(request.sequence, request.reusable)
                request.note_computed(request.computed, 0)
        self._run_jobs()
        for need in self._needs:
            while due := {r: job for r in self._free() if (job := need(r)) is not None}:
                self._jobs.update(due)
                self._run_jobs()
        for request in [r for r in self.running if not r.pending and r not in self._jobs]:
            self.finish(request, "stop")

    def _run_jobs(self) -> None:
        for request, outcome in self._jobs.advance():
            self.finish(request, outcome)

    def _free(self) -> list[Request]:
        """The running requests that wait for no job, and for nobody else's media."""
        free = (request for request in self.running if request not in self._jobs)
        return [
            r for r in free if not (r.media and awaits_media(r, self.running, self.pool.memory))
        ]

    def _choose(self) -> list[RequestSlice]:
        """The next step's slices.

        Requests that waited for a preempted one's prefix may now need a job of their own first.
        """
        ready = [r for r in self._free() if all(need(r) is None for need in self._needs)]
        contested = (
            len(self.running) + len(self.waiting) > 2
            and not all(request.generates for request in ready)
            and self._admission.turns.has_several_users
        )
        crowd = Shares(self.requests()) if contested else None
        awaited = bool(taking_part([r for r in self._jobs if r.chooses], ready))
        return self._planner.choose(ready, crowd, awaited=awaited)
