"""Remember the ids that recent replies were sampled in.

A model often spells its reply in tokens that the tokenizer would not choose. Tokenizing that
reply again, when it comes back as history, would miss the cache from there on.
"""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from llamakv.options import Scope

Remember = Callable[[Mapping[str, Any], list[int]], None]

_ENTRY_COST = 64


def chain(history: bytes, message: Mapping[str, Any]) -> bytes:
    """The digest of a history with one more message. Clients drop reasoning, so it is left out."""
    calls = [call.get("id") for call in message.get("tool_calls", ())]
    text = f"{message['role']}{calls}\n{message['content']}"
    return hashlib.sha256(history + text.encode(errors="replace")).digest()


class _Ticket:
    """Stands for a reply that is being generated, and goes with its request."""


class RecentReplies:
    """Ids by salt and by the digest of the history up to and including the reply."""

    def __init__(self, capacity: int = 1 << 20) -> None:
        self._room = capacity
        self._entries: OrderedDict[tuple[str | None, bytes], array[int]] = OrderedDict()
        self._expected: WeakKeyDictionary[_Ticket, str | None] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def recall(self, salt: str | None, history: bytes) -> list[int] | None:
        with self._lock:
            if (ids := self._entries.get((salt, history))) is None:
                return None
            self._entries.move_to_end((salt, history))
            return ids.tolist()

    def expect(self, salt: str | None, history: bytes) -> Remember:
        """What to call with the reply to this history. It does nothing once the salt is reset."""

        def remember(message: Mapping[str, Any], ids: list[int]) -> None:
            key = (salt, chain(history, message))
            with self._lock:
                if self._expected.pop(ticket, ...) is not ...:
                    self._remove(key)
                    self._entries[key] = array("i", ids)
                    self._room -= len(ids) + _ENTRY_COST
                    while self._room < 0:
                        self._remove(next(iter(self._entries)))

        ticket = _Ticket()
        with self._lock:
            self._expected[ticket] = salt
        return remember

    def forget(self, scope: Scope) -> None:
        with self._lock:
            for ticket in [t for t, salt in self._expected.items() if scope in (..., salt)]:
                del self._expected[ticket]
            for key in [key for key in self._entries if scope in (..., key[0])]:
                self._remove(key)

    def _remove(self, key: tuple[str | None, bytes]) -> None:
        if (ids := self._entries.pop(key, None)) is not None:
            self._room += len(ids) + _ENTRY_COST
