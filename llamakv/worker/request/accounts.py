"""Where a request's prompt tokens came from, and the engine's totals."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from llamakv.core.results import Usage


@dataclass(slots=True)
class Account:
    """Where one request's prompt tokens came from."""

    reached: int = 0
    """How far the prompt has been in the pool."""
    paid: int = 0
    """How many of those were computed for this request."""
    dropped: int = 0
    restored: Counter[str] = field(default_factory=Counter)
    nearest: tuple[int, list[int]] = field(default_factory=lambda: (0, []))
    """Where the prompt leaves the nearest cached one, and how that goes on."""

    @property
    def cached(self) -> int:
        return max(0, self.reached - self.paid)

    def compute(self, start: int, end: int) -> None:
        self.paid += max(0, end - start)
        self.reached = max(self.reached, end)

    def restore(self, tier: str, end: int) -> None:
        self.restored[tier] += max(0, end - self.reached)
        self.reached = max(self.reached, end)

    def keep(self, indices: list[int], of: int) -> None:
        reached = bisect_left(indices, self.reached)
        self.paid -= self.reached - reached  # What was served from the cache still counts.
        self.reached = reached
        self.dropped += of - len(indices)

    def served(self) -> Counter[str]:
        """The cached tokens, by the tier that they came from."""
        served = Counter[str]()
        rest = self.cached
        for tier, count in (*self.restored.items(), ("pool", rest)):
            served[tier] = min(count, rest)
            rest -= served[tier]
        return +served


@dataclass(slots=True)
class Totals:
    """The sums over an engine's finished requests."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    hits: Counter[str] = field(default_factory=Counter)
    saved: Counter[str] = field(default_factory=Counter)

    def add(self, usage: Usage, served: Counter[str]) -> None:
        self.prompt_tokens += usage.prompt_tokens
        self.cached_tokens += usage.cached_tokens
        self.completion_tokens += usage.completion_tokens
        self.hits.update(served.keys())
        self.saved.update(served)
