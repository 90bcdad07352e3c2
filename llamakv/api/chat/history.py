"""A chat's messages, one turn after another, wherever they are generated."""

import abc
import functools
import itertools
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

from llamakv.api.chat.turn import Turn
from llamakv.api.reply import Reply
from llamakv.api.tool_loop.loop import Generation, ToolLoop
from llamakv.api.tracing import Target
from llamakv.cache.drops import Drops
from llamakv.core.errors import BusyError, InvalidRequestError
from llamakv.core.feed import Feed
from llamakv.core.options import RequestOptions, Settings, check_options
from llamakv.core.results import Parsed
from llamakv.prompt.messages import Entry, Message, has_system, normalize, snapshot


class History(abc.ABC):
    """The messages of a local or remote conversation, which has one reply at a time."""

    def __init__(
        self, entries: Sequence[Entry], drops: Drops | None = None, origin: Drops | None = None
    ) -> None:
        """`origin` is what a reset goes back to: the drops of documents that lie under the chat."""
        self._entries = list(entries)
        self._drops = drops
        self._origin = origin
        self._turn: Turn | None = None
        self._lock = threading.RLock()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the history, OpenAI-shaped. Assign a list to edit it.

        Raises:
            InvalidRequestError: An assigned message is not valid.
            BusyError: A list is assigned while a reply is running.
        """
        with self._lock:
            turn = self._turn
            entries = self._state()[0]
            if turn is not None and turn.running:
                entries = [*turn.asked, turn.begun] if turn.begun else turn.asked
        return [snapshot(entry.message) for entry in entries]

    @messages.setter
    def messages(self, messages: Sequence[Message]) -> None:
        given = checked_entries(messages)
        with self._lock:
            old = self._settle()
            for n, (before, after) in enumerate(zip(old, given, strict=False)):
                given[n] = (
                    before if before.message == after.message else replace(after, ids=before.ids)
                )
            self._edit(given)

    def send(
        self, message: str | Message | Sequence[Message], **options: Unpack[RequestOptions[Parsed]]
    ) -> Reply[Parsed]:
        """Add to the history, and start the reply.

        Args:
            message: A user's text, a message, or several, such as tool results.
            **options: Request options, for this turn alone.

        Raises:
            InvalidRequestError: The message is empty, or it or an option is not valid.
            BusyError: A reply is still running, or the queue is full.
        """
        given = [{"role": "user", "content": message}] if isinstance(message, str) else message
        new = checked_entries([given] if isinstance(given, Mapping) else given)
        if not new or message == "":
            raise InvalidRequestError("The message is empty. Pass some text.")
        with self._lock:
            return self._start([*self._settle(), *new], None, self._settings(options))

    def resume(self, **options: Unpack[RequestOptions]) -> Reply:
        """Go on with the last reply. The new text is appended to the same message.

        Args:
            **options: Request options, for this turn alone.

        Raises:
            InvalidRequestError: The history does not end in a reply.
            BusyError: A reply is still running.
        """
        with self._lock:
            *asked, last = self._settle() or [Entry({})]
            if last.message.get("role") != "assistant" or not asked:
                raise InvalidRequestError("The history does not end in a reply. Use send().")
            # A reply that was cut inside a character writes that one again.
            text = normalize([last.message], None)[0]["content"].removesuffix("\ufffd")
            if text != last.message.get("content"):
                last = replace(last, message={**last.message, "content": text})
            return self._start(asked, last, self._settings(options))

    @abc.abstractmethod
    def warm(self, partial_text: str = "") -> None: ...

    @abc.abstractmethod
    def fork(self) -> Self: ...

    def rewind(self, turns: int = 1) -> None:
        """Take back the last user messages, with all that followed them.

        Args:
            turns: How many user messages to take back.

        Raises:
            InvalidRequestError: The history has fewer.
            BusyError: A reply is still running.
        """
        with self._lock:
            entries = self._settle()
            starts = [n for n, entry in enumerate(entries) if entry.message["role"] == "user"]
            if not isinstance(turns, int) or not 0 <= turns <= len(starts):
                raise InvalidRequestError(
                    f"Cannot rewind by {turns!r}: the history has {len(starts)} turns. Pass fewer."
                )
            self._edit(entries[: starts[-turns]] if turns else entries)

    def reset(self) -> None:
        """Cancel any reply, and keep only the system message."""
        with self._lock:
            if self._turn is not None:
                self._turn.tool_loop.cancel()
            entries = self._settle()
            self._edit(entries[: has_system([entry.message for entry in entries[:1]])])
            self._drops = self._origin

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self._state()[0])} messages>"

    @abc.abstractmethod
    def _layered(self, options: Mapping[str, Any]) -> Settings:
        """A request's options, over the chat's own."""

    @abc.abstractmethod
    def _check(self) -> None:
        """Raise if the engine has closed."""

    @abc.abstractmethod
    def _target(self) -> Target: ...

    @abc.abstractmethod
    def _begin(
        self, turn: Turn, added: list[Entry], settings: Settings, feed: Feed
    ) -> Generation: ...

    def _cut(self, messages: int) -> None:  # noqa: B027
        """Called before all but the first messages are replaced."""

    def _changed(self) -> None:  # noqa: B027
        """Called when a reply has ended or been truncated."""

    def _settings(self, options: Mapping[str, Any]) -> Settings:
        check_turn_options(options)
        return replace(self._layered(options), system=None, continue_final_message=False)

    def _state(self) -> tuple[list[Entry], Drops | None]:
        """The history, with the last turn if that has ended well."""
        with self._lock:
            if (turn := self._turn) is None or turn.running or turn.failed:
                return self._entries, self._drops
            if turn.tool_loop.cancelled:  # So that it stays so, when a cancel_event is cleared.
                turn.tool_loop.cancel()
            return turn.entries(), turn.drops()

    def _settle(self) -> list[Entry]:
        if (turn := self._turn) is not None:
            if turn.running:
                raise BusyError(
                    "This conversation is still replying. Await or cancel that reply, or fork()."
                )
            (self._entries, self._drops), self._turn = self._state(), None
        return self._entries

    def _edit(self, entries: list[Entry]) -> None:
        pairs = zip(self._entries, entries, strict=False)
        self._cut(sum(1 for _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs)))
        self._entries = entries

    def _start(self, asked: list[Entry], begun: Entry | None, settings: Settings) -> Reply[Any]:
        turn = Turn(asked, begun, self._drops)
        begin = functools.partial(self._begin, turn)
        turn.tool_loop = ToolLoop(settings, begin, self._check, self._target())
        self._turn = turn
        weak = weakref.ref(self)  # A reply that has ended must not keep the engine open.

        def ended(_: object) -> None:
            if (history := weak()) is not None:
                history._changed()

        turn.tool_loop.feed.outcome.add_done_callback(ended)
        return Reply(turn.tool_loop, functools.partial(self._truncate, turn))

    def _truncate(self, turn: Turn, characters: int) -> None:
        with self._lock:
            turn.heard = min(characters, len(turn.tool_loop.feed.text()))
            if (later := self._turn) is not None and later.begun is not None:
                unheard = {turn.tool_loop.feed.id, *turn.truncated(self._entries)[1]}
                if not unheard.isdisjoint(later.begun.replies):
                    later.tool_loop.cancel()  # What continues it was not heard either.
                    self._settle()
            self._entries = turn.truncated(self._entries)[0]
            if later is not None:
                later.asked = turn.truncated(later.asked)[0]
            self._changed()


def checked_entries(messages: Sequence[Message]) -> list[Entry]:
    if not isinstance(copy := snapshot(messages), list):
        raise InvalidRequestError(f"Got a {type(messages).__name__}. Pass a list of messages.")
    if copy:
        normalize(copy, None)
    return [Entry(message) for message in copy]


def opening(
    messages: Sequence[Message], options: Mapping[str, Any], system: str | None
) -> tuple[list[Entry], dict[str, Any]]:
    """A new chat's history, and its options. `system` is the one that applies."""
    if isinstance(messages, str):
        raise InvalidRequestError("conversation() takes messages. Pass text as system=.")
    check_not_continued(options)
    entries = checked_entries(messages)
    check_one_system([entry.message for entry in entries[:1]], options)
    if system is not None and not has_system([entry.message for entry in entries[:1]]):
        entries[:0] = checked_entries([{"role": "system", "content": system}])
    return entries, {name: v for name, v in check_options(options).items() if name != "system"}


def check_one_system(messages: object, options: Mapping[str, Any]) -> None:
    if has_system(messages) and options.get("system") is not None:
        raise InvalidRequestError(
            "The messages start with a system message, and system= gives another. Pass one."
        )


def check_turn_options(options: Mapping[str, Any]) -> None:
    if options.get("system") is not None:
        raise InvalidRequestError("A conversation keeps its system text. Edit chat.messages.")
    check_not_continued(options)


def check_not_continued(options: Mapping[str, Any]) -> None:
    if options.get("continue_final_message"):
        raise InvalidRequestError("A conversation takes no continue_final_message. Use resume().")
