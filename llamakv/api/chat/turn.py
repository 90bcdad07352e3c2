"""One reply in a conversation, and what the history keeps of it."""

from dataclasses import dataclass, field
from typing import Any

from llamakv.api.tool_loop.loop import Entry, ToolLoop
from llamakv.prompt.drops import Drops
from llamakv.worker.request import Lineage, Request


@dataclass(eq=False)
class Turn:
    asked: list[Entry]
    """The history up to the reply."""
    begun: Entry | None
    """The unfinished reply that this one continues."""
    before: Drops | None
    """The drops before its latest step."""
    run: ToolLoop = field(init=False)
    lineage: Lineage = field(default_factory=Lineage)
    request: Request | None = None
    """Its latest step, on a local engine."""
    rendered: list[dict[str, Any]] = field(default_factory=list)
    """The messages as the template got them."""
    heard: int | None = None

    @property
    def running(self) -> bool:
        return not (self.run.feed.outcome.done() or self.run.cancelled)

    @property
    def failed(self) -> bool:
        """Whether it leaves no trace. Once a tool has run, a retry must not run it unawares."""
        outcome = self.run.feed.outcome
        return outcome.done() and outcome.exception() is not None and not self.run.has_acted

    def entries(self) -> list[Entry]:
        return self.asked if self.run.settings.max_tokens == 0 else [*self.asked, *self.added()]

    def added(self) -> list[Entry]:
        run = self.run
        cut = run.feed.delivered if self.heard is None and run.cancel_requested else self.heard
        return self.joined(run.entries(cut))

    def joined(self, new: list[Entry]) -> list[Entry]:
        """The new messages, of which the first goes on from the one that was begun."""
        if (begun := self.begun) is None or not new:
            return new if begun is None else [begun]
        first, *rest = new
        texts = {
            key: (begun.message.get(key) or "") + first.message[key]
            for key in first.message.keys() & {"content", "reasoning_content"}
        }
        message = {**begun.message, **first.message, **texts}
        return [Entry(message, first.ids or begun.ids, {**begun.replies, **first.replies}), *rest]

    def truncated(self, entries: list[Entry]) -> tuple[list[Entry], set[str]]:
        """A history with only what was heard of this reply, and the replies that had resumed it."""
        own, heard = self.run.feed.id, self.added()
        kept, resumed = list[Entry](), set[str]()
        for entry in entries:
            ids = list(entry.replies)
            if own in ids:
                resumed.update(ids[ids.index(own) + 1 :])
                kept += heard[entry.replies[own] :][:1] or [entry]
            elif resumed.isdisjoint(ids):
                kept.append(entry)
            else:
                resumed.update(ids)
        return kept, resumed

    def drops(self) -> Drops | None:
        request = self.request
        if request is None or request.prompt is None:
            return self.before
        if request.drops.token_map is None:
            return None
        return Drops(self.rendered, request.marks(), request.drops.token_map, request.prompt.head)
