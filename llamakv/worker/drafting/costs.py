"""What a generating step costs on this machine, with and without draft tokens."""

import math
from collections import defaultdict, deque

from llamakv.worker.loading.pace import Pace

# Until a size has been tried: the share of a plain step that a change of the graph's shape adds,
# and that each draft token adds. It errs low, so that sizes get tried.
_RESHAPE = 0.1
_PER_TOKEN = 0.06
_SAMPLES = 5
_FORGET_AFTER_STEPS = 2048


class StepCosts:
    """Recent step times by draft size, apart for each number of requests and depth of context."""

    def __init__(self) -> None:
        self._tables: dict[tuple[int, int], dict[int, deque[float]]] = defaultdict(
            lambda: defaultdict(lambda: deque(maxlen=_SAMPLES))
        )
        self._times = self._tables[1, 0]
        self._requests = 1
        self._steps = 0
        self._per_token = _PER_TOKEN

    def seed(self, pace: Pace | None) -> None:
        """On a GPU a token adds far less, and drafts that would pay must get their try."""
        if pace is not None and pace.step_seconds > 0:
            self._per_token = min(_PER_TOKEN, pace.token_seconds / pace.step_seconds)

    def select(self, requests: int, depth: int) -> None:
        """Name the kind of step that the next calls are about."""
        self._steps += 1
        if self._steps % _FORGET_AFTER_STEPS == 0:  # A size that once looked slow gets a new try.
            self._tables.clear()
        self._requests = requests
        self._times = self._tables[requests, (depth // 512).bit_length()]

    def learn(self, drafted: int, seconds: float) -> None:
        self._times[drafted].append(seconds)

    def table(self) -> dict[int, float]:
        """The typical time of each draft size that has run twice: a first run is often slow."""
        return {n: sorted(t)[(len(t) - 1) // 2] for n, t in self._times.items() if len(t) > 1}

    def estimate(self, table: dict[int, float], drafted: float) -> float:
        """Seconds for any size, from a table that has the plain step."""
        plain = table[0]
        known = {n: max(plain, seconds) for n, seconds in table.items()} | {
            0: plain * (1 + _RESHAPE)
        }
        below = max(size for size in known if size <= drafted)
        if (above := min((size for size in known if size > drafted), default=None)) is not None:
            slope = (known[above] - known[below]) / (above - below)
        else:
            so_far = (known[below] - known[0]) / below / 2 if below else 0
            slope = max(so_far, plain * self._per_token / math.sqrt(self._requests))
        return known[below] + (drafted - below) * slope
