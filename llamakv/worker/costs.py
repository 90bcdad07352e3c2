"""What a generating step costs on this machine, with and without draft tokens."""

import math
from collections import deque

# Until a size has been tried: the share of a plain step that a change of the graph's shape adds,
# and that each draft token adds. It errs low, so that sizes get tried.
_RESHAPE = 0.1
_PER_TOKEN = 0.06
_SAMPLES = 5
_FORGET_AFTER_STEPS = 2048


class StepCosts:
    """Recent step times by draft size, apart for each number of requests and depth of context."""

    def __init__(self) -> None:
        self._tables: dict[tuple[int, int], dict[int, deque[float]]] = {}
        self._times: dict[int, deque[float]] = {}
        self._requests = 1
        self._steps = 0

    def select(self, requests: int, depth: int) -> None:
        """Name the kind of step that the next calls are about."""
        self._steps += 1
        if self._steps % _FORGET_AFTER_STEPS == 0:  # A size that once looked slow gets a new try.
            self._tables.clear()
        self._requests = requests
        self._times = self._tables.setdefault((requests, (depth // 512).bit_length()), {})

    def learn(self, drafted: int, seconds: float) -> None:
        self._times.setdefault(drafted, deque(maxlen=_SAMPLES)).append(seconds)

    def plain_seconds(self) -> float | None:
        """None until steps with no draft have been timed."""
        return self._typical(0) if len(self._times.get(0, ())) >= 2 else None

    def seconds(self, drafted: int, plain: float) -> float:
        below = max(size for size in self._times if size <= drafted)
        known = max(plain, self._typical(below)) if below else plain * (1 + _RESHAPE)
        return known + (drafted - below) * plain * _PER_TOKEN / math.sqrt(self._requests)

    def _typical(self, drafted: int) -> float:
        times = sorted(self._times[drafted])
        return times[(len(times) - 1) // 2]
