"""Many prompts with the same options, of which only a few are in flight at once."""

import functools
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, Self

from llamakv.api.bell import Bell
from llamakv.api.reply import Reply
from llamakv.api.tool_loop.caller import Caller
from llamakv.core.errors import BusyError, DisplacedError, EngineClosedError, InvalidRequestError
from llamakv.core.interrupts import shielded
from llamakv.core.results import Parsed, Result
from llamakv.core.waiting import blocking, raise_if_cancelled

# Behind one slow row, this many may finish before the batch runs empty.
_MOST_AHEAD = 1024
_RETRY_SECONDS = 0.05
_NOTHING: Any = object()


@dataclass(frozen=True, slots=True)
class Row(Generic[Parsed]):
    """One input's outcome: a `result`, or else an `error`."""

    index: int
    """The input's position, from 0."""
    input: Any
    """The input as it was given."""
    result: Result[Parsed] | None = None
    """None if the input failed."""
    error: Exception | None = None
    """None unless the input failed."""


class Rows(Generic[Parsed]):
    """The rows of `Engine.map`, to iterate with `async for`.

    Leaving `async with rows`, or dropping it, cancels the rest.
    """

    def __init__(
        self,
        inputs: Iterable[Any] | AsyncIterable[Any],
        ask: Callable[[Any], Reply],
        width: int,
        *,
        ordered: bool,
    ) -> None:
        self._rows: dict[int, tuple[Any, Reply | Exception]] = {}
        self._taken: deque[Any] = deque()
        self._ask = ask
        self._width = width
        self._ordered = ordered
        self._bell = Bell()
        self._reading: Future[None] | None = None
        if isinstance(inputs, str | bytes | Mapping) or not isinstance(
            inputs, Iterable | AsyncIterable
        ):
            raise InvalidRequestError(
                f"map() got a {type(inputs).__name__}. Pass a list of prompts."
            )
        self._inputs: Iterator[Any] | AsyncIterable[Any] | None
        self._inputs = inputs if isinstance(inputs, AsyncIterable) else iter(inputs)
        self._count = 0
        self._failure: BaseException | None = None

    def cancel(self) -> None:
        """Stop the rows that are running, and read no more inputs."""
        self._inputs, rows, self._rows = None, self._rows, {}
        if self._reading is not None:
            self._reading.cancel()
        for _, reply in list(rows.values()):
            if isinstance(reply, Reply):
                reply.cancel()
        self._taken.clear()
        self._bell.ring()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Row[Parsed]:
        try:
            await raise_if_cancelled()
            while True:
                rings = self._bell.rings
                self._fill()
                if (row := await self._finished()) is not None:
                    return row
                if not (self._rows or self._taken) and self._inputs is None:
                    break
                await self._bell.after(rings)
        except BaseException:
            self.cancel()
            raise
        # The rows before an input that failed are delivered first.
        failure = self._failure
        self._failure = None
        raise failure or StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()

    async def _finished(self) -> Row[Parsed] | None:
        for index, (given, reply) in list(self._rows.items()):
            if _is_over(reply):
                self._rows.pop(index, None)
                try:
                    if isinstance(reply, Exception):
                        raise reply
                    return Row(index, given, await reply)
                except EngineClosedError:
                    raise
                except Exception as error:  # Its traceback would keep this object alive.
                    return Row(index, given, None, error.with_traceback(None))
            if self._ordered:
                break
        return None

    def _fill(self) -> None:
        running = sum(not (_is_over(r) or _was_refused(r)) for _, r in self._rows.values())
        for index, (given, refused) in list(self._rows.items()):
            if _was_refused(refused):
                if (again := self._start(given, running)) is None:
                    return
                self._rows[index] = given, again
                running += 1
        while running < self._width and len(self._rows) < _MOST_AHEAD + self._width:
            if (given := self._next()) is _NOTHING:
                return
            if (reply := self._start(given, running)) is None:
                self._taken.appendleft(given)
                return
            self._rows[self._count] = given, reply
            self._count = self._count + 1
            running = running + 1
            self._bell.ring()  # An async source may go on. After a refusal this would only spin.

    def _start(self, given: Any, running: int) -> Reply | Exception | None:
        """None if the queue is full. The bell rings when it is time to try again."""
        try:
            # The inputs are read on the caller's thread, and so Ctrl-C can arrive here.
            ask = functools.partial(self._ask, given)
            reply = shielded(ask) if blocking.get() else ask()
        except BusyError:
            if not running:
                self._bell.ring_in(_RETRY_SECONDS)
            return None
        except InvalidRequestError as error:
            return error
        reply._tool_loop.feed.outcome.add_done_callback(self._bell.ring)
        return reply

    def _next(self) -> Any:
        inputs, reading = self._inputs, self._reading
        ended = reading is not None and reading.done()
        if self._taken:
            return self._taken.popleft()
        try:
            if not isinstance(inputs, AsyncIterable):
                return _NOTHING if inputs is None else next(inputs)
            if reading is None:  # In a task, so that a slow source holds no finished row back.
                work = _read(inputs, self._taken, self._bell)
                self._reading = Caller().start(lambda: work)
                self._reading.add_done_callback(self._bell.ring)
            elif ended:
                self._inputs = None
                reading.result()
        except Exception as error:
            self._inputs, self._failure = None, None if isinstance(error, StopIteration) else error
        return _NOTHING


def _is_over(reply: Reply | Exception) -> bool:
    if isinstance(reply, Exception):
        return True
    return reply._tool_loop.feed.outcome.done() and not _was_refused(reply)


def _was_refused(reply: Reply | Exception) -> bool:
    """Whether it lost its place in a full queue, and can be sent again."""
    if isinstance(reply, Exception) or not (outcome := reply._tool_loop.feed.outcome).done():
        return False
    return isinstance(outcome.exception(), DisplacedError)


async def _read(inputs: AsyncIterable[Any], taken: deque[Any], bell: Bell) -> None:
    async for given in inputs:
        taken.append(given)
        bell.ring()
        while (rings := bell.rings) and taken:
            await bell.after(rings)
