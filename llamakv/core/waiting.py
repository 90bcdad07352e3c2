"""Wait for another thread: on asyncio, on trio, or by blocking.

Every `await` in `api/` ends in `wait`. Under `block` that never suspends, so the blocking
API runs the very same coroutines, with no event loop.
"""

import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from llamakv.core.interrupts import shielded, sleep
from llamakv.core.threads import WORKER_THREAD_NAME, SharedFuture, call_unless_done, spawn

T = TypeVar("T")
Subscribe = Callable[[Callable[[], None]], None]

blocking = contextvars.ContextVar("llamakv_blocking", default=False)
"""True inside a call of the blocking API."""
_deadline = contextvars.ContextVar[Future[None] | None]("llamakv_deadline", default=None)
"""Inside `within`, a future that fails when the time is up."""


async def wait(subscribe: Subscribe, *, shield: bool = False) -> None:
    """Hand `subscribe` a function that any thread may call, and return once one has."""
    if threading.current_thread().name == WORKER_THREAD_NAME:
        raise RuntimeError("Code that runs on an engine's worker cannot wait for an engine.")
    if shield or (deadline := _deadline.get()) is None:
        await _suspend(subscribe, shield)
        return

    def either(wake: Callable[[], None]) -> None:
        subscribe(wake)
        deadline.add_done_callback(lambda _: wake())

    await _suspend(either, shield)
    if deadline.done():
        deadline.result()


async def within(seconds: float, work: Callable[[], Awaitable[T]], late: Exception) -> T:
    """Run the work. Once the time is up, its waits raise `late`, as a cancel would stop them."""
    deadline, ended = SharedFuture[None](), SharedFuture[None]()
    call_unless_done(ended, seconds, functools.partial(deadline.set_exception, late))
    before = _deadline.set(deadline)
    try:
        return await work()
    finally:
        _deadline.reset(before)
        ended.set_result(None)


async def _suspend(subscribe: Subscribe, shield: bool) -> None:
    if blocking.get():
        woken = queue.SimpleQueue[None]()
        subscribe(functools.partial(woken.put, None))
        sleep(woken)
        return
    event = anyio.Event()
    loop: Any = anyio.lowlevel.current_token().native_token
    call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            call_soon(event.set)

    subscribe(wake)
    with anyio.CancelScope(shield=True) if shield else contextlib.nullcontext():
        await event.wait()


async def raise_if_cancelled() -> None:
    if not blocking.get():
        await anyio.lowlevel.checkpoint_if_cancelled()


async def result_of(future: Future[T], *, shield: bool = False) -> T:
    if not future.done():
        await wait(lambda wake: future.add_done_callback(lambda _: wake()), shield=shield)
    return future.result()


async def in_thread(function: Callable[[], T], undo: Callable[[T], None] = lambda _: None) -> T:
    """Run a function that waits for a disk. If the caller is cancelled, its result is undone."""

    def discard(done: Future[T]) -> None:
        if done.exception() is None:
            undo(done.result())

    done = spawn("llamakv-file", function)
    try:
        return await result_of(done)
    except BaseException:
        done.add_done_callback(discard)
        raise


def block(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run one of llamakv's coroutines to its end. Ctrl-C reaches it only where it waits."""
    try:
        return shielded(functools.partial(block_here, coroutine))
    except BaseException:
        if not getattr(coroutine, "cr_running", True):
            coroutine.close()  # It may not have begun.
        raise


def block_here(coroutine: Coroutine[Any, Any, T]) -> T:
    """The same on the calling thread, for a coroutine that may be stopped anywhere."""
    return as_blocking(functools.partial(_run, coroutine))


def as_blocking(function: Callable[[], T]) -> T:
    """Call it with `blocking` set, in a copy of the context: a reset could be interrupted."""
    context = contextvars.copy_context()
    context.run(blocking.set, True)
    return context.run(function)


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("A coroutine awaited something other than llamakv.core.waiting.wait.")
