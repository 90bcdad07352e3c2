"""Run one step: draft, decode, sample, emit."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter as _clock

from llamakv.cache.tree import common_length
from llamakv.core.errors import ModelChangedError, WorkerError
from llamakv.core.results import FinishReason
from llamakv.native.batch import Slice
from llamakv.native.context import Context
from llamakv.native.sampling import Logits
from llamakv.worker.drafting.speculation import Speculation
from llamakv.worker.request.state import Request
from llamakv.worker.scheduling.branches import Brancher, BranchSlice
from llamakv.worker.scheduling.busy_host import BusyHost
from llamakv.worker.scheduling.decisions import Computed, decide
from llamakv.worker.scheduling.scheduler import Scheduler
from llamakv.worker.scheduling.wakeups import Wakeups
from llamakv.worker.step import RequestSlice

_logger = logging.getLogger("llamakv")

_FAILURES_IN_A_ROW = 3
_FEW_SHARED = 32
_WORTH_INTERRUPTING_SECONDS = 0.05


@dataclass(slots=True)
class Work:
    """What an engine's steps have done so far."""

    steps: int = 0
    decoded_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    decode_seconds: float = 0.0
    busy_seconds: float = 0.0


class Stepper:
    """The runner of decode steps.

    `interrupt_for` may be called from any thread, and the rest only from the worker.
    """

    def __init__(
        self,
        context: Context,
        scheduler: Scheduler,
        brancher: Brancher,
        speculation: Speculation | None,
        host: BusyHost | None = None,
    ) -> None:
        self.work = Work()
        self.wakeups = Wakeups()
        self._context = context
        self._scheduler = scheduler
        self._speculation = speculation
        self._host = host
        self._brancher = brancher
        self._long_step: list[RequestSlice] = []
        self._interruptible_until = 0.0
        self._interrupted = False
        self._failures = 0
        self._last_seconds = 0.0
        self._last_replays: list[tuple[RequestSlice, FinishReason]] = []

    def step(self) -> bool:
        """Returns False if there was nothing to do."""
        brancher = self._brancher
        if slices := self._scheduler.plan():
            self._run(slices, brancher.beside(slices) if brancher.waiting else [])
        if brancher.waiting:
            if branches := brancher.plan([part.request for part in slices]):
                self._look_ahead(branches)
        elif not slices:
            self.wakeups.send()
            return False
        return True

    def _run(self, slices: list[RequestSlice], branches: list[BranchSlice]) -> None:
        prompts = len(branches) + sum(part.is_prompt for part in slices)
        if self._speculation is not None and not prompts:  # Prompts make better use of the time.
            self._speculation.add_drafts(slices)
        if (logits := self._decode(slices, branches, prompts)) is not None:
            if branches:  # Before `record`, whose checkpoints may need the ids of their forks.
                self._read_branches(slices, branches, logits)
            row = 0
            for part in slices:
                self._scheduler.record(part)
                self._sample(part, logits, row)
                row += part.outputs
            while self._last_replays:  # Not before now, because a step overwrites the logits.
                self._finish_after_replay(*self._last_replays.pop())

    def interrupt_for(self, request: Request) -> None:
        """Stop a long step that a cancel has made useless, or that holds a newcomer up.

        The step's work is lost, so a newcomer stops only one that has most of its way to go, or
        that serves a flood. It never stops two in a row.
        """
        if not (slices := self._long_step):
            return
        useless = all(part.request.cancelled for part in slices)
        early = _clock() < self._interruptible_until and self._would_overtake(request, slices[0])
        if useless or (
            not self._interrupted and (early or self._scheduler.serves_a_flood(slices, request))
        ):
            self._context.interrupt()

    def _would_overtake(self, newcomer: Request, running: RequestSlice) -> bool:
        """Whether the newcomer would get into the step that replaces this one, and gain by it."""
        ours, theirs = newcomer.settings.priority, running.request.settings.priority
        if newcomer.cancelled or ours < theirs:
            return False
        has_place = len(self._scheduler.running) < self._scheduler.parallel or theirs < 0 <= ours
        # One that shares the step's tokens would only wait for them to be computed again.
        shared = common_length(newcomer.tokens, running.request.tokens) - running.start
        not_much_longer = len(newcomer.tokens) < 2 * len(running.request.tokens)
        return has_place and shared < _FEW_SHARED and not_much_longer

    def _decode(
        self, slices: list[RequestSlice], branches: list[BranchSlice], prompts: int
    ) -> Logits | None:
        context = self._context
        budget = self._scheduler.budget
        work = self.work
        parts: list[RequestSlice | BranchSlice] = [*slices, *branches]
        count = 0
        for each in parts:
            count += len(each.tokens)
        context.interrupt(False)
        reading = prompts and sum(not part.request.generates for part in slices)
        media = slices[0].media
        # Half a span could not be taken back.
        if reading and context.interruptible and not media:
            half = count * budget.seconds_per_token / 2
            worth = reading == len(slices) and half > _WORTH_INTERRUPTING_SECONDS
            self._interruptible_until = _clock() + half if worth else 0.0
            self._long_step = slices
        self.wakeups.send_if_due_in(math.inf if reading else self._last_seconds)
        started = _clock()
        try:
            if slices[0].request.adapters != context.adapters:
                context.adapt(slices[0].request.adapters)
            if self._host:
                self._host.prepare(count)
            if media:
                logits = media.decode(context, slices[0])
            elif not self._host or (logits := self._host.run_ahead(slices[0], count)) is None:
                logits = context.decode(parts)
        except Exception as error:
            for part in slices:
                if part.fork is not None:
                    self._scheduler.pool.drop(part.fork)
            self._brancher.abandon(branches)
            self._fail(parts, error)
            return None
        finally:
            self._long_step = []
        self._last_seconds = _clock() - started
        work.decode_seconds += context.native_seconds
        self._interrupted = logits is None
        self._failures = 0
        if logits is None:
            for part in slices:
                assert part.request.sequence is not None
                self._scheduler.pool.roll_back(part.request.sequence)
            self._brancher.abandon(branches)
            return None
        ahead = slices[0].ahead
        work.steps += 1 + ahead
        work.decoded_tokens += count + ahead
        if self._host and not media:
            self._host.learn(count, 1 + ahead, self._last_seconds)
        if prompts and not branches:  # Their tokens cost more, for their logits.
            budget.learn(count, self._last_seconds)
        elif not prompts and self._speculation is not None:
            self._speculation.learn_cost(self._last_seconds / (1 + ahead))
        if self._speculation is not None:
            self._speculation.observe(slices)
        return logits

    def _sample(self, part: RequestSlice, logits: Logits, row: int) -> None:
        """Sample a token from each of its rows, for as long as the draft had guessed the last."""
        request = part.request
        tokens = part.request.tokens
        at = 0
        outcome: FinishReason | BaseException | None = None
        guessed = part.drafted + part.ahead
        certain = len(part.tokens) - guessed
        guesses = part.tokens[certain:]
        self.wakeups.owe(request.feed)
        try:
            if part.opening:
                request.output.open(tokens)
            while part.outputs:
                known = len(tokens)
                outcome = request.output.step(logits[row + at], tokens)
                end = at + len(tokens) - known
                if outcome or not at < end <= guessed or tokens[known:] != guesses[at:end]:
                    break
                at = end
        except BaseException as error:  # From the request's own options or code: it fails alone.
            outcome = error
        if guessed:
            self._keep(part, certain + at)
        if part.drafted:
            self.work.drafted_tokens += part.drafted
            self.work.accepted_tokens += at
        if isinstance(outcome, str) and request.is_rewound and request.settings.cache:
            right = part.tokens[: certain + at]
            replay = RequestSlice(request, part.sequence_id, part.start, right, outputs=0)
            self._last_replays.append((replay, outcome))
        elif outcome is not None:
            self._finish(request, outcome)
        elif part.outputs and not request.pending:
            assert request.output.lookahead is not None
            self._brancher.start(request, request.output.lookahead)

    def _look_ahead(self, branches: list[BranchSlice]) -> None:
        """A step of branches alone. Its time says nothing about other steps."""
        context = self._context
        context.interrupt(False)
        self.wakeups.send_if_due_in(math.inf)
        try:
            if branches[0].request.adapters != context.adapters:
                context.adapt(branches[0].request.adapters)
            logits = context.decode(branches)
        except Exception as error:
            self._brancher.abandon(branches)
            self._fail(branches, error)
            return
        self._failures = 0
        self.work.decode_seconds += context.native_seconds
        if logits is None:
            self._brancher.abandon(branches)
            return
        self.work.steps += 1
        self.work.decoded_tokens += sum(len(part.tokens) for part in branches)
        self._read_branches([], branches, logits)

    def _read_branches(
        self, slices: list[RequestSlice], branches: list[BranchSlice], logits: Logits
    ) -> None:
        """Give each request its rows of a step, in which the branches came after `slices`."""
        row = sum(part.outputs for part in slices)
        computed: dict[Request, Computed] = {}
        for part in branches:
            computed.setdefault(part.request, []).append((part, logits[row : row + part.outputs]))
            row += part.outputs
        for request, own in computed.items():
            self.wakeups.owe(request.feed)
            outcome, kept = decide(self._brancher, self._scheduler.pool, request, own)
            if self._speculation is not None:
                for part in kept:
                    before: list[Slice] = [*slices, *branches[: branches.index(part)]]
                    self._speculation.observe([part.as_own()], before)
            if outcome is not None:
                self._finish(request, outcome)

    def _keep(self, part: RequestSlice, count: int) -> None:
        """Take back the slice's tokens after the first `count`, or if it must be so, all."""
        pool = self._scheduler.pool
        request = part.request
        assert request.sequence is not None
        if part.fork is None:
            # Only an error ends a reply inside a run of steps, and no state can undo several.
            lost = part.ahead and count < len(part.tokens) and not pool.memory.can_roll_back
            pool.truncate(request.sequence, 0 if lost else part.start + count)
            return
        if count < len(part.tokens):
            pool.rewind(request.sequence, part.fork)
            request.is_rewound = True
        pool.drop(part.fork)

    def _finish_after_replay(self, replay: RequestSlice, reason: FinishReason) -> None:
        """Leave the checkpoint at the reply's end, where the next turn will look for it."""
        if self._decode([replay], [], prompts=1) is not None:
            self._scheduler.record(replay)
            self._finish(replay.request, reason)

    def _finish(self, request: Request, outcome: FinishReason | BaseException) -> None:
        # A drafter knows nothing of a branch that is left in the sequence.
        if self._speculation is not None and request.pending >= 0:
            self._speculation.finish(request)
        self._scheduler.finish(request, outcome)

    def _fail(self, parts: Iterable[RequestSlice | BranchSlice], cause: Exception) -> None:
        """Fail the step's requests and go on, unless steps keep failing."""
        requests = dict.fromkeys(part.request for part in parts)
        self._failures += 1
        if self._failures == _FAILURES_IN_A_ROW or isinstance(cause, ModelChangedError):
            raise cause
        _logger.error("A step failed, and with it %d requests: %s", len(requests), cause)
        for request in requests:
            assert request.sequence is not None
            self._scheduler.pool.truncate(request.sequence, 0)  # Its state is unknown.
            error = WorkerError(f"The step that held this request failed: {cause}. Send it again.")
            error.__cause__ = cause
            self._scheduler.finish(request, error)
