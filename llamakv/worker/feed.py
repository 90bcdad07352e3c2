"""Carry one request's events from the worker to any number of readers on other threads."""

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

from llamakv.events import Done, Event, Text
from llamakv.results import Result

MAX_LAG = 256
"""How many events every reader may fall behind before generation pauses."""


class Feed:
    """An append-only list of events. It takes no lock, so a finalizer may use it."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.accepted: Future[None] = Future()
        """Set once the prompt has passed its checks, or the request has ended."""
        self.outcome: Future[Result] = Future()
        self.cursors: dict[object, float] = {}
        """How far each reader has come. One that waits for the result never lags."""
        self.delivered: int | None = None
        """The most characters that a reader has been handed. None if nobody has read."""
        self._paused = False
        self._waiters: deque[Callable[[], None]] = deque()

    def text(self) -> str:
        return "".join(event.text for event in self.events[:] if isinstance(event, Text))

    def deliver(self, characters: int) -> None:
        self.delivered = max(self.delivered or 0, characters)

    def should_pause(self) -> bool:
        """For the worker. After True, it waits for the readers to resume the request."""
        if len(self.events) <= MAX_LAG or not self._lags(MAX_LAG):
            return False
        self._paused = True
        return self._lags(MAX_LAG)  # Again, for a reader that moved before it could see the flag.

    def may_resume(self) -> bool:
        """For readers, after they move. True once for each pause."""
        if self._paused and not self._lags(MAX_LAG // 2):
            self._paused = False
            return True
        return False

    def call_when_past(self, position: int, wake: Callable[[], None]) -> None:
        """Call `wake`, perhaps twice, once there is an event at `position` or never will be."""
        self._waiters.append(wake)
        if position < len(self.events) or self.outcome.done():
            wake()

    def notify(self) -> None:
        for _ in range(len(self._waiters)):
            self._waiters.popleft()()

    def accept(self) -> None:
        with contextlib.suppress(InvalidStateError):
            self.accepted.set_result(None)

    def finish(self, result: Result) -> None:
        self.events.append(Done(result))
        self.outcome.set_result(result)
        self.accept()
        self.notify()

    def fail(self, error: BaseException) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)
            with contextlib.suppress(InvalidStateError):
                self.accepted.set_exception(error)
            self.notify()

    def _lags(self, events: int) -> bool:
        """Whether there are readers, and all of them are more than `events` behind."""
        cursors = list(self.cursors.values())
        return bool(cursors) and len(self.events) - max(cursors) > events
