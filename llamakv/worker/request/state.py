"""The worker's private state of one request, and every change of its status.

    PREPARING -> WAITING -> RUNNING -> FINISHED
                            |    ^
                 +----------+    |
                 v          v    |
               PAUSED ---> PREEMPTED

A request is PREPARING on the intake's threads, and from then on only the worker changes it. Other
threads may read it, and may call `cancel`, `supersede` and `refuse`, which only set flags. It can
finish from any status. A RUNNING request has a sequence in the pool, and no other has.
"""

import enum
import functools
import sys
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from llamakv.cache.drops import Drops, DropState, Mark, TokenMap
from llamakv.cache.spans import whole
from llamakv.cache.tree import PrefixTree, Sequence
from llamakv.cache.turns import TurnMark
from llamakv.core.errors import BusyError
from llamakv.core.feed import Feed
from llamakv.core.options import MOST_FORCED
from llamakv.core.results import Result
from llamakv.core.salts import key_of
from llamakv.native.adapters import AdapterSet
from llamakv.output.choice import Choice
from llamakv.output.processor import OutputProcessor
from llamakv.prompt.media.items import MediaSpan
from llamakv.prompt.prompt import Prompt
from llamakv.worker.request.accounts import Account
from llamakv.worker.request.spans import MediaSpans
from llamakv.worker.request.spec import Outcome, RequestSpec

EXCERPT = 24
"""How many tokens `explain_cache` shows."""
# A checkpoint costs a step and a copy of the state, so it must save more tokens than this.
_CHECKPOINT_GAP = 16

Deliver = Callable[[Callable[[], None]], None]
"""Runs a function on the thread that tells callers how their requests ended."""


class Status(enum.Enum):
    """Where a request is in its life. The module's docstring has the transitions."""

    PREPARING = enum.auto()
    """Its prompt is being rendered and tokenized."""
    WAITING = enum.auto()
    """It is ready, and has not run yet."""
    RUNNING = enum.auto()
    PREEMPTED = enum.auto()
    """It has lost its place, and waits for another. Its cells are ordinary cache meanwhile."""
    PAUSED = enum.auto()
    """It has lost its place because its readers lag, and waits for them to catch up."""
    FINISHED = enum.auto()


_NEXT = {
    Status.PREPARING: {Status.WAITING, Status.FINISHED},
    Status.WAITING: {Status.RUNNING, Status.FINISHED},
    Status.RUNNING: {Status.PREEMPTED, Status.PAUSED, Status.FINISHED},
    Status.PREEMPTED: {Status.RUNNING, Status.FINISHED},
    Status.PAUSED: {Status.PREEMPTED, Status.FINISHED},
    Status.FINISHED: set(),
}


class Request:
    """One request's progress. `feed` gets its events, and through `deliver` its outcome."""

    output: OutputProcessor

    def __init__(self, spec: RequestSpec, feed: Feed, deliver: Deliver) -> None:
        self.spec = spec
        self.feed = feed
        self._deliver = deliver
        self.status = Status.PREPARING
        self.outcome: Outcome | None = None
        self.settings = spec.settings
        """The spec's, but for the priority of a warming and for `cache` after a reset."""
        if self.background:
            self.settings = replace(spec.settings, priority=-sys.maxsize)
        self.samples = spec.kind == "generate"
        self.cancel_requested = False
        self._superseded = False
        self.refusal: BusyError | None = None
        """Set if another request has taken its place in the queue."""
        self.salt = spec.settings.cache_salt
        self.key = key_of(self.salt)

        # Set by `prepare`.
        self.prompt: Prompt | None = None
        self.adapters: AdapterSet = ()
        """They hold for a whole step, so only requests with the same ones share a step."""
        self.adapter_digest = b""
        self.media = MediaSpans()
        self.context = sys.maxsize
        """The most tokens that may be computed at once."""

        # Set by `prepare`, and changed as it runs.
        self.tokens: list[int] = []
        """The prompt, then everything sampled, less what has been dropped."""
        self.prompt_length = 0
        self.checkpoints: set[int] = set()
        """Positions at which a step must end, so that the state there can be kept."""
        self._partings: set[int] = set()
        """Those of them that were added because another prompt parts from it there."""
        self._turn: TurnMark | None = None
        self.drops = DropState(handed_on=spec.hands_on_drops, compacts=spec.kind == "compact")

        # Its place in the pool and in the schedule.
        self.tree: PrefixTree | None = None
        self.sequence: Sequence | None = None
        self.is_rewound = False
        """Whether a wrong draft has sent it back, so that its next step replays some tokens."""
        self.last_step = 0
        """When it was last in a step, or began to run. The planner ages prompts by it."""
        self.last_eligible_step = 0
        """When a step was last open to its group."""

        self.account = Account()
        self.called_at = time.perf_counter()
        self.started_at: float | None = None

    def prepare(
        self,
        prompt: Prompt,
        output: OutputProcessor,
        context: int = sys.maxsize,
        adapters: AdapterSet = (),
        adapter_digest: bytes = b"",
    ) -> None:
        """PREPARING -> WAITING."""
        self.output = output
        self.context = context
        self.adapters = adapters
        self.adapter_digest = adapter_digest
        self.drops.token_map = prompt.token_map
        self.tokens = list(prompt.tokens)
        self.prompt_length = length = len(prompt.tokens)
        self.media = MediaSpans([span for span in prompt.spans if span.end <= length])
        if prompt.checkpoints is not None and self.settings.cache:
            self.checkpoints = {at for at in prompt.checkpoints if 0 < at < length}
            if self.samples and self.checkpoints and not prompt.continued:
                after_tool = bool(prompt.marks) and prompt.marks[-1][0] == "tool"
                self._turn = TurnMark(max(self.checkpoints), after_tool)
        self.prompt = prompt  # Last, because other threads take it to mean that the rest is set.
        self._become(Status.WAITING)

    def start(self, tree: PrefixTree, step: int) -> None:
        """WAITING or PREEMPTED -> RUNNING. The scheduler calls `hold` next."""
        self._become(Status.RUNNING)
        self.tree = tree
        self.last_step = self.last_eligible_step = step
        self.note_lookup()

    def preempt(self) -> None:
        """RUNNING -> PREEMPTED, after `let_go`."""
        self._become(Status.PREEMPTED)

    def pause(self) -> None:
        """RUNNING -> PAUSED, after `let_go`."""
        self._become(Status.PAUSED)

    def resume(self) -> None:
        """PAUSED -> PREEMPTED: its readers have caught up, and it waits for a place again."""
        self._become(Status.PREEMPTED)

    def finish(self, result: Result | BaseException) -> None:
        """Any status -> FINISHED. Whoever waits for the feed is told on another thread."""
        self.outcome = Outcome(result, self.drops_so_far())
        self._become(Status.FINISHED)
        self.tree = None
        if isinstance(result, BaseException):
            self._deliver(functools.partial(self.feed.fail, result))
        else:
            self._deliver(functools.partial(self.feed.finish, result))

    def _become(self, status: Status) -> None:
        if status not in _NEXT[self.status]:
            raise AssertionError(f"A {self.status.name} request cannot become {status.name}.")
        self.status = status

    def hold(self, sequence: Sequence) -> None:
        """Run in this sequence from now on. After a drop it may be in another tree."""
        self.sequence = sequence
        self.tree = sequence.tree
        self._drop_near_partings()

    def let_go(self) -> Sequence:
        """Give up the sequence, which the caller returns to the pool."""
        sequence = self.sequence
        self.sequence = None
        assert sequence is not None
        self.media.encoded = None
        return sequence

    def cancel(self) -> None:
        self.cancel_requested = True

    def supersede(self) -> None:
        """End it like a cancel, but let a step that is under way finish."""
        self._superseded = True

    def refuse(self, error: BusyError) -> None:
        self.refusal = error

    def stop_caching(self) -> None:
        """Keep nothing of it, because a reset has overtaken it."""
        self.settings = replace(self.settings, cache=False)

    @property
    def background(self) -> bool:
        """Whether it runs only while no other request can."""
        return self.spec.kind == "warm"

    @property
    def cancelled(self) -> bool:
        return self.cancel_requested or self.settings.cancel_is_set

    @property
    def unwanted(self) -> bool:
        """Whether the scheduler should end it at the next chance."""
        was_reset = self.spec.lineage.is_reset and self.background
        return self._superseded or self.cancelled or was_reset or self.refusal is not None

    @property
    def sampled(self) -> list[int]:
        return [] if self.prompt is None else self.output.token_ids[:]

    @property
    def computed(self) -> int:
        """How many of its tokens are in its sequence."""
        return 0 if self.sequence is None else len(self.sequence.tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generates(self) -> bool:
        """Whether all that it lacks is its last token, or a few that a grammar has forced."""
        pending = self.pending
        own = pending <= min(MOST_FORCED, len(self.tokens) - self.prompt_length)
        return self.samples and (pending == 1 or own)

    @property
    def chooses(self) -> bool:
        """Whether its next token waits for a lookahead."""
        return isinstance(self.output.lookahead, Choice)

    @property
    def span(self) -> MediaSpan | None:
        """The span of media that its next token is in."""
        return self.media.at(self.computed)

    @property
    def reusable(self) -> list[int]:
        """What the cache may serve. Logits are not cached, so sampling needs the last token."""
        return self.tokens[: min(len(self.tokens) - self.samples, self.context)]

    def marks(self) -> list[Mark]:
        """The prompt's messages, and the reply so far."""
        assert self.prompt is not None
        prompt, before = self.prompt, self.prompt.token_map
        end = len(prompt.tokens) if before is None else before.base + len(before.logical)
        replying = prompt.marks and (self.sampled or prompt.continued)
        return (
            [*prompt.marks, ("assistant", end - len(prompt.continued))]
            if replying
            else prompt.marks
        )

    def drops_so_far(self) -> Drops | None:
        """A frozen record of its drops, and of those that its prompt came with."""
        prompt, token_map = self.prompt, self.drops.token_map
        if prompt is None or token_map is None:
            return None
        return Drops(prompt.messages, self.marks(), token_map, prompt.head)

    def keep(self, token_map: TokenMap, indices: list[int]) -> None:
        """Go on with only these of the tokens."""
        self.account.keep(indices, len(self.tokens))
        self.prompt_length = bisect_left(indices, self.prompt_length)
        self.checkpoints = {bisect_left(indices, at) for at in self.checkpoints}
        self._partings = set()
        if self._turn is not None:
            position = max(1, bisect_left(indices, self._turn.position))
            self._turn = replace(self._turn, position=position)
        self.tokens = list(token_map.tokens)
        self.drops.note_dropped(token_map, len(self.sampled))

    @property
    def until_boundary(self) -> int:
        """How many tokens the next step may take."""
        computed = self.computed
        checkpoints = [*self.checkpoints, *self.media.edges()]
        return (
            min(len(self.tokens), self.context, *(s for s in checkpoints if s > computed))
            - computed
        )

    def turn_so_far(self) -> TurnMark | None:
        """The turn that a checkpoint taken now would serve. None if other prompts may share it."""
        return self._turn if self._turn and self._turn.position <= self.computed else None

    def checkpoint_near(self, position: int) -> int | None:
        """Have a checkpoint taken at `position`, or just before, because prompts part there."""
        if self.prompt is None or self.prompt.checkpoints is None:
            return None
        position = whole(self.tokens, min(position, self.prompt_length - 1))
        planned = max((s for s in self.checkpoints if self.computed < s <= position), default=None)
        if position - (planned or self.computed) < _CHECKPOINT_GAP:
            return planned
        self.checkpoints.add(position)
        self._partings.add(position)
        return position

    def note_lookup(self) -> None:
        """Record the nearest cached prompt, for `Result.cache`."""
        assert self.tree is not None
        self.started_at = self.started_at or time.perf_counter()
        for length, other in self.tree.matches(self.tokens):
            if length > self.computed:  # Or it could be the request's own checkpoint.
                self.note_match(length, other.tokens[length : length + EXCERPT])
                break

    def note_match(self, length: int, going_on: list[int]) -> None:
        """Record how much of the prompt the pool or a tier knows."""
        account = self.account
        untouched = len(self.tokens) == self.prompt_length and not account.dropped
        if untouched and length > account.nearest[0]:
            account.nearest = (length, going_on)
            self.checkpoint_near(length)

    def note_restored(self, tier: str) -> None:
        self.account.restore(tier, min(self.computed, self.prompt_length))
        if self.sequence is not None:
            self.sequence.reused = self.computed
        self._drop_near_partings()

    def _drop_near_partings(self) -> None:
        """It has just resumed from a checkpoint, which serves them too."""
        self.checkpoints -= {at for at in self._partings if at < self.computed + _CHECKPOINT_GAP}

    def note_computed(self, start: int, count: int) -> None:
        """Record that `count` tokens were computed after `start` others, for `Result.usage`."""
        self.account.compute(start, min(start + count, self.prompt_length))
