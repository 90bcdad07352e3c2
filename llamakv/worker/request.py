"""One request, from the call to its result."""

import os
import time
from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING

from llamakv.cache.tree import PrefixTree, Sequence
from llamakv.events import Text
from llamakv.options import Settings
from llamakv.prompt.builder import Prompt
from llamakv.results import CacheReport, FinishReason, Result, Timings, Usage
from llamakv.stats import RequestState, RequestStats
from llamakv.worker.feed import Feed

if TYPE_CHECKING:  # It would load llama.cpp, and requests are made on the event loop.
    from llamakv.worker.generation import Generation

_EXCERPT = 24


class Request:
    """Made by the caller, given its prompt by the intake, and from then on the worker's."""

    generation: "Generation"

    def __init__(self, settings: Settings, *, chat: bool) -> None:
        self.id = f"req-{os.urandom(12).hex()}"
        self.settings = settings
        self.feed = Feed()
        self.samples = settings.max_tokens != 0
        """False for a prefill."""
        self.cancel_requested = False
        self.batch_key: Hashable = None
        """Requests share a step only if they need the same context-wide settings."""
        self.tokens: list[int] = []
        """The prompt, then everything sampled."""
        self.prompt_length = 0
        self.tree: PrefixTree | None = None
        self.sequence: Sequence | None = None
        self.last_step = 0
        """When it was last in a step, or began to run."""
        self.chat = chat
        self._prompt: Prompt | None = None
        self._reached = self._paid = 0
        self._nearest: tuple[int, list[int]] = (0, [])
        self._called_at = time.perf_counter()
        self._started_at: float | None = None

    def prepare(self, prompt: Prompt, generation: "Generation") -> None:
        self.generation = generation
        self.tokens, self.prompt_length = prompt.tokens, len(prompt.tokens)
        self._prompt = prompt

    @property
    def cancelled(self) -> bool:
        event = self.settings.cancel_event
        return self.cancel_requested or (event is not None and event.is_set())

    @property
    def sampled(self) -> list[int]:
        return [] if self._prompt is None else self.tokens[self.prompt_length :]

    @property
    def computed(self) -> int:
        return 0 if self.sequence is None else len(self.sequence.tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> list[int]:
        """What the cache may serve. Logits are not cached, so sampling needs the last token."""
        return self.tokens[:-1] if self.samples else self.tokens

    def note_lookup(self) -> None:
        """Record the nearest cached prompt, for `Result.cache`."""
        assert self.tree is not None
        self._started_at = self._started_at or time.perf_counter()
        if len(self.tokens) == self.prompt_length:
            for length, other in self.tree.matches(self.tokens):
                if length > self._nearest[0] and other is not self.sequence:
                    self._nearest = (length, other.tokens[length : length + _EXCERPT])

    def note_computed(self, start: int, count: int) -> None:
        """Record that `count` tokens were computed after `start` others, for `Result.usage`."""
        end = min(start + count, self.prompt_length)
        self._paid += max(0, end - start)
        self._reached = max(self._reached, end)

    def stats(self) -> RequestStats:
        sampled = 0 if self._prompt is None else len(self.generation.token_ids)
        state: RequestState = "generating" if sampled else "prefilling"
        if self.sequence is None:
            state = "queued" if self.tree is None else "parked"
        return RequestStats(
            id=self.id, state=state, prompt_tokens=self.prompt_length, completion_tokens=sampled
        )

    def usage(self) -> Usage:
        cached = max(0, self._reached - self._paid)
        return Usage(
            prompt_tokens=self.prompt_length,
            cached_tokens=cached,
            completion_tokens=len(self.sampled),
        )

    def finish(self, reason: FinishReason) -> None:
        prepared = self._prompt is not None
        if prepared:
            self.generation.flush()
        text = "".join(event.text for event in self.feed.events if isinstance(event, Text))
        ids = self.sampled
        if ids and self._prompt is not None and self._prompt.remember is not None:
            self._prompt.remember(text, ids)
        usage = self.usage()
        result = Result(
            text=text,
            finish_reason=reason,
            token_ids=ids,
            messages=[{"role": "assistant", "content": text}] if self.chat and ids else [],
            logprobs=self.generation.logprobs if prepared else None,
            usage=usage,
            timings=self._timings(len(ids)),
            cache=self._cache_report(usage),
        )
        self.feed.finish(result)

    def _timings(self, sampled: int) -> Timings:
        now, called = time.perf_counter(), self._called_at
        first = self.generation.first_token_at if sampled else None
        return Timings(
            queued=(self._started_at or now) - called,
            first_token=None if first is None else first - called,
            total=now - called,
            tokens_per_second=(sampled - 1) / (now - first) if first and sampled > 1 else None,
        )

    def _cache_report(self, usage: Usage) -> CacheReport:
        length, theirs = self._nearest
        report = CacheReport(tier="pool" if usage.cached_tokens else None, matched_tokens=length)
        if not self.settings.explain_cache or self._prompt is None:
            return report
        ours = self.tokens[length : min(length + _EXCERPT, self.prompt_length)]
        prompt_text, cached_text = (
            b"".join(map(self.generation.vocabulary.piece, tokens)).decode(errors="replace")
            for tokens in (ours, theirs)
        )
        return replace(report, prompt_text=prompt_text, cached_text=cached_text)
