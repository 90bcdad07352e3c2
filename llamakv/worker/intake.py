"""The way into the worker's queue: bounded, in call order, with prompts tokenized on the way."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from weakref import WeakKeyDictionary

from llamakv.core.errors import BusyError, InvalidRequestError, LlamaKVError
from llamakv.core.feed import Feed
from llamakv.core.stats import RequestStats
from llamakv.core.threads import Executor, fail
from llamakv.prompt.media.items import checking
from llamakv.worker.commands import Call, Chat, Command, Reset
from llamakv.worker.preparation import compiles, prepare
from llamakv.worker.request import report
from llamakv.worker.request.spec import Lineage, RequestSpec
from llamakv.worker.request.state import Request, Status
from llamakv.worker.session import Session

# Resets and calls have a bound of their own, so that they get through to a full engine.
_MAX_CONTROL = 1024
# Background requests only save time, so one too many is dropped.
_MAX_BACKGROUND = 256
_MEDIA_THREADS = 4


class _Move(Exception):
    """Unwinds a request that must be prepared on another executor."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor


class Intake:
    """Prepares requests for the worker, and delivers their outcomes. Any thread may call it."""

    def __init__(self, session: Session, max_queue: int, send: Callable[[Command], None]) -> None:
        self._session = session
        self._max_queue = max_queue
        self._send = send
        self._lock = threading.RLock()
        self._requests: dict[Request, None] = {}
        self._control: set[Future[Any]] = set()
        self._in_order = Executor("llamakv-prompts")
        self._compiling = Executor("llamakv-grammars")
        self._aside = Executor("llamakv-tokenizer")
        self._blocking = Executor("llamakv-counter")
        self._media = Executor("llamakv-media", _MEDIA_THREADS)
        self._outcomes = Executor("llamakv-outcomes")
        """Ends feeds, so that what waits on them, such as a conversation, runs off the worker."""
        self._outcomes.start()
        self._salts: WeakKeyDictionary[Lineage, str | None] = WeakKeyDictionary()
        """Of the calls that are ahead of the next reset."""
        self._refusal: Callable[[], LlamaKVError] | None = None

    def submit(self, spec: RequestSpec, feed: Feed) -> Request:
        """Make a request, and queue it to be prepared. One warming too many is never run."""
        if not self._session.loaded.model.generates:
            raise InvalidRequestError(
                "This is an embedding model, which generates no text. Call embed(), or open a chat "
                "model."
            )
        request = Request(spec, feed, self._outcomes.put)
        parallel = self._session.loaded.parallel
        with self._lock:
            self._check_open()
            bound = parallel + self._max_queue
            first_round = feed.start == 0
            if request.background:
                if self._unfinished(background=True) >= _MAX_BACKGROUND:
                    return request
            elif (
                len(self._requests) >= bound
                and first_round  # A tool loop keeps the place that it was given.
                and self._unfinished(background=False) >= bound
            ):
                raise BusyError(
                    f"The queue is full, with parallel={parallel} and max_queue={self._max_queue}. "
                    "Try again later, read or cancel paused replies, or raise max_queue."
                )
            self._requests[request] = None
            feed.outcome.add_done_callback(lambda _: self._forget(request))
            self._in_order.put(functools.partial(self._prepare, request, self._in_order))
        return request

    def control(self, command: Reset | Call) -> None:
        """Queue a command behind the requests that were submitted before it."""

        def pass_on() -> None:
            if isinstance(command, Reset):
                with self._lock:
                    for lineage, salt in list(self._salts.items()):
                        lineage.is_reset |= command.scope in (..., salt)
                self._session.prompts.replies.forget(command.scope)
            self._send(command)

        with self._lock:
            self._check_open()
            if len(self._control) >= _MAX_CONTROL:
                raise BusyError(f"{_MAX_CONTROL} resets and calls are waiting. Await those first.")
            if isinstance(command, Reset):
                command.done.add_done_callback(lambda _: self._session.forget_media(command.scope))
            self._control.add(command.done)
            command.done.add_done_callback(self._control.discard)
            self._in_order.put(pass_on)

    def aside(self, call: Call, *, blocks: bool = False) -> None:
        """Run a call that needs the vocabulary, without holding up any request.

        One that `blocks` its caller's event loop does not wait behind those that do not.
        """
        with self._lock:
            self._check_open()
            executor = self._blocking if blocks else self._aside
            executor.put(functools.partial(self._run_unless_closed, call))

    def requests(self) -> tuple[RequestStats, ...]:
        """The progress of every unfinished request."""
        unfinished = (r for r in list(self._requests) if r.status is not Status.FINISHED)
        return tuple(map(report.progress, unfinished))

    def close(self, refusal: Callable[[], LlamaKVError]) -> None:
        """Fail everything unfinished and refuse the rest. Returns when the model is unused."""
        with self._lock:
            self._refusal = refusal
        self._in_order.close()
        self._compiling.close()
        self._media.close()
        for request in list(self._requests):
            if request.status is not Status.FINISHED:
                request.finish(refusal())
        self._outcomes.close()
        for done in list(self._control):
            fail(done, refusal())
        self._aside.close()
        self._blocking.close()

    def _run_unless_closed(self, call: Call) -> None:
        if self._refusal is None:
            call.run()
        else:
            fail(call.done, self._refusal())

    def _check_open(self) -> None:
        if self._refusal is not None:
            raise self._refusal()

    def _unfinished(self, *, background: bool) -> int:
        alike = (request for request in list(self._requests) if request.background == background)
        return sum(not (r.unwanted or r.status is Status.FINISHED) for r in alike)

    def _prepare(self, request: Request, executor: Executor) -> None:
        """Compiling and reading media can take seconds, so such a request starts over elsewhere."""

        def before_media() -> None:
            self._check_open()
            if request.unwanted or executor is not self._media:
                raise _Move(self._media)

        with self._lock:
            self._salts[request.spec.lineage] = request.settings.cache_salt
        try:
            self._check_open()
            if request.unwanted:
                report.finish(request, "cancelled")
                return
            if (after := request.spec.after) is not None and not after.done():
                again = functools.partial(self._prepare, request, self._in_order)
                after.add_done_callback(lambda _: self._in_order.put(again))
                return
            if after is not None:
                after.result()  # Its error is the request's.
            if executor is self._in_order and compiles(request):
                raise _Move(self._compiling)
            with checking(before_media):
                prepare(self._session, request)
        except _Move as move:
            with self._lock:
                move.executor.put(functools.partial(self._prepare, request, move.executor))
            return
        except Exception as error:
            request.finish(error)
            return
        request.feed.accept()  # First, so that a failure on the worker is never a refusal.
        with self._lock:
            if request.spec.lineage.is_reset:  # The worker will see it after the reset.
                request.stop_caching()
            self._send(Chat(request))
        self._session.stepper.interrupt_for(request)

    def _forget(self, request: Request) -> None:
        del self._requests[request]
        if request.spec.lineage.is_reset:
            self._session.forget_media(request.settings.cache_salt)
