"""Follow the cores that are really free.

ggml's threads wait for each other after every node, so one that shares its core holds up the rest,
and fewer threads are then faster. When the system keeps preempting this process, a smaller count
gets a short trial. While the count is below the most, so does a larger one: now and then, and as
soon as a core is idle. A passing chore can make the smaller count win, so the larger one returns on
a tie if nothing preempts it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from llamakv.host import CoreUse

_WINDOW_SECONDS = 0.1
_DISTURBED, _CROWDED = 100, 200
"""Preemptions a second. A quiet machine's chores can pass the first, so that needs another sign."""
_MISSING_CORES, _IDLE_CORES = 0.25, 0.7
_SLOWDOWN = 1.6
"""A step that is suddenly so much slower cuts the wait for the next trial short."""
_MARGIN = 0.95
_MOST_LOSS_SECONDS = 0.02
_FIRST_WAIT_SECONDS = 2.0
_MOST_DOUBLINGS = 3
_WIDE = 32


@dataclass(slots=True)
class _Window:
    """Steps that ran on one number of threads."""

    seconds: float = 0.0
    core_seconds: float = 0.0
    rested: float = 0.0
    idle_before: float = 0.0
    preemptions: int = 0
    expected: float = 0.0
    """What the same steps would have taken on the count that is on trial against."""
    token_seconds: dict[int, float] = field(default_factory=dict)
    """By width. All wide steps count as one width."""


class ThreadCount:
    """The number of threads for the next step, from one to `most`."""

    def __init__(
        self, most: int, apply: Callable[[int], None], idle_seconds: Callable[[], float]
    ) -> None:
        self.current = self._settled = self._most = most
        self._apply = apply
        self._idle_seconds = idle_seconds
        self._window = _Window()
        self._known: dict[int, float] = {}
        """A token's latest seconds on the settled count, by width."""
        self._failures = 0
        self._wait = 0.0
        self._useless_idle = 0.0
        """Idle CPUs that a trial could not use, like busy cores' other threads."""

    def prepare(self, tokens: int, paused: float) -> None:
        """Before a step. A trial of fewer threads ends if it has nothing recent to compare with."""
        is_comparable = min(tokens, _WIDE) in self._known and paused < _FIRST_WAIT_SECONDS
        if self.current < self._settled and not is_comparable:
            self._start(self._settled)

    def rest(self, seconds: float) -> None:
        """Of the time between two decode calls, in which the host may have become free."""
        if self._settled < self._most:
            self._wait -= seconds
            self._window.rested += seconds

    def learn(
        self, tokens: int, seconds: float, used: CoreUse, steps: int = 1, *, has_rival: bool = False
    ) -> None:
        """Of a decode call: the tokens in each of its steps, and what all of them took.

        If the process `has_rival`, a busy thread of its own, preemptions are no passing chore.
        """
        if self._most == 1:
            return
        window, width = self._window, min(tokens, _WIDE)
        window.preemptions += used.preemptions
        if self.current != self._settled:
            self._try(width, tokens * steps, seconds)
            return
        cost = seconds / (tokens * steps)
        window.token_seconds[width] = (window.token_seconds.get(width, cost) + cost) / 2
        window.seconds += seconds
        window.core_seconds += used.seconds
        may_drop = has_rival and self._wait <= 0 and self._settled > 1
        is_sure = may_drop and 0 < _CROWDED * window.seconds < window.preemptions
        if window.seconds >= _WINDOW_SECONDS or is_sure:
            rate = window.preemptions / window.seconds
            slowed = rate > _DISTURBED and cost > _SLOWDOWN * self._known.get(width, cost)
            starved = window.core_seconds < (self.current - _MISSING_CORES) * window.seconds
            crowded = slowed or rate > (_DISTURBED if starved else _CROWDED)
            self._wait = 0.0 if slowed else self._wait - window.seconds
            self._known.pop(_WIDE, None)  # Its cost follows the depth, and so is soon out of date.
            self._known |= window.token_seconds
            if slowed:  # A trial must beat the steps as they are now, not as they were.
                self._known[width] = cost
            if not crowded and (idle := self._idle_cpus()) > self._useless_idle + _IDLE_CORES:
                self._useless_idle, self._wait = idle, 0.0
            self._start(self._next_trial(crowded) if self._wait <= 0 else self._settled)

    def _idle_cpus(self) -> float:
        """Over the window, besides those that our own threads left in its pauses."""
        if self.current == self._most:
            return 0.0
        window = self._window
        idle = self._idle_seconds() - window.idle_before - self.current * window.rested
        return idle / (window.seconds + window.rested)

    def _next_trial(self, crowded: bool) -> int:
        if crowded and self._settled > 1:
            # One fewer may still be too many, so each failure doubles the stride, up to a half.
            return self._settled - (1 << self._failures % (self._settled // 2).bit_length())
        return min(self._settled + 1, self._most)

    def _try(self, width: int, tokens: int, seconds: float) -> None:
        window = self._window
        if width not in self._known:  # The work has changed, so there is nothing to compare.
            self._wait, self._useless_idle = _FIRST_WAIT_SECONDS, 0.0
            self._start(self._settled)
            return
        window.seconds += seconds
        window.expected += tokens * self._known[width]
        losing = window.seconds > window.expected + _MOST_LOSS_SECONDS
        if window.seconds < _WINDOW_SECONDS and not losing:
            return
        is_free = self.current > self._settled and window.preemptions < _DISTURBED * window.seconds
        if window.seconds < (1 / _MARGIN if is_free else _MARGIN) * window.expected:
            # More threads may do better yet. Fewer have just fixed the trouble.
            self._wait = 0.0 if self.current > self._settled else _FIRST_WAIT_SECONDS
            self._settled, self._known = self.current, {}
            self._failures, self._useless_idle = 0, 0.0
        else:
            self._wait = _FIRST_WAIT_SECONDS * (1 << min(self._failures, _MOST_DOUBLINGS))
            self._failures += 1
        self._start(self._settled)

    def _start(self, count: int) -> None:
        if count != self.current:
            self._apply(count)
            self.current = count
        self._window = _Window(idle_before=self._idle_seconds() if count < self._most else 0.0)
