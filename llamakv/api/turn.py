"""One reply in a conversation, and what the history keeps of it."""

from dataclasses import dataclass, field, replace
from typing import Any

from llamakv.prompt.thread import Thread
from llamakv.worker.request import Request


@dataclass(frozen=True, slots=True)
class Entry:
    """A message of the history. It is never changed in place, so forks and threads can share it."""

    message: dict[str, Any]
    ids: list[int] | None = None
    """The tokens that a reply was sampled in."""
    replies: tuple[str, ...] = ()
    """The ids of the replies that wrote it: more than one after a `resume`."""


@dataclass(eq=False)
class Turn:
    request: Request
    asked: list[Entry]
    """The history up to the reply."""
    begun: Entry | None = None
    """The unfinished reply that this one continues."""
    rendered: list[dict[str, Any]] = field(default_factory=list)
    """The messages as the template got them."""
    heard: int | None = None

    @property
    def running(self) -> bool:
        return not (self.request.feed.outcome.done() or self.request.cancelled)

    @property
    def failed(self) -> bool:
        outcome = self.request.feed.outcome
        return outcome.done() and outcome.exception() is not None

    def entries(self) -> list[Entry]:
        return [*self.asked, self.reply()] if self.request.samples else self.asked

    def reply(self) -> Entry:
        request, feed = self.request, self.request.feed
        cut = feed.delivered if self.heard is None and request.cancel_requested else self.heard
        begun = self.begun or Entry({"role": "assistant", "content": ""})
        content = (begun.message.get("content") or "") + feed.text()[:cut]
        ids = [*([] if request.prompt is None else request.prompt.continued), *request.sampled]
        return Entry(
            {**begun.message, "content": content}, ids or begun.ids, (*begun.replies, request.id)
        )

    def thread(self, before: Thread | None) -> Thread | None:
        request = self.request
        if request.prompt is None:
            return before
        if request.window is None:
            return None
        return Thread(self.rendered, request.marks(), request.window, request.prompt.head)


def shared(thread: Thread | None) -> Thread | None:
    return thread and replace(thread, window=replace(thread.window, shared=True))
