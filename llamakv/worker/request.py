"""One request, and how far it has come."""

import sys
import time
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from llamakv.cache.spans import whole
from llamakv.cache.tree import PrefixTree, Sequence
from llamakv.options import Settings
from llamakv.prompt.builder import Prompt
from llamakv.prompt.chat import Mark
from llamakv.prompt.media.items import MediaSpan
from llamakv.prompt.window import Window
from llamakv.worker.accounts import Account
from llamakv.worker.dropping.state import DropState
from llamakv.worker.feed import Feed
from llamakv.worker.media.spans import Spans

if TYPE_CHECKING:  # It would load llama.cpp, and requests are made on the event loop.
    from llamakv.native.adapters import Blend
    from llamakv.worker.generation import Generation
    from llamakv.worker.tiering.link import Link

MOST_FORCED = 64
"""The most tokens that one step adds to a request. Only a grammar makes it more than one."""
EXCERPT = 24
"""How many tokens `explain_cache` shows."""
# A checkpoint costs a step and a copy of the state, so it must save more tokens than this.
_CHECKPOINT_GAP = 16


@dataclass(eq=False)
class Lineage:
    """What one call's requests share: a reply's steps, and the warming after them."""

    is_reset: bool = False
    """A reset that covers it has come since, so they must keep nothing."""


class Request:
    """Made by the caller, given its prompt by the intake, and from then on the worker's."""

    generation: "Generation"

    def __init__(
        self,
        settings: Settings,
        *,
        chat: bool,
        feed: Feed | None = None,
        lineage: Lineage | None = None,
    ) -> None:
        self.settings, self.lineage = settings, lineage or Lineage()
        self.feed = feed or Feed()
        self.id = self.feed.id
        self.samples = settings.max_tokens != 0
        """False for a prefill."""
        self.cancel_requested = False
        self.background = False
        """It runs only while no other request can."""
        self.superseded = False
        """Ends it like a cancel, but lets a step that is under way finish."""
        self.batch_key: Blend = ()
        """Its adapters. They hold for a whole step, so only requests with the same share one."""
        self.adapter = b""
        """A digest of their content and scales."""
        self.media = Spans()
        self.tokens: list[int] = []
        """The prompt, then everything sampled, less what has been dropped."""
        self.prompt_length = 0
        self.context = sys.maxsize
        """The most tokens that may be computed at once."""
        self.drops = DropState()
        self.tree: PrefixTree | None = None
        self.sequence: Sequence | None = None
        self.stops: set[int] = set()
        """Positions at which a step must end, for a checkpoint."""
        self.source: Link | None = None
        """A saved file to restore from, ahead of the tiers."""
        self.last_step = 0
        """When it was last in a step, or began to run."""
        self.last_turn = 0
        """When a step was last open to it."""
        self.chat = chat
        self.prompt: Prompt | None = None
        self.account = Account()
        self.called_at = time.perf_counter()
        self.started_at: float | None = None

    @classmethod
    def in_background(cls, settings: Settings, lineage: Lineage | None = None) -> Self:
        request = cls(replace(settings, priority=-sys.maxsize), chat=False, lineage=lineage)
        request.background = request.drops.handed_on = True
        return request

    def prepare(self, prompt: Prompt, generation: "Generation", context: int = sys.maxsize) -> None:
        self.generation, self.context, self.drops.window = generation, context, prompt.window
        self.tokens, self.prompt_length = list(prompt.tokens), len(prompt.tokens)
        self.prompt = prompt
        self.media = Spans([span for span in prompt.spans if span.end <= len(prompt.tokens)])
        if prompt.stops is not None and self.settings.cache:
            self.stops = {stop for stop in prompt.stops if 0 < stop < len(prompt.tokens)}

    @property
    def cancelled(self) -> bool:
        return self.cancel_requested or self.settings.cancel_is_set

    @property
    def unwanted(self) -> bool:
        return self.superseded or self.cancelled or (self.background and self.lineage.is_reset)

    @property
    def sampled(self) -> list[int]:
        return [] if self.prompt is None else self.generation.token_ids[:]

    @property
    def computed(self) -> int:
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
        prompt, before = self.prompt, self.prompt.window
        end = len(prompt.tokens) if before is None else before.base + len(before.logical)
        replying = prompt.marks and (self.sampled or prompt.continued)
        return (
            [*prompt.marks, ("assistant", end - len(prompt.continued))]
            if replying
            else prompt.marks
        )

    def keep(self, window: Window, indices: list[int]) -> None:
        """Go on with only these of the tokens."""
        self.account.keep(indices, len(self.tokens))
        self.prompt_length = bisect_left(indices, self.prompt_length)
        self.stops = {bisect_left(indices, stop) for stop in self.stops}
        self.tokens = list(window.tokens)
        self.drops.window, self.drops.sampled_in_window = window, len(self.sampled)

    @property
    def until_stop(self) -> int:
        """How many tokens the next step may take."""
        computed = self.computed
        stops = [*self.stops, *self.media.edges()]
        return min(len(self.tokens), self.context, *(s for s in stops if s > computed)) - computed

    def stop_near(self, position: int) -> int | None:
        """Have a checkpoint taken at `position`, or just before, because prompts part there."""
        if self.prompt is None or self.prompt.stops is None:
            return None
        position = whole(self.tokens, min(position, self.prompt_length - 1))
        planned = max((s for s in self.stops if self.computed < s <= position), default=None)
        if position - (planned or self.computed) < _CHECKPOINT_GAP:
            return planned
        self.stops.add(position)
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
            self.stop_near(length)

    def note_restored(self, tier: str) -> None:
        self.account.restore(tier, min(self.computed, self.prompt_length))

    def note_computed(self, start: int, count: int) -> None:
        """Record that `count` tokens were computed after `start` others, for `Result.usage`."""
        self.account.compute(start, min(start + count, self.prompt_length))
