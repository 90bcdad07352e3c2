"""Threads that run jobs, for work that belongs on neither the event loop nor the worker.

`ThreadPoolExecutor` would refuse jobs once the main thread has ended, while others still run.
"""

import operator
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

T = TypeVar("T")

WORKER_THREAD_NAME = "llamakv-worker"

_resizing = threading.Lock()


class _Condition(threading.Condition):
    """`with` goes straight to its native lock, with no Python code in between to interrupt."""

    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))


class SharedFuture(Future[T]):
    """A future that the main thread may use: Ctrl-C can leave a plain one locked for good."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()


@dataclass(frozen=True, slots=True)
class Task(Generic[T]):
    """A function for another thread to run. Cancelling `done` first keeps it from running."""

    function: Callable[[], T]
    done: Future[T] = field(default_factory=SharedFuture)

    def run(self) -> None:
        if self.done.set_running_or_notify_cancel():
            try:
                self.done.set_result(self.function())
            except BaseException as error:  # It is the caller's to handle, whatever it is.
                self.done.set_exception(error)


def fail(done: Future[Any], error: BaseException) -> None:
    """End work that has not begun, unless it was cancelled."""
    if not done.done() and done.set_running_or_notify_cancel():
        done.set_exception(error)


def spawn(name: str, function: Callable[[], T], *, stack_mebibytes: int = 0) -> Future[T]:
    """Run a function on a thread of its own. Only the used part of a stack takes memory."""
    task = Task(function)
    thread = threading.Thread(target=task.run, name=name, daemon=True)
    if not stack_mebibytes:
        thread.start()
        return task.done
    with _resizing:  # Python has one size for all threads that start.
        usual = threading.stack_size(stack_mebibytes << 20)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    return task.done


def call_unless_done(work: Future[Any], seconds: float, function: Callable[[], None]) -> None:
    """Call the function on a thread of its own, if the work takes longer than this."""
    if not work.done():
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), function)
        timer.name = "llamakv-timeout"
        timer.daemon = True
        timer.start()
        finished = timer.finished  # The timer itself would keep the function's objects alive.
        work.add_done_callback(lambda _: finished.set())


class Executor:
    """A queue of functions, and threads that run them: in order, if there is one thread.

    The functions must not raise. Until every thread has started, callers of `put` hold one lock.
    """

    def __init__(self, name: str, threads: int = 1) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._name = name
        self._most = threads
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        """Start every thread now, so that `put` needs no lock."""
        while len(self._threads) < self._most:
            self.put(lambda: None)

    def put(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if len(self._threads) < self._most:
            self._threads.append(threading.Thread(target=self._run, name=self._name, daemon=True))
            self._threads[-1].start()

    def close(self, timeout: float | None = None) -> None:
        """Wait for the jobs that are queued, for up to `timeout` seconds a thread."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(timeout)

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # Or it would keep its caller's objects alive until the next one.
