"""The way into the worker's queue: bounded and fair, with prompts tokenized on the way."""

import enum
import functools
import threading
from bisect import bisect
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from weakref import WeakKeyDictionary

from llamakv.core.errors import BusyError, DisplacedError, InvalidRequestError, LlamaKVError
from llamakv.core.feed import Feed
from llamakv.core.lanes import Lanes
from llamakv.core.stats import RequestStats
from llamakv.core.threads import Executor, fail
from llamakv.prompt.length import listening
from llamakv.prompt.media.items import checking
from llamakv.worker.commands import Call, Chat, Command, Reset
from llamakv.worker.preparation import compiles, prepare
from llamakv.worker.request import report
from llamakv.worker.request.spec import Lineage, RequestSpec
from llamakv.worker.request.state import Request, Status
from llamakv.worker.scheduling.arrivals import Arrivals, to_refuse
from llamakv.worker.session import Session

# Resets and calls have a bound of their own, so that they get through to a full engine.
_MAX_CONTROL = 1024
# Background requests only save time, so one too many is dropped.
_MAX_BACKGROUND = 256
_SIDE_THREADS = 4
# Texts from each of these lengths on are tokenized apart from shorter ones. About 30 ms and 0.5 s.
_LONG_CHARACTERS = (1 << 15, 1 << 19)


class _Stage(enum.IntEnum):
    """Where a prompt is prepared. One that turns out slower starts over at a later stage."""

    PLAIN = 0
    GRAMMAR = 1
    LONG = 2
    HUGE = 3
    MEDIA = 4


class _Move(BaseException):
    """Unwinds work that must start over at another stage."""

    def __init__(self, stage: _Stage) -> None:
        self.stage = stage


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
        self._arrivals = Arrivals()
        self._slow = Lanes("llamakv-slow-prompts", _SIDE_THREADS)
        self._slow_calls = Lanes("llamakv-slow-tokenizer", len(_LONG_CHARACTERS))
        self._aside = Executor("llamakv-tokenizer")
        self._blocking = Executor("llamakv-counter")
        self._media = Executor("llamakv-media", _SIDE_THREADS)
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
                "This is an embedding model or a reranker, which generates no text. Call embed() "
                "or rerank(), or open a chat model."
            )
        request = Request(spec, feed, self._outcomes.put)
        with self._lock:
            self._check_open()
            if request.background:
                if len(self._unfinished(background=True)) >= _MAX_BACKGROUND:
                    return request
            elif feed.start == 0:  # A tool loop keeps the place that it was given.
                self._make_room(request)
            try:
                feed.outcome.add_done_callback(lambda _: self._forget(request))
                self._requests[request] = None
                self._arrivals.add(request)
                self._in_order.put(self._take_arrivals)
            except BaseException:  # Such as Ctrl-C. Nobody will hold the request.
                request.cancel()
                self._requests.pop(request, None)
                raise
        return request

    def control(self, command: Reset | Call) -> None:
        """Queue a command behind the requests that were submitted before it."""
        with self._lock:
            self._check_open()
            if len(self._control) >= _MAX_CONTROL:
                raise BusyError(f"{_MAX_CONTROL} resets and calls are waiting. Await those first.")
            if isinstance(command, Reset):
                command.done.add_done_callback(lambda _: self._session.forget(command.scope))
            self._control.add(command.done)
            command.done.add_done_callback(self._control.discard)
            self._arrivals.add(command)
            self._in_order.put(self._take_arrivals)

    def aside(self, call: Call, *, blocks: bool = False, length: int = 0) -> None:
        """Run a call that needs the vocabulary, without holding up any request.

        One that `blocks` its caller's event loop does not wait behind those that do not. Nor does
        a short text wait behind one whose `length` is great, or turns out to be.
        """
        with self._lock:
            self._check_open()
            if blocks:
                self._blocking.put(functools.partial(self._run_aside, call, _Stage.HUGE))
            elif stage := _stage_for(length):
                self._slow_calls.put(stage, functools.partial(self._run_aside, call, stage))
            else:
                self._aside.put(functools.partial(self._run_aside, call, _Stage.PLAIN))

    def requests(self) -> tuple[RequestStats, ...]:
        """The progress of every unfinished request."""
        unfinished = (r for r in list(self._requests) if r.status is not Status.FINISHED)
        return tuple(map(report.progress, unfinished))

    def close(self, refusal: Callable[[], LlamaKVError]) -> None:
        """Fail everything unfinished and refuse the rest. Returns when the model is unused."""
        with self._lock:
            self._refusal = refusal
        self._in_order.close()
        self._slow.close()
        self._media.close()
        for request in list(self._requests):
            if request.status is not Status.FINISHED:
                request.finish(refusal())
        self._outcomes.close()
        for done in list(self._control):
            fail(done, refusal())
        self._aside.close()
        self._slow_calls.close()
        self._blocking.close()

    def _make_room(self, newcomer: Request) -> None:
        """If the queue is full, refuse the newcomer or one that has less right to wait."""
        parallel = self._session.loaded.parallel
        bound = parallel + self._max_queue
        if len(self._requests) < bound:
            return
        if len(unfinished := self._unfinished(background=False)) < bound:
            return
        full = f"The queue is full, with parallel={parallel} and max_queue={self._max_queue}"
        advice = "Try again later, read or cancel paused replies, or raise max_queue."
        if (refused := to_refuse(newcomer, unfinished)) is newcomer:
            raise BusyError(f"{full}. {advice}")
        cause = "this request's place went to a higher priority, or to a user with fewer requests"
        refused.refuse(DisplacedError(f"{full}, and {cause}. {advice}"))

    def _take_arrivals(self) -> None:
        while (arrival := self._arrivals.take()) is not None:
            if isinstance(arrival, Request):
                self._prepare(arrival, _Stage.PLAIN)
                continue
            if isinstance(arrival, Reset):
                with self._lock:
                    for lineage, salt in list(self._salts.items()):
                        lineage.is_reset |= arrival.scope in (..., salt)
                self._session.prompts.replies.forget(arrival.scope)
            self._send(arrival)

    def _run_aside(self, call: Call, stage: _Stage) -> None:
        if call.done.cancelled():
            return
        try:
            self._check_open()
            with listening(functools.partial(_move_if_long, stage)):
                result = call.function()
        except _Move as move:
            self._slow_calls.put(move.stage, functools.partial(self._run_aside, call, move.stage))
        except BaseException as error:  # It is the caller's to handle, whatever it is.
            fail(call.done, error)
        else:
            if call.done.set_running_or_notify_cancel():
                call.done.set_result(result)

    def _check_open(self) -> None:
        if self._refusal is not None:
            raise self._refusal()

    def _unfinished(self, *, background: bool) -> list[Request]:
        alike = (request for request in list(self._requests) if request.background == background)
        return [r for r in alike if not (r.unwanted or r.status is Status.FINISHED)]

    def _prepare(self, request: Request, stage: _Stage) -> None:
        """A grammar, a long text or media can take seconds, so the request then moves on."""

        def before_media() -> None:
            self._check_open()
            if request.unwanted or stage is not _Stage.MEDIA:
                raise _Move(_Stage.MEDIA)

        with self._lock:
            self._salts[request.spec.lineage] = request.settings.cache_salt
        try:
            self._check_open()
            if request.refusal is not None:
                raise request.refusal
            if request.unwanted:
                report.finish(request, "cancelled")
                return
            if (after := request.spec.after) is not None and not after.done():
                again = functools.partial(self._prepare, request, _Stage.PLAIN)
                after.add_done_callback(lambda _: self._in_order.put(again))
                return
            if after is not None:
                after.result()  # Its error is the request's.
            if stage is _Stage.PLAIN and compiles(request):
                raise _Move(_Stage.GRAMMAR)
            with checking(before_media), listening(functools.partial(_move_if_long, stage)):
                prepare(self._session, request)
        except _Move as move:
            again = functools.partial(self._prepare, request, move.stage)
            with self._lock:
                if move.stage is _Stage.MEDIA:
                    self._media.put(again)
                else:
                    self._slow.put((request.key, move.stage), again)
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
        self._requests.pop(request, None)
        if request.spec.lineage.is_reset:
            self._session.forget(request.settings.cache_salt)


def _stage_for(characters: int) -> _Stage:
    return (_Stage.PLAIN, _Stage.LONG, _Stage.HUGE)[bisect(_LONG_CHARACTERS, characters)]


def _move_if_long(stage: _Stage, characters: int) -> None:
    if (needed := _stage_for(characters)) > stage:
        raise _Move(needed)
