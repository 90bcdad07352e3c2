"""Keep Ctrl-C from stopping llamakv's code halfway.

Python raises KeyboardInterrupt on the main thread between any two calls, which can leave a lock
taken or a request half queued. So a blocking call from that thread runs on another, which hears of
the interrupt only where it waits, as a task hears of a cancel.
"""

import _thread
import contextlib
import contextvars
import queue
import sys
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# On Windows, Ctrl-C does not end an endless wait.
_WAIT_SECONDS = 0.2

_thread_state = threading.local()
_stays = contextvars.ContextVar("llamakv_stays", default=False)


class _Shielded(Generic[T]):
    """One call that is run for the main thread, which takes no lock that is written in Python."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._context = contextvars.copy_context()
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        self._ended = queue.SimpleQueue[None]()
        self._has_begun = False
        self._has_ended = False
        self._is_abandoned = False
        self._must_raise = False
        self._sleeping_on = queue.SimpleQueue[None]()

    def run(self) -> None:
        _thread_state.call = self
        self._has_begun = True
        try:
            if not self._is_abandoned:
                self._results.append(self._context.run(self._function))
        except BaseException as error:  # It is the caller's to handle, whatever it is.
            self._errors.append(error)
        finally:
            del self._function, _thread_state.call
            self._has_ended = True
            self._ended.put(None)

    def result(self) -> T:
        self._join()
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def abandon(self) -> None:
        """Interrupt it, and wait while it cleans up. A reply that it made is dropped."""
        self._is_abandoned = self._must_raise = True
        self._sleeping_on.put(None)
        if self._has_begun:
            self._join()
        self._results.clear()
        self._errors.clear()

    def sleep(self, woken: queue.SimpleQueue[None]) -> None:
        self._sleeping_on = woken
        if not self._must_raise:
            woken.get()
        if self._must_raise:
            self._must_raise = False
            raise KeyboardInterrupt

    def _join(self) -> None:
        while not self._has_ended:
            with contextlib.suppress(queue.Empty):
                self._ended.get(timeout=_WAIT_SECONDS)


def shielded(function: Callable[[], T]) -> T:
    """Call a function, which Ctrl-C can interrupt only in `sleep`."""
    is_main = threading.get_ident() == threading.main_thread().ident
    if not is_main or _stays.get() or sys.is_finalizing():
        return function()
    call = _Shielded(function)
    try:
        try:
            _thread.start_new_thread(call.run, ())  # `Thread.start` can itself be left halfway.
        except RuntimeError:  # From Python 3.12 on, no thread starts at exit.
            return function()
        return call.result()
    except BaseException:
        call.abandon()
        raise


def unshielded(function: Callable[[], T]) -> T:
    """Call a function, and all that it calls, on this thread."""
    context = contextvars.copy_context()
    context.run(_stays.set, True)
    return context.run(function)


def sleep(woken: queue.SimpleQueue[None]) -> None:
    """Block until something is put into the queue, or until Ctrl-C."""
    if (call := getattr(_thread_state, "call", None)) is not None:
        call.sleep(woken)
        return None
    while True:
        with contextlib.suppress(queue.Empty):
            return woken.get(timeout=_WAIT_SECONDS)
