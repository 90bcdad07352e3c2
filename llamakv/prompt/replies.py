"""Remember the ids that recent replies were sampled in.

A model often spells its reply in tokens that the tokenizer would not choose. Tokenizing that
reply again, when it comes back as history, would miss the cache from there on.
"""

import hashlib
from array import array
from collections.abc import Callable, Mapping
from typing import Any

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


class RecentReplies:
    """Ids by salt and by the digest of the history up to and including the reply."""

    def __init__(self) -> None:
        self._ids = Recent["array[int]"](_MOST_IDS, lambda ids: len(ids) + _ENTRY_COST)

    def recall(self, salt: str | None, history: bytes) -> list[int] | None:
        ids = self._ids.find(salt, history)
        return None if ids is None else ids.tolist()

    def expect(self, salt: str | None, history: bytes) -> Remember:
        """What to call with the reply to this history."""
        return lambda message, ids, wanted: self._ids.keep(
            salt, chain(history, message), array("i", ids), wanted
        )

    def forget(self, scope: Scope) -> None:
        self._ids.forget(scope)
