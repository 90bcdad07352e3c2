"""Put the chosen passages in the order whose start is cached furthest.

KV depends on all the tokens before it, so a passage is reused only after the same passages.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def cached_first(ranked: Sequence[T], cached: Callable[[list[T]], int]) -> list[T]:
    """The longest cached run of the passages, and then the others by rank.

    `cached` gives the tokens of a prompt up to the end of a run, or 0 unless all are cached.
    """
    longest = 0
    best: list[int] = []
    runs: list[list[int]] = [[]]
    lookups = 0
    while runs and lookups < 2 * len(ranked) ** 2:
        run = runs.pop()
        longer = []
        for trial in ([*run, n] for n in range(len(ranked)) if n not in run):
            lookups += 1
            if tokens := cached([ranked[n] for n in trial]):
                longer.append(trial)
                if tokens > longest:
                    longest, best = tokens, trial
        runs += reversed(longer)
    return [ranked[n] for n in (*best, *(n for n in range(len(ranked)) if n not in best))]
