"""Run the user's code from any thread, as if from the place that asked for it."""

import contextlib
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

import anyio
import anyio.lowlevel

from llamakv.api.tracing import Span
from llamakv.core.waiting import blocking


class Caller:
    """Holds the context variables and the event loop of the code that makes it."""

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        self._loop: Any = None
        if not blocking.get():  # A loop that waits for us, as in a notebook, runs nothing.
            with contextlib.suppress(RuntimeError):
                self._loop = anyio.lowlevel.current_token().native_token
        self._context.run(blocking.set, False)

    @property
    def has_loop(self) -> bool:
        return self._loop is not None

    def start(self, function: Callable[[], Any], span: Span | None = None) -> Future[Any]:
        """Call it on a thread of its own, and await on the loop what it returns, if need be.

        Cancelling the future cancels the awaiting. Nothing can stop a plain function.
        The spans that it makes are children of `span`.
        """
        outcome: Future[Any] = Future()

        def run() -> None:
            try:
                with (span or Span()).current():
                    if inspect.isawaitable(value := function()):
                        self._spawn(value, outcome)
                    else:
                        _settle(outcome.set_result, value)
            except BaseException as error:
                _settle(outcome.set_exception, error)

        context = self._context.copy()
        threading.Thread(target=context.run, args=(run,), name="llamakv-tool", daemon=True).start()
        return outcome

    def _spawn(self, work: Awaitable[Any], outcome: Future[Any]) -> None:
        import asyncio  # Slow to import, and a blocking program may never need it.

        async def run() -> None:
            try:
                _settle(outcome.set_result, await work)
            except Exception as error:
                _settle(outcome.set_exception, error)
            finally:
                outcome.cancel()

        async def on_asyncio() -> None:
            task = asyncio.current_task()
            loop = asyncio.get_running_loop()
            assert task is not None
            on_cancel(loop.call_soon_threadsafe, task.cancel)
            with contextlib.suppress(asyncio.CancelledError):
                await run()

        async def on_trio() -> None:
            with anyio.CancelScope() as scope:
                on_cancel(self._loop.run_sync_soon, scope.cancel)
                await run()

        def on_cancel(call_soon: Callable[..., Any], cancel: Callable[[], Any]) -> None:
            def forward(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # The loop has ended.
                    if outcome.cancelled():
                        call_soon(cancel)

            outcome.add_done_callback(forward)

        if self._loop is None:
            asyncio.run(on_asyncio())
        elif isinstance(self._loop, asyncio.AbstractEventLoop):
            asyncio.run_coroutine_threadsafe(on_asyncio(), self._loop)
        else:
            from trio.lowlevel import spawn_system_task

            context = contextvars.copy_context()
            self._loop.run_sync_soon(lambda: spawn_system_task(on_trio, context=context))


def _settle(setter: Callable[[Any], None], value: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # It has been cancelled.
        setter(value)
