"""The one handle for anything that is being generated."""

import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from numbers import Integral
from typing import Any, Generic, Literal, Self, TypeVar, overload

from llamakv.api.tool_loop.loop import ToolLoop
from llamakv.core.errors import InvalidRequestError
from llamakv.core.events import (
    Done,
    Event,
    Partial,
    Sentence,
    Text,
    ToolCall,
    ToolCallDelta,
    ToolResult,
)
from llamakv.core.results import Parsed, Result
from llamakv.core.waiting import raise_if_cancelled, result_of, wait
from llamakv.output.partial import Partials
from llamakv.output.sentences import Sentences

T = TypeVar("T")


class Reply(Generic[Parsed]):
    """A request that is queued, running or done.

    Await it for the whole `Result`, or iterate it for text. It is cancelled by `cancel()`, by
    leaving `async with reply`, by cancelling a task that waits on it, and by dropping it.
    """

    def __init__(
        self, tool_loop: ToolLoop, on_truncate: Callable[[int], None] | None = None
    ) -> None:
        self._tool_loop = tool_loop
        self._feed = tool_loop.feed
        self._on_truncate = on_truncate

    @property
    def id(self) -> str:
        """A name for it, which `stats().requests` uses too."""
        return self._feed.id

    @property
    def token_ids(self) -> list[int]:
        """The tokens sampled so far."""
        return [
            token for generation in self._tool_loop.generations[:] for token in generation.sampled
        ]

    @property
    def token_count(self) -> int:
        """How many tokens have been sampled so far."""
        return len(self.token_ids)

    def cancel(self) -> None:
        """Stop, with any tools that run, from any thread. The result holds what was generated."""
        self._tool_loop.cancel()

    def truncate(self, characters: int) -> None:
        """Cancel, and leave only the first characters of the text in the conversation's history.

        It may be called from any thread, at any time, also after the reply has finished.

        Args:
            characters: How many characters were heard.

        Raises:
            InvalidRequestError: The count is not a whole number from 0 up.
        """
        if not isinstance(characters, Integral) or characters < 0:
            raise InvalidRequestError(f"truncate() got {characters!r}. Pass a count, from 0 up.")
        self.cancel()
        if self._on_truncate is not None:
            self._on_truncate(int(characters))

    async def result(self) -> Result[Parsed]:
        """The whole result, however much has been iterated. `await reply` is the same.

        Iterating the reply raises the same errors.

        Raises:
            InvalidRequestError: The prompt or a constraint is not valid.
            ContextOverflowError: The prompt does not fit.
            OutputError: Constrained output was cut off, or does not fit its schema.
            RequestTimeoutError: It did not end within its `timeout`.
            WorkerError: Generation failed.
            ModelError: The model's file has changed.
            EngineClosedError: The engine closed first.
        """
        reader = object()
        self._move(reader, math.inf)
        try:
            result = await result_of(self._feed.outcome)
        except BaseException:
            self.cancel()
            raise
        if not self._tool_loop.cancel_requested:
            self._feed.deliver(len(result.text))
        return result

    def sentences(
        self, *, first_clause: bool = False, language: str = "en"
    ) -> AsyncIterator[Sentence]:
        """Each sentence as soon as it is complete, and nothing more after a cancel.

        Args:
            first_clause: Whether the first may end at a comma, so that speech can start sooner.
            language: The code of the language whose rules find the ends of sentences.
        """
        return _Sentences(self, Sentences(str(language), first_clause=first_clause))

    @overload
    def events(
        self, *, partials: bool = True, deltas: Literal[False] = False
    ) -> AsyncIterator[Event]: ...

    @overload
    def events(
        self, *, partials: bool = True, deltas: bool
    ) -> AsyncIterator[Event | ToolCallDelta]: ...

    def events(
        self, *, partials: bool = True, deltas: bool = False
    ) -> AsyncIterator[Event | ToolCallDelta]:
        """Every event from the beginning, and `Done` last.

        Args:
            partials: Whether a reply with a `schema` also gives `Partial` events.
            deltas: Whether calls also give `ToolCallDelta` events while they are written.
        """
        typed = partials and self._tool_loop.settings.schema is not None
        with_partials = _WithPartials()

        def select(event: Event | ToolCallDelta) -> Sequence[Event | ToolCallDelta]:
            if isinstance(event, ToolCallDelta):
                return [event] if deltas else []
            return with_partials(event) if typed else [event]

        return _Reader(self, select)

    def partials(self) -> AsyncIterator[Any]:
        """For `schema`, the plain JSON value each time that it has grown.

        Raises:
            InvalidRequestError: The request has no `schema`.
        """
        if self._tool_loop.settings.schema is None:
            raise InvalidRequestError("partials() needs typed output. Pass schema=.")
        select = _WithPartials()
        return _Reader(
            self, lambda event: [e.value for e in select(event) if isinstance(e, Partial)]
        )

    def __aiter__(self) -> AsyncIterator[str]:
        """The text from the beginning, in pieces of whole characters."""
        return _Reader(
            self, lambda event: (event.text,) if isinstance(event, Text) and event.text else ()
        )

    def __await__(self) -> Generator[Any, None, Result[Parsed]]:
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
        if (
            self._tool_loop.settings.max_tokens != 0
        ):  # A prefill is of use even if nobody waits for it.
            self.cancel()

    def __repr__(self) -> str:
        return f"<Reply {self.id}: await it for the result, or iterate it for text>"

    def _move(self, reader: object, position: float | None) -> None:
        """Record how far a reader has come, or with None that it has gone."""
        if position is None:
            self._feed.cursors.pop(reader, None)
        else:
            self._feed.cursors[reader] = position
        for generation in self._tool_loop.generations[-1:]:
            if generation.feed.may_resume():
                generation.resume()


class _Reader(Generic[T]):
    """A reader of a reply's events. Not a generator, so that it needs no closing."""

    def __init__(
        self, reply: Reply[Any], select: Callable[[Event | ToolCallDelta], Sequence[T]]
    ) -> None:
        self._reply = reply
        self._select = select
        self._position = self._characters = 0
        self._ready: deque[T] = deque()
        self._reader = object()
        reply._move(self._reader, 0)
        reply._feed.deliver(0)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            await raise_if_cancelled()
            while not (self._ready or self._is_over()) and await self._read():
                pass
        except BaseException:
            self._reply.cancel()
            raise
        if not self._ready or self._is_over():
            raise StopAsyncIteration
        self._reply._feed.deliver(self._heard(self._ready[0]))
        return self._ready.popleft()

    def _is_over(self) -> bool:
        return False

    def _heard(self, item: T) -> int:
        """How much of the text the reader has, with this item."""
        return self._characters

    async def _read(self) -> bool:
        """Take the next event. False at the end."""
        feed = self._reply._feed
        while True:
            ended = feed.outcome.done()
            if self._position < len(feed.events):
                self._ready += self._select(event := feed.events[self._position])
                self._characters += len(event.text) if isinstance(event, Text) else 0
                self._position += 1
                self._reply._move(self._reader, self._position)
                return True
            if ended:
                feed.outcome.result()
                return False
            await wait(lambda wake: feed.call_when_past(self._position, wake))

    def __del__(self) -> None:
        self._reply._move(self._reader, None)


class _Sentences(_Reader[Sentence]):
    """A reader that gives whole sentences, and nothing after a cancel."""

    def __init__(self, reply: Reply[Any], splitter: Sentences) -> None:
        def split(event: Event | ToolCallDelta) -> list[Sentence]:
            if isinstance(event, Text):
                return splitter.push(event.text)
            # "Let me look that up." is spoken while the tool runs.
            return splitter.flush() if isinstance(event, ToolCallDelta | ToolCall | Done) else []

        super().__init__(reply, split)

    def _is_over(self) -> bool:
        if cancelled := self._reply._tool_loop.cancelled:
            self._reply.cancel()  # So that it stays so, when a cancel_event is cleared.
        return cancelled

    def _heard(self, item: Sentence) -> int:
        return item.end


class _WithPartials:
    """Adds `Partial` events. The reader parses them, so that the worker need not."""

    def __init__(self) -> None:
        self._partials = Partials()

    def __call__(self, event: Event | ToolCallDelta) -> list[Event | ToolCallDelta]:
        if isinstance(event, ToolResult):
            self._partials = Partials()
        elif isinstance(event, Text) and (partial := self._partials.push(event.text)):
            return [event, partial]
        elif isinstance(event, Done) and (partial := self._partials.push("", last=True)):
            return [partial, event]
        return [event]
