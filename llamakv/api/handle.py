"""What an engine, its conversations and its documents share: the way to the worker."""

import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from llamakv.api.reply import Reply
from llamakv.api.tool_loop.loop import Entry, ToolLoop
from llamakv.api.waiting import block, result_of
from llamakv.core.config import refuse_engine_options
from llamakv.core.errors import InvalidRequestError
from llamakv.core.feed import Feed
from llamakv.core.options import Settings, check_options, combine
from llamakv.prompt.builder import Prompt
from llamakv.prompt.messages import snapshot
from llamakv.worker.commands import Call
from llamakv.worker.request import Lineage, Request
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
        self.check()
        return self.worker.session

    @property
    def intake(self) -> "Intake":
        """Raises unless the engine is open."""
        self.check()
        return self.worker.intake

    def settings(
        self, options: Mapping[str, Any], owner: Mapping[str, Any] | None = None
    ) -> Settings:
        """A request's options, over those of its conversation or documents, over the engine's."""
        refuse_engine_options(options)
        layers = [self.session.defaults, owner or {}, check_options(options)]
        return layered(*layers, owned=owner is not None)

    def check(self) -> None:
        if not self.worker.health.ok:
            raise self.worker.refusal()

    def submit(self, request: Request, build: Callable[[], Prompt]) -> "LocalGeneration":
        self.intake.submit(request, build)
        return LocalGeneration(request, self.worker)

    def reply(
        self, settings: Settings, build: Callable[[list[Entry], Settings], Prompt], *, chat: bool
    ) -> Reply[Any]:
        """`build` gets the messages that earlier steps have added."""
        lineage = Lineage()

        def begin(added: list[Entry], own: Settings, feed: Feed) -> LocalGeneration:
            request = Request(own, chat=chat, feed=feed, lineage=lineage)
            return self.submit(request, lambda: build(added, own))

        return Reply(ToolLoop(settings, begin, self.check))

    async def aside(self, function: Callable[[], T]) -> T:
        """Run a function that needs the vocabulary."""
        return await _call(self.intake.aside, function)

    def aside_now(self, function: Callable[[], T]) -> T:
        """`aside` for a plain call, which may be holding up an event loop."""
        return block(_call(functools.partial(self.intake.aside, blocks=True), function))

    async def on_worker(self, function: Callable[[], T]) -> T:
        return await _call(self.intake.control, function)


@dataclass(frozen=True, slots=True)
class LocalGeneration:
    """Implements `llamakv.api.tool_loop.loop.Generation`."""

    request: Request
    worker: Worker

    @property
    def feed(self) -> Feed:
        return self.request.feed

    @property
    def sampled(self) -> list[int]:
        return self.request.sampled

    @property
    def continued(self) -> list[int]:
        return [] if self.request.prompt is None else self.request.prompt.continued

    def cancel(self) -> None:
        self.worker.cancel(self.request)

    def resume(self) -> None:
        self.worker.resume(self.request)


def layered(*layers: Mapping[str, Any], owned: bool) -> Settings:
    """The engine's options, any owner's, and a request's."""
    settings = combine(*layers)
    if owned and settings.cache_salt != {**layers[0], **layers[1]}.get("cache_salt"):
        raise InvalidRequestError(
            "A conversation or a document set keeps its cache_salt. Pass it when making one."
        )
    return replace(settings, chat_template_kwargs=snapshot(settings.chat_template_kwargs))


async def _call(send: Callable[[Call], None], function: Callable[[], T]) -> T:
    call = Call(function)
    send(call)
    try:
        result: T = await result_of(call.done)
    finally:
        call.done.cancel()
    return result
