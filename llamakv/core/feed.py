"""Carry one request's events from the worker to any number of readers on other threads."""

import contextlib
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from llamakv.core.events import Done, Event, Reasoning, Text, ToolCall, ToolCallDelta
from llamakv.core.results import Result
from llamakv.core.threads import SharedFuture

MAX_LAG = 256
"""How many events every reader may fall behind before generation pauses."""
_BETWEEN_ROUNDS = "\n\n"


class Feed:
    """A reply's events, in a list that only grows, and how it ended.

    It takes no lock, so a finalizer may use it. Each round of a reply has a feed of its own, which
    adds to the list of the `whole` reply's.
    """

    def __init__(self, whole: "Feed | None" = None) -> None:
        self.id: str = whole.id if whole else f"req-{os.urandom(12).hex()}"
        self.events: list[Event | ToolCallDelta] = whole.events if whole else []
        self.start = len(self.events)
        self._is_round = whole is not None
        self._end: int | None = None
        self._earlier = {type(e) for e in self.events if isinstance(e, Text | Reasoning) and e.text}
        self.accepted: Future[None] = SharedFuture()
        """Set once the prompt has passed its checks, or the request has ended."""
        self.outcome: Future[Result] = SharedFuture()
        self.cursors: dict[object, float] = whole.cursors if whole else {}
        """How far each reader has come. One that waits for the result never lags."""
        self.delivered: int | None = None
        """The most characters that a reader has been handed. None if nobody has read."""
        self._paused = False
        self._waiters: deque[Callable[[], None]] = whole._waiters if whole else deque()

    def add(self, event: Text | Reasoning | ToolCall | ToolCallDelta) -> None:
        if type(event) in self._earlier and isinstance(event, Text | Reasoning) and event.text:
            self._earlier.remove(type(event))
            self.events.append(type(event)(_BETWEEN_ROUNDS))
        self.events.append(event)

    def text(self, kind: type[Text | Reasoning] = Text) -> str:
        """For a round, with what sets it apart from the one before."""
        return "".join(e.text for e in self.events[self.start : self._end] if isinstance(e, kind))

    def calls(self) -> list[ToolCall]:
        return [e for e in self.events[self.start : self._end] if isinstance(e, ToolCall)]

    def message(self, characters: int | None = None) -> dict[str, Any]:
        """A round as an assistant's message, with only the first `characters` of its text."""
        texts = self.text()[:characters], self.text(Reasoning)
        content, reasoning = (text.lstrip() if self.start else text for text in texts)
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls := self.calls():
            message["tool_calls"] = [call.to_openai() for call in calls]
        return message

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
        with contextlib.suppress(IndexError):  # Another thread has woken them.
            for _ in range(len(self._waiters)):
                self._waiters.popleft()()

    def accept(self) -> None:
        with contextlib.suppress(InvalidStateError):
            self.accepted.set_result(None)

    def finish(self, result: Result) -> None:
        if self._is_round:
            self._end = len(self.events)
        else:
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
