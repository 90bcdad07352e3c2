"""Put the chosen passages in the order whose start is cached furthest.

KV depends on all the tokens before it, so a passage is reused only after the same passages.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_MOST_LOOKUPS = 64
"""Each renders a prompt. Five passages seldom need 20."""


def cached_first(ranked: Sequence[T], cached: Callable[[list[T]], int]) -> list[T]:
    """The longest cached run of the passages, and then the others by rank.

    `cached` gives the tokens of a prompt up to the end of a run, or 0 unless all are cached.
    """
    lookups = 0

    def longest(run: list[int], tokens: int) -> tuple[int, list[int]]:
        nonlocal lookups
        best = (tokens, run)
        for trial in ([*run, n] for n in range(len(ranked)) if n not in run):
            if len(best[1]) == len(ranked) or (lookups := lookups + 1) > _MOST_LOOKUPS:
                break
            if found := cached([ranked[n] for n in trial]):
                best = max(best, longest(trial, found), key=lambda pair: pair[0])
        return best

    _, first = longest([], 0)
    return [ranked[n] for n in (*first, *(n for n in range(len(ranked)) if n not in first))]
