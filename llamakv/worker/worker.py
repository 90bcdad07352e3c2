"""The one thread that owns the model and its context."""

import atexit
import contextlib
import functools
import logging
import os
import queue
import threading
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING

from llamakv.core.config import EngineConfig
from llamakv.core.errors import (
    EngineClosedError,
    LlamaKVError,
    ModelChangedError,
    ModelError,
    WorkerError,
)
from llamakv.core.progress import LoadCancelled, LoadMonitor
from llamakv.core.stats import Health
from llamakv.core.threads import WORKER_THREAD_NAME, SharedFuture
from llamakv.worker.commands import Call, Chat, ChatStream, Command, Reset

if TYPE_CHECKING:
    from llamakv.worker.intake import Intake
    from llamakv.worker.request.state import Request
    from llamakv.worker.session import Session

_logger = logging.getLogger("llamakv")

# A waiting request's cancel_event, and a tier that says nothing, can only be polled.
_POLL_SECONDS = 0.05
# Headroom waits this long, or it would take a core from the threads that deliver the last reply.
_IDLE_SECONDS = 0.01
_EXIT_SECONDS = 30
_alive: set["Worker"] = set()


class Worker:
    """Loads the model, serves commands, frees the model. Public methods are for other threads."""

    session: "Session"
    intake: "Intake"

    def __init__(
        self, model: str | os.PathLike[str], config: EngineConfig, monitor: LoadMonitor
    ) -> None:
        self.health = Health("new")
        self.ready: Future[None] = SharedFuture()
        self.ended: Future[None] = SharedFuture()
        self.source = model
        self._config = config
        self._monitor = monitor
        # The intake bounds this queue. SimpleQueue, because finalizers put to it. None only wakes.
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._forked = False
        self._stopping = monitor.cancelled
        self._thread = threading.Thread(target=self._run, name=WORKER_THREAD_NAME, daemon=True)

    def start(self) -> None:
        self.health = Health("loading")
        _alive.add(self)
        self._thread.start()

    def cancel(self, request: "Request") -> None:
        request.cancel()
        if not request.feed.outcome.done():
            self.session.stepper.interrupt_for(request)
            self._commands.put(None)

    def resume(self, request: "Request") -> None:
        self._commands.put(ChatStream(request))

    def stop(self) -> None:
        """Begin to close, without waiting."""
        if self._forked:
            return
        if self.health.state == "new":
            self.ended.set_result(None)
        elif self.health.ok and self.session.loaded.context.interruptible:
            self.session.loaded.context.interrupt()
        if self.health.state != "failed":
            self.health = Health("closed")
        self._stopping.set()
        self._commands.put(None)

    def refusal(self) -> LlamaKVError:
        """Why the engine takes no request now."""
        if isinstance(cause := self.health.error, ModelChangedError):
            return ModelChangedError(cause.path)
        if cause is not None:
            error = WorkerError(f"The engine's worker has died: {cause!r}. Open a new engine.")
            error.__cause__ = cause
            return error
        if self._forked:
            return EngineClosedError(
                "This engine was opened before the process forked, and its thread stayed in the "
                "parent. Open an engine after forking, such as in the server's start-up hook."
            )
        if self.health.state in ("new", "loading"):
            return EngineClosedError(
                "The engine is not open yet. Use `async with Engine(...) as engine`, "
                "or `engine = await Engine.open(...)`."
            )
        return EngineClosedError("The engine is closed. Open a new one.")

    def _run(self) -> None:
        failure: BaseException | None = None
        try:
            with contextlib.ExitStack() as cleanup:
                self._load(cleanup)
                cleanup.callback(lambda: self.session.embedder.close(self.refusal()))
                cleanup.callback(self.intake.close, self.refusal)
                try:
                    self._serve()
                except BaseException as error:
                    self.health = Health("failed", error)
                    self.session.tiers.abandon()
                    _logger.error("The worker has died.", exc_info=error)
        except LoadCancelled:
            failure = self.refusal()
        except BaseException as error:
            failure = error
            self.health = Health("failed", error)
        finally:
            _alive.discard(self)
            if not self.ready.done():
                self.ready.set_exception(failure or self.refusal())
            self.ended.set_result(None)

    def _load(self, cleanup: contextlib.ExitStack) -> None:
        # Importing llama.cpp takes half a second, which the event loop must not spend.
        try:
            from llamakv.worker.intake import Intake
            from llamakv.worker.session import Session
        except (ImportError, OSError, RuntimeError) as error:
            raise ModelError(f"llama.cpp does not load: {error}. Reinstall llamakv.") from error

        wake = functools.partial(self._commands.put, None)
        self.session = Session(self.source, self._config, self._monitor, cleanup, wake)
        self.intake = Intake(self.session, self._config.max_queue, self._commands.put)
        self._monitor.check()
        self.health = Health("ready")
        self.ready.set_result(None)

    def _serve(self) -> None:
        stepper = self.session.stepper
        embedder = self.session.embedder
        tiers = self.session.tiers
        busy = False
        while not self._stopping.is_set():
            if not busy:
                self._wait()
            started = time.perf_counter()
            while not self._commands.empty():
                self._take(self._commands.get())
            busy = not self._stopping.is_set() and stepper.step()
            if embedder.has_jobs and not self._stopping.is_set():
                stepper.wakeups.send()
                embedder.step(shared=busy)
                busy = True
            if tiers.has_work and not (busy and self.session.scheduler.first_token_is_near):
                stepper.wakeups.send_if_due_in(0)  # A copy may take longer than a step.
                busy = tiers.save() or busy
            stepper.work.busy_seconds += time.perf_counter() - started
        self.health = Health("closed")

    def _wait(self) -> None:
        scheduler = self.session.scheduler
        waits = scheduler.paused or scheduler.running or self.session.tiers.unfinished
        if not waits and self._commands.empty():
            self.session.tidy()
        try:
            command = self._commands.get(timeout=_POLL_SECONDS if waits else _IDLE_SECONDS)
        except queue.Empty:
            if not waits:
                self.session.rest()
            if waits or self.session.tiers.unfinished:
                return
            self.session.extend_headroom(lambda: not self._commands.empty())
            command = self._commands.get()
        self._take(command)

    def _take(self, command: Command | None) -> None:
        scheduler = self.session.scheduler
        match command:
            case Chat(request):
                scheduler.add(request)
            case ChatStream(request):
                scheduler.resume(request)
            case Reset():
                scheduler.waiting.append(command)
            case Call():
                self.session.stepper.wakeups.send()
                command.run()


@atexit.register
def _close_all() -> None:
    """Free models before the interpreter goes: llama.cpp aborts on Metal buffers left alive."""
    workers = [(worker, worker.ready.done()) for worker in list(_alive)]
    for worker, _ in workers:
        worker.stop()
    for worker, loaded in workers:
        worker._thread.join(_EXIT_SECONDS if loaded else _EXIT_SECONDS / 10)


def _disown_all() -> None:
    """A forked child has the engines but not their threads, so waiting for one would never end."""
    while _alive:
        worker = _alive.pop()
        worker._forked, worker.health, worker.ended = True, Health("closed"), Future()
        worker.ended.set_result(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
