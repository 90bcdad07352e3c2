"""The way into the worker's queue: bounded, in call order, with prompts tokenized on the way."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from llamakv.errors import BusyError, InvalidRequestError, LlamaKVError
from llamakv.output.compiler import PLAIN, Grammars
from llamakv.prompt.builder import Prompt
from llamakv.prompt.media.items import checking
from llamakv.reply_format import ReplyFormat
from llamakv.stats import RequestStats
from llamakv.worker.commands import Call, Chat, Command, Reset
from llamakv.worker.generation import Generation
from llamakv.worker.lane import Lane
from llamakv.worker.request import Request
from llamakv.worker.session import Session

# Resets and calls have a bound of their own, so that they get through to a full engine.
_MAX_CONTROL = 1024
# Background requests only save time, so one too many is dropped.
_MAX_BACKGROUND = 256
_MEDIA_THREADS = 4


class _Stop(Exception):
    """Unwinds a prompt that has come to its media."""


class Intake:
    """Every method may be called from any thread."""

    def __init__(self, session: Session, max_queue: int, send: Callable[[Command], None]) -> None:
        self._session, self._max_queue, self._send = session, max_queue, send
        self._lock = threading.RLock()
        self._requests: dict[Request, None] = {}
        self._control: set[Future[Any]] = set()
        self._in_order = Lane("llamakv-prompts")
        self._compiling = Lane("llamakv-grammars")
        self._resets_compiling = 0
        self._aside = Lane("llamakv-tokenizer")
        self._media = Lane("llamakv-media", _MEDIA_THREADS)
        self._overtaken: dict[Request, bool] = {}
        """The requests whose media are being read, and whether a reset has passed them."""
        self._refusal: Callable[[], LlamaKVError] | None = None

    def submit(self, request: Request, build: Callable[[], Prompt]) -> None:
        parallel = self._session.loaded.parallel
        with self._lock:
            self._check_open()
            bound = parallel + self._max_queue
            if request.background:
                if self._unfinished(background=True) >= _MAX_BACKGROUND:
                    return
            elif (
                len(self._requests) >= bound
                and not request.feed.start  # A tool loop keeps the place that it was given.
                and self._unfinished(background=False) >= bound
            ):
                raise BusyError(
                    f"The queue is full, with parallel={parallel} and max_queue={self._max_queue}. "
                    "Try again later, read or cancel paused replies, or raise max_queue."
                )
            self._requests[request] = None
            request.feed.outcome.add_done_callback(lambda _: self._requests.pop(request))
            slow = request.settings.constrained or request.settings.tools
            if self._resets_compiling or (slow and request.samples):
                self._compiling.put(lambda: self._compile(request, build))
            else:
                self._in_order.put(lambda: self._prepare(request, build, None))

    def control(self, command: Reset | Call) -> None:
        """Queue a command behind the requests that were submitted before it."""

        def pass_on() -> None:
            if isinstance(command, Reset):
                self._session.prompts.replies.forget(command.scope)
                with self._lock:
                    self._overtaken |= {r: True for r in self._overtaken if command.covers(r)}
            self._send(command)

        def after_compiling() -> None:
            with self._lock:
                self._in_order.put(pass_on)
                self._resets_compiling -= 1

        with self._lock:
            self._check_open()
            if len(self._control) >= _MAX_CONTROL:
                raise BusyError(f"{_MAX_CONTROL} resets and calls are waiting. Await those first.")
            if isinstance(command, Reset):
                command.done.add_done_callback(lambda _: self._session.forget_media(command.scope))
            self._control.add(command.done)
            command.done.add_done_callback(self._control.discard)
            if isinstance(command, Call):
                self._in_order.put(pass_on)
                return
            # It must follow the requests that are being compiled, and later ones must follow it.
            self._resets_compiling += 1
            self._compiling.put(after_compiling)

    def aside(self, call: Call) -> None:
        """Run a call that needs the vocabulary, without holding up any request."""
        with self._lock:
            self._check_open()
            self._aside.put(
                lambda: _fail(call.done, self._refusal()) if self._refusal else call.run()
            )

    def requests(self) -> tuple[RequestStats, ...]:
        return tuple(r.stats() for r in list(self._requests) if not r.feed.outcome.done())

    def close(self, refusal: Callable[[], LlamaKVError]) -> None:
        """Fail everything unfinished and refuse the rest. Returns when the model is unused."""
        with self._lock:
            self._refusal = refusal
        self._compiling.close()
        self._in_order.close()
        self._media.close()
        for request in list(self._requests):
            request.feed.fail(refusal())
        for done in list(self._control):
            _fail(done, refusal())
        self._aside.close()

    def _check_open(self) -> None:
        if self._refusal is not None:
            raise self._refusal()

    def _unfinished(self, *, background: bool) -> int:
        alike = (request for request in list(self._requests) if request.background == background)
        return sum(not (r.unwanted or r.feed.outcome.done()) for r in alike)

    def _form(self, request: Request) -> ReplyFormat:
        return self._session.prompts.reply_format if request.chat else PLAIN

    def _compile(self, request: Request, build: Callable[[], Prompt]) -> None:
        try:
            self._check_open()
            grammars = None if request.unwanted else self._grammars(request)
        except Exception as error:
            request.feed.fail(error)
            return
        with self._lock:
            self._in_order.put(lambda: self._prepare(request, build, grammars))

    def _grammars(self, request: Request) -> Grammars | None:
        settings, form = request.settings, self._form(request)
        limited = form.reasoning and (
            settings.thinking is False or settings.thinking_budget is not None
        )
        if request.samples and (settings.constrained or settings.tools or limited):
            return self._session.compiler.grammars(form, settings)
        return None

    def _prepare(
        self, request: Request, build: Callable[[], Prompt], grammars: Grammars | None
    ) -> None:
        loaded, is_aside = self._session.loaded, request in self._overtaken

        def check() -> None:
            self._check_open()
            if request.unwanted or not is_aside:
                raise _Stop

        try:
            self._check_open()
            if request.unwanted:
                request.finish("cancelled")
                return
            request.batch_key, request.adapter = self._session.adapters.choose(
                request.settings.adapter
            )
            with checking(check):
                prompt, vocabulary = build(), loaded.model.vocabulary
            settings = request.settings
            context = self._session.prompts.context(settings)
            room = context - len(prompt.tokens)
            if settings.overflow is not None and not prompt.spans:
                room = settings.max_tokens or loaded.limit
            if prompt.section == "text" and settings.constrained and request.samples:
                raise InvalidRequestError("A constraint cannot begin in mid-reply. Ask anew.")
            generation = Generation(
                settings,
                vocabulary,
                request.feed,
                room=room,
                strip=request.chat,
                started=bool(prompt.continued),
                form=self._form(request),
                markers=self._session.compiler.markers,
                section=prompt.section,
                grammars=grammars or self._grammars(request),
            )
            request.prepare(prompt, generation, context)
        except _Stop:
            if is_aside:
                request.finish("cancelled")
            else:
                with self._lock:
                    self._overtaken[request] = False
                    self._media.put(lambda: self._prepare_aside(request, build, grammars))
            return
        except Exception as error:
            request.feed.fail(error)
            return
        with self._lock:
            if self._overtaken.get(request):  # It came before the reset, so it must keep nothing.
                request.settings = replace(request.settings, cache=False)
                request.prompt = replace(prompt, remember=None)
            self._send(Chat(request))
        self._session.stepper.interrupt_for(request)
        request.feed.accept()

    def _prepare_aside(
        self, request: Request, build: Callable[[], Prompt], grammars: Grammars | None
    ) -> None:
        """Media can take seconds to read, so such a prompt starts over, out of the others' way."""
        self._prepare(request, build, grammars)
        with self._lock:
            if self._overtaken.pop(request):
                self._session.forget_media(request.settings.cache_salt)


def _fail(done: Future[Any], error: LlamaKVError) -> None:
    if not done.done() and done.set_running_or_notify_cancel():
        done.set_exception(error)
