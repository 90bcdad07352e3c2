"""What a question, or a conversation's turn, asks of a searched set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from llamakv.cache.drops import Drops
from llamakv.core.feed import Feed
from llamakv.core.results import Source
from llamakv.prompt.documents import Render
from llamakv.prompt.history import Snapshot
from llamakv.prompt.messages import Entry, Retrieval
from llamakv.worker.port import RequestSpec, Ticket


@dataclass(frozen=True, slots=True)
class Question:
    """What to search for, and the prompt that the passages go into."""

    text: str
    retrieval: Retrieval
    """Where the search leaves what it found."""
    render: Render
    earlier: Callable[[], list[Source]] = list
    """Gives the passages that a conversation's earlier turns have in the prompt."""
    in_conversation: bool = False


Search = Callable[[Question, RequestSpec, Feed], Ticket]
"""Submits a request, which runs once the passages for its question have been found."""


def place_of_question(messages: object) -> int | None:
    """The last message of a user's. Messages that are not valid fail later, in the prompt."""
    listed = messages if isinstance(messages, list) else []
    users = (n for n, m in enumerate(listed) if isinstance(m, dict) and m.get("role") == "user")
    return max(users, default=None)


def text_of(content: object) -> str:
    """A message's content without its media."""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))


def question_of_turn(history: Snapshot) -> Question:
    """The history ends in a user's message, whose `retrieval` is still empty."""
    *before, asked = history.entries
    assert asked.retrieval is not None

    def history_with(retrieval: Retrieval) -> Snapshot:
        return replace(history, entries=[*before, replace(asked, retrieval=retrieval)])

    def earlier() -> list[Source]:
        first = len(history.framed()[0]) - len(history.entries)
        return _resident(before, first, history.drops)

    return Question(
        text_of(asked.message.get("content")),
        asked.retrieval,
        lambda trial, settings, builder: history_with(trial).prompt(builder, settings, "reply"),
        earlier,
        in_conversation=True,
    )


def _resident(entries: Sequence[Entry], first: int, drops: Drops | None) -> list[Source]:
    """The passages of the entries that have lost no token, latest first."""
    sources: list[Source] = []
    for n, entry in enumerate(entries, first):
        if entry.retrieval is not None and (drops is None or _is_whole(drops, n)):
            sources[:0] = entry.retrieval.sent
    return sources


def _is_whole(drops: Drops, message: int) -> bool:
    if message >= len(drops.marks):
        return True
    token_map = drops.token_map
    start = drops.marks[message][1]
    later = (drops.marks[n][1] for n in range(message + 1, len(drops.marks)))
    end = next((at for at in later if at >= 0), token_map.base + len(token_map.logical))
    return start >= 0 and token_map.resident(end) - token_map.resident(start) == end - start
