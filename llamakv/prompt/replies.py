"""Remember the ids that recent replies were sampled in.

A model often spells its reply in tokens that the tokenizer would not choose. Tokenizing that
reply again, when it comes back as history, would miss the cache from there on.
"""

import hashlib
from array import array
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from llamakv.core.options import Scope
from llamakv.core.recent import Recent

Remember = Callable[[Mapping[str, Any], list[int], Callable[[], bool]], None]
"""Takes a reply, its ids, and the `wanted` of `Recent.keep`."""

_MOST_IDS = 1 << 20
_ENTRY_COST = 64


def chain(history: bytes, message: Mapping[str, Any]) -> bytes:
    """The digest of a history with one more message. Clients drop reasoning, so it is left out."""
    calls = [call.get("id") for call in message.get("tool_calls", ())]
    text = f"{message['role']}{calls}\n{message['content']}"
    return hashlib.sha256(history + text.encode(errors="replace")).digest()


class KnownReply(NamedTuple):
    """A reply's ids, with the digests of the histories that it and the reply before it end."""

    history: bytes
    after: bytes | None
    ids: list[int]


class LastingReplies(Protocol):
    """A place for ids that outlasts the engine, and that other engines may share."""

    def read(self, salt: str | None, histories: list[bytes]) -> dict[bytes, list[int]]:
        """Those that it has. It may block for a few seconds."""

    def write(self, salt: str | None, history: bytes, after: bytes | None, ids: list[int]) -> None:
        """Called on the worker. `after` is the history that the previous reply ended."""


class RecentReplies:
    """Ids by salt and by the digest of the history up to and including the reply."""

    def __init__(self) -> None:
        self.lasting: LastingReplies | None = None
        self._ids = Recent["array[int]"](_MOST_IDS, lambda ids: len(ids) + _ENTRY_COST)

    def recall(self, salt: str | None, histories: list[bytes]) -> dict[bytes, list[int]]:
        """The ids of those that are known, in order."""
        found = {history: self._ids.find(salt, history) for history in histories}
        missing = [history for history, ids in found.items() if ids is None]
        if missing and self.lasting is not None:
            stored = self.lasting.read(salt, missing)
            for history in missing:  # A miss is kept too, so that the history keeps its tokens.
                found[history] = ids = array("i", stored.get(history, ()))
                self._ids.keep(salt, history, ids, lambda: True)
        return {history: ids.tolist() for history, ids in found.items() if ids}

    def expect(self, salt: str | None, history: bytes, previous: KnownReply | None) -> Remember:
        """What to call with the reply to this history.

        Its `previous` reply is kept then too if it is new, as when a conversation has cut it.
        """

        def keep(reply: KnownReply, wanted: Callable[[], bool]) -> None:
            self._ids.keep(salt, reply.history, array("i", reply.ids), wanted)
            if self.lasting is not None and wanted():
                self.lasting.write(salt, reply.history, reply.after, reply.ids)

        def remember(
            message: Mapping[str, Any], ids: list[int], wanted: Callable[[], bool]
        ) -> None:
            if previous and previous.ids and self._ids.find(salt, previous.history) is None:
                keep(previous, wanted)
            after = previous.history if previous else None
            keep(KnownReply(chain(history, message), after, ids), wanted)

        return remember

    def forget(self, scope: Scope) -> None:
        self._ids.forget(scope)
