"""One reply in a conversation, and what the history keeps of it."""

from dataclasses import dataclass, field

from llamakv.api.tool_loop.loop import ToolLoop
from llamakv.cache.drops import Drops
from llamakv.prompt.messages import Entry
from llamakv.worker.port import Lineage, Ticket


@dataclass(eq=False)
class Turn:
    """One reply of a conversation, from its start until the history takes it in."""

    asked: list[Entry]
    """The history up to the reply."""
    begun: Entry | None
    """The unfinished reply that this one continues."""
    before: Drops | None
    """The drops before its latest round."""
    tool_loop: ToolLoop = field(init=False)
    lineage: Lineage = field(default_factory=Lineage)
    ticket: Ticket | None = None
    """Its latest round, on a local engine."""
    heard: int | None = None
    """How many of its characters `truncate` has left."""

    @property
    def running(self) -> bool:
        return not (self.tool_loop.feed.outcome.done() or self.tool_loop.cancelled)

    @property
    def failed(self) -> bool:
        """Whether it leaves no trace. Once a tool has run, a retry must not run it unawares."""
        outcome = self.tool_loop.feed.outcome
        return outcome.done() and outcome.exception() is not None and not self.tool_loop.has_acted

    def entries(self) -> list[Entry]:
        return (
            self.asked if self.tool_loop.settings.max_tokens == 0 else [*self.asked, *self.added()]
        )

    def added(self) -> list[Entry]:
        tool_loop = self.tool_loop
        cut = (
            tool_loop.feed.delivered
            if self.heard is None and tool_loop.cancel_requested
            else self.heard
        )
        return self.joined(tool_loop.entries(cut))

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
        own = self.tool_loop.feed.id
        heard = self.added()
        kept = list[Entry]()
        resumed = set[str]()
        for entry in entries:
            ids = list(entry.replies)
            if own in ids:
                resumed.update(ids[ids.index(own) + 1 :])
                index = entry.replies[own]
                kept.append(heard[index] if index < len(heard) else entry)
            elif resumed.isdisjoint(ids):
                kept.append(entry)
            else:
                resumed.update(ids)
        return kept, resumed

    def drops(self) -> Drops | None:
        return self.before if self.ticket is None else self.ticket.drops(self.before)
