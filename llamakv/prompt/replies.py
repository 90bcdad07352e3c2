"""Remember the ids that recent replies were sampled in.

A model often spells its reply in tokens that the tokenizer would not choose. Tokenizing that
reply again, when it comes back as history, would miss the cache from there on.
"""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable

Remember = Callable[[str, list[int]], None]

_ENTRY_COST = 64


def chain(history: bytes, role: str, content: str) -> bytes:
    """The digest of a history with one more message."""
    return hashlib.sha256(history + f"{role}\n{content}".encode(errors="replace")).digest()


class RecentReplies:
    """Ids by salt and by the digest of the history up to and including the reply."""

    def __init__(self, capacity: int = 1 << 20) -> None:
        self._room = capacity
        self._entries: OrderedDict[tuple[str | None, bytes], array[int]] = OrderedDict()
        self._resets = 0
        self._lock = threading.Lock()

    def recall(self, salt: str | None, history: bytes) -> list[int] | None:
        with self._lock:
            if (ids := self._entries.get((salt, history))) is None:
                return None
            self._entries.move_to_end((salt, history))
            return ids.tolist()

    def expect(self, salt: str | None, history: bytes) -> Remember:
        """What to call with the reply to this history. It does nothing after a `forget`."""
        resets = self._resets

        def remember(text: str, ids: list[int]) -> None:
            key = (salt, chain(history, "assistant", text))
            with self._lock:
                if resets == self._resets:
                    self._remove(key)
                    self._entries[key] = array("i", ids)
                    self._room -= len(ids) + _ENTRY_COST
                    while self._room < 0:
                        self._remove(next(iter(self._entries)))

        return remember

    def forget(self, salt: str | None) -> None:
        """Forget one salt's replies, or with None all."""
        with self._lock:
            self._resets += 1
            for key in [key for key in self._entries if salt in (None, key[0])]:
                self._remove(key)

    def _remove(self, key: tuple[str | None, bytes]) -> None:
        if (ids := self._entries.pop(key, None)) is not None:
            self._room += len(ids) + _ENTRY_COST
