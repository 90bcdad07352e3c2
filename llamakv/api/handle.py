"""What an engine, its conversations and its documents share: the way to the worker."""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from llamakv.api.reply import Reply
from llamakv.api.waiting import result_of
from llamakv.errors import InvalidRequestError
from llamakv.options import Settings, check_options
from llamakv.prompt.builder import Prompt
from llamakv.prompt.messages import snapshot
from llamakv.worker.commands import Call
from llamakv.worker.request import Request
from llamakv.worker.worker import Worker

if TYPE_CHECKING:
    from llamakv.worker.intake import Intake
    from llamakv.worker.session import Session

T = TypeVar("T")


class Handle:
    """The worker stops when the last user of its handle is gone."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        # At exit the worker module closes engines itself, and waits for them.
        weakref.finalize(self, worker.stop).atexit = False

    @property
    def session(self) -> "Session":
        """Raises unless the engine is open."""
        if not self.worker.health.ok:
            raise self.worker.refusal()
        return self.worker.session

    @property
    def intake(self) -> "Intake":
        """Raises unless the engine is open."""
        if not self.worker.health.ok:
            raise self.worker.refusal()
        return self.worker.intake

    def settings(
        self, options: Mapping[str, Any], owner: Mapping[str, Any] | None = None
    ) -> Settings:
        """A request's options, over those of its conversation or documents, over the engine's."""
        layers = [self.session.defaults, owner or {}, check_options(options)]
        merged: dict[str, Any] = {}
        kwargs: dict[str, Any] = {}
        for layer in layers:
            merged |= layer
            kwargs |= layer.get("chat_template_kwargs", {})
        if owner is not None and merged.get("cache_salt") != {**layers[0], **owner}.get(
            "cache_salt"
        ):
            raise InvalidRequestError(
                "A conversation or a document set keeps its cache_salt. Pass it when making one."
            )
        return Settings(**{**merged, "chat_template_kwargs": snapshot(kwargs)})

    def submit(
        self,
        request: Request,
        build: Callable[[], Prompt],
        on_truncate: Callable[[int], None] | None = None,
    ) -> Reply:
        self.intake.submit(request, build)
        return Reply(request, self.worker, self, on_truncate)

    async def aside(self, function: Callable[[], T]) -> T:
        """Run a function that needs the vocabulary."""
        return await _call(self.intake.aside, function)

    async def on_worker(self, function: Callable[[], T]) -> T:
        return await _call(self.intake.control, function)


async def in_thread(function: Callable[[], T], undo: Callable[[T], None] = lambda _: None) -> T:
    """Run a function that waits for a disk. If the caller is cancelled, its result is undone."""
    call = Call(function)
    threading.Thread(target=call.run, name="llamakv-file", daemon=True).start()
    try:
        result: T = await result_of(call.done)
    except BaseException:
        call.done.add_done_callback(lambda done: None if done.exception() else undo(done.result()))
        raise
    return result


async def _call(send: Callable[[Call], None], function: Callable[[], T]) -> T:
    call = Call(function)
    send(call)
    try:
        result: T = await result_of(call.done)
    finally:
        call.done.cancel()
    return result
