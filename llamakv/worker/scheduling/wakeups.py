"""Decide when the readers of new text are woken."""

from time import perf_counter as _clock

from llamakv.core.feed import Feed

# Waking a reader takes a core from llama.cpp, so steps faster than this share one wake-up.
_BURST_SECONDS = 0.05


class Wakeups:
    """The wake-ups that readers of new text are owed.

    They are sent just before a decode, so that readers take the GIL as it becomes free.
    """

    def __init__(self) -> None:
        self._owed: set[Feed] = set()
        self._due = 0.0

    def owe(self, feed: Feed) -> None:
        """Call before adding to a feed."""
        self._owed.add(feed)
        if len(feed.events) == feed.start:
            self._due = 0.0  # A reply's first text never waits.

    def send_if_due_in(self, seconds: float) -> None:
        if _clock() + seconds > self._due:
            self.send()

    def send(self) -> None:
        for feed in self._owed:
            feed.notify()
        self._owed.clear()
        self._due = _clock() + _BURST_SECONDS
