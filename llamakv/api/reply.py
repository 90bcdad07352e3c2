"""The one handle for anything that is being generated."""

import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator
from numbers import Integral
from typing import Any, Generic, Self, TypeVar

from llamakv.api.waiting import raise_if_cancelled, result_of, wait
from llamakv.errors import InvalidRequestError
from llamakv.events import Event, Sentence, Text
from llamakv.output.sentences import Sentences
from llamakv.output.spoken import SpokenSentences
from llamakv.results import Result
from llamakv.worker.request import Request
from llamakv.worker.worker import Worker

T = TypeVar("T")


class Reply:
    """A request that is queued, running or done.

    Await it for the whole `Result`, or iterate it for text. It is cancelled by `cancel()`, by
    leaving `async with reply`, by cancelling a task that waits on it, and by dropping it.
    """

    def __init__(
        self,
        request: Request,
        worker: Worker,
        owner: object,
        on_truncate: Callable[[int], None] | None = None,
    ) -> None:
        self._on_truncate = on_truncate
        self._request, self._feed, self._worker = request, request.feed, worker
        # An engine that is dropped closes, so an unfinished request holds on to it.
        held = [owner]
        self._feed.outcome.add_done_callback(lambda _: held.clear())

    @property
    def id(self) -> str:
        return self._request.id

    @property
    def token_ids(self) -> list[int]:
        """The tokens sampled so far."""
        return self._request.sampled

    @property
    def token_count(self) -> int:
        return self._request.stats().completion_tokens

    def cancel(self) -> None:
        """Stop, from any thread. The result then holds what was generated."""
        self._worker.cancel(self._request)

    def truncate(self, characters: int) -> None:
        """Cancel, and leave only the first characters of the text in the conversation's history.

        It may be called from any thread, at any time, also after the reply has finished.
        """
        if not isinstance(characters, Integral) or characters < 0:
            raise InvalidRequestError(f"truncate() got {characters!r}. Pass a count, from 0 up.")
        self.cancel()
        if self._on_truncate is not None:
            self._on_truncate(int(characters))

    async def result(self) -> Result:
        """The whole result, however much has been iterated."""
        reader = object()
        self._move(reader, math.inf)
        try:
            result = await result_of(self._feed.outcome)
        except BaseException:
            self.cancel()
            raise
        if not self._request.cancel_requested:
            self._feed.deliver(len(result.text))
        return result

    def sentences(
        self, *, first_clause: bool = False, language: str = "en"
    ) -> AsyncIterator[Sentence]:
        """Each sentence as soon as it is complete, and nothing more after a cancel.

        Reasoning and tool calls are left out.
        `first_clause` lets the first one end at a comma, so that speech can start sooner.
        """
        return _Sentences(self, Sentences(str(language), first_clause=first_clause))

    def events(self) -> AsyncIterator[Event]:
        """Every event from the beginning: `Text` with its token ids, and `Done` last."""
        return _View(self, lambda event: event)

    def __aiter__(self) -> AsyncIterator[str]:
        """The text from the beginning, in pieces of whole characters."""
        return _View(self, lambda event: event.text or None if isinstance(event, Text) else None)

    def __await__(self) -> Generator[Any, None, Result]:
        return self.result().__await__()

    async def __aenter__(self) -> Self:
        """Raises the request's own errors, such as a prompt that is too long."""
        try:
            await result_of(self._feed.accepted)
        except BaseException:
            self.cancel()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if self._request.samples:  # A prefill is of use even if nobody waits for it.
            self.cancel()

    def __repr__(self) -> str:
        return f"<Reply {self.id}: await it for the result, or iterate it for text>"

    def _move(self, reader: object, position: float | None) -> None:
        """Record how far a reader has come, or with None that it has gone."""
        if position is None:
            self._feed.cursors.pop(reader, None)
        else:
            self._feed.cursors[reader] = position
        if self._feed.may_resume():
            self._worker.resume(self._request)


class _View(Generic[T]):
    """A reader of a reply's events. Not a generator, so that it needs no closing."""

    def __init__(self, reply: Reply, select: Callable[[Event], T | None]) -> None:
        self._reply, self._select = reply, select
        self._position = self._characters = 0
        self._reader = object()
        reply._move(self._reader, 0)
        reply._feed.deliver(0)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            item = await self._next()
        except BaseException:
            self._reply.cancel()
            raise
        if item is None:
            raise StopAsyncIteration
        self._reply._feed.deliver(self._characters)
        return item

    async def _next(self) -> T | None:
        feed = self._reply._feed
        await raise_if_cancelled()
        while True:
            ended = feed.outcome.done()
            if self._position < len(feed.events):
                item = self._select(event := feed.events[self._position])
                self._characters += len(event.text) if isinstance(event, Text) else 0
                self._position += 1
                self._reply._move(self._reader, self._position)
                if item is not None:
                    return item
            elif ended:
                feed.outcome.result()
                return None
            else:
                await wait(lambda wake: feed.call_when_past(self._position, wake))

    def __del__(self) -> None:
        self._reply._move(self._reader, None)


class _Sentences:
    def __init__(self, reply: Reply, splitter: Sentences) -> None:
        self._reply, self._splitter = reply, splitter
        self._events: _View[Event] = _View(reply, lambda event: event)
        self._ready: deque[Sentence] = deque()
        self._spoken: SpokenSentences | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Sentence:
        try:
            await raise_if_cancelled()
            while not (self._ready or self._cancelled()) and (event := await self._events._next()):
                self._ready += self._split(event)
        except BaseException:
            self._reply.cancel()
            raise
        if not self._ready or self._cancelled():
            if not self._cancelled():  # Markup after the last sentence stays in the history.
                self._reply._feed.deliver(self._events._characters)
            raise StopAsyncIteration
        self._reply._feed.deliver(self._ready[0].end)
        return self._ready.popleft()

    def _split(self, event: Event) -> list[Sentence]:
        if self._spoken is None:
            if not isinstance(event, Text):
                return []
            generation = self._reply._request.generation
            hidden = generation.hidden_markers()
            self._spoken = SpokenSentences(self._splitter, generation.opener, hidden)
        return self._spoken.push(event)

    def _cancelled(self) -> bool:
        if cancelled := self._reply._request.cancelled:
            self._reply.cancel()  # So that it stays so, when a cancel_event is cleared.
        return cancelled
