"""One request, and how far it has come."""

import sys
import time
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from llamakv.cache.spans import whole
from llamakv.cache.token_map import TokenMap
from llamakv.cache.tree import PrefixTree, Sequence
from llamakv.core.feed import Feed
from llamakv.core.options import MOST_FORCED, Settings
from llamakv.prompt.builder import Prompt
from llamakv.prompt.chat import Mark
from llamakv.prompt.media.items import MediaSpan
from llamakv.worker.dropping.state import DropState
from llamakv.worker.media.spans import MediaSpans
from llamakv.worker.scheduling.accounts import Account

if TYPE_CHECKING:  # It would load llama.cpp, and requests are made on the event loop.
    from llamakv.native.adapters import AdapterSet
    from llamakv.output.processor import OutputProcessor
    from llamakv.worker.tiering.link import Link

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

    output: "OutputProcessor"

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
        self.adapters: AdapterSet = ()
        """Its adapters. They hold for a whole step, so only requests with the same share one."""
        self.adapter_digest = b""
        """A digest of their content and scales."""
        self.media = MediaSpans()
        self.tokens: list[int] = []
        """The prompt, then everything sampled, less what has been dropped."""
        self.prompt_length = 0
        self.context = sys.maxsize
        """The most tokens that may be computed at once."""
        self.drops = DropState()
        self.tree: PrefixTree | None = None
        self.sequence: Sequence | None = None
        self.checkpoints: set[int] = set()
        """Positions at which a step must end, for a checkpoint."""
        self.source: Link | None = None
        """A saved file to restore from, ahead of the tiers."""
        self.last_step = 0
        """When it was last in a step, or began to run."""
        self.last_eligible_step = 0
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

    def prepare(
        self, prompt: Prompt, output: "OutputProcessor", context: int = sys.maxsize
    ) -> None:
        self.output, self.context, self.drops.token_map = output, context, prompt.token_map
        self.tokens, self.prompt_length = list(prompt.tokens), len(prompt.tokens)
        self.prompt = prompt
        self.media = MediaSpans([span for span in prompt.spans if span.end <= len(prompt.tokens)])
        if prompt.checkpoints is not None and self.settings.cache:
            self.checkpoints = {
                stop for stop in prompt.checkpoints if 0 < stop < len(prompt.tokens)
            }

    @property
    def cancelled(self) -> bool:
        return self.cancel_requested or self.settings.cancel_is_set

    @property
    def unwanted(self) -> bool:
        return self.superseded or self.cancelled or (self.background and self.lineage.is_reset)

    @property
    def sampled(self) -> list[int]:
        return [] if self.prompt is None else self.output.token_ids[:]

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
        prompt, before = self.prompt, self.prompt.token_map
        end = len(prompt.tokens) if before is None else before.base + len(before.logical)
        replying = prompt.marks and (self.sampled or prompt.continued)
        return (
            [*prompt.marks, ("assistant", end - len(prompt.continued))]
            if replying
            else prompt.marks
        )

    def keep(self, token_map: TokenMap, indices: list[int]) -> None:
        """Go on with only these of the tokens."""
        self.account.keep(indices, len(self.tokens))
        self.prompt_length = bisect_left(indices, self.prompt_length)
        self.checkpoints = {bisect_left(indices, stop) for stop in self.checkpoints}
        self.tokens = list(token_map.tokens)
        self.drops.token_map, self.drops.sampled_in_map = token_map, len(self.sampled)

    @property
    def until_boundary(self) -> int:
        """How many tokens the next step may take."""
        computed = self.computed
        checkpoints = [*self.checkpoints, *self.media.edges()]
        return (
            min(len(self.tokens), self.context, *(s for s in checkpoints if s > computed))
            - computed
        )

    def checkpoint_near(self, position: int) -> int | None:
        """Have a checkpoint taken at `position`, or just before, because prompts part there."""
        if self.prompt is None or self.prompt.checkpoints is None:
            return None
        position = whole(self.tokens, min(position, self.prompt_length - 1))
        planned = max((s for s in self.checkpoints if self.computed < s <= position), default=None)
        if position - (planned or self.computed) < _CHECKPOINT_GAP:
            return planned
        self.checkpoints.add(position)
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

    def note_computed(self, start: int, count: int) -> None:
        """Record that `count` tokens were computed after `start` others, for `Result.usage`."""
        self.account.compute(start, min(start + count, self.prompt_length))
