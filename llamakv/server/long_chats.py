"""Let a chat that overflows go on from its earlier drops, though HTTP sends its whole history.

Otherwise the policy would choose anew for every turn, and all that it kept would be computed again.
So such a request runs as a turn of a `Conversation`, which is found again by the messages it had.
"""

import json
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from blake3 import blake3
from cachetools import LRUCache

from llamakv.api.chat.conversation import Conversation
from llamakv.api.engine import Engine
from llamakv.api.reply import Reply
from llamakv.core.errors import BusyError
from llamakv.core.options import Scope
from llamakv.prompt.messages import has_system
from llamakv.protocol.job import Job, Json

_MOST_BYTES = 64 << 20
# An estimate, for a chat's text and the lists of Python's integers that hold its tokens.
_BYTES_PER_CHARACTER = 16
_LEAST_BYTES = 16 << 10
_SHAPING = (
    "cache_salt", "cache", "adapter", "overflow", "max_context", "priority", "tools", "thinking",
    "chat_template_kwargs",
)  # fmt: skip
"""The options that a conversation needs between its turns. Each is part of its key."""


@dataclass(frozen=True, slots=True)
class _Kept:
    chat: Conversation
    lead: list[Json]
    """The engine's system message, if the client sends none."""
    salt: str | None
    size: int


class LongChats:
    """The latest chats that have an overflow policy. Losing one only costs time."""

    def __init__(self) -> None:
        self._kept = WeakKeyDictionary[Engine, LRUCache[bytes, _Kept]]()

    @staticmethod
    def takes(job: Job) -> bool:
        is_one_turn = job.chat and job.n == 1 and not job.options.get("continue_final_message")
        return is_one_turn and "overflow" in job.options and bool(job.prompts[0])

    def send(self, engine: Engine, messages: list[Json], **options: Any) -> Reply:
        """As `engine.chat` does."""
        if (kept := self._kept.get(engine)) is None:
            kept = self._kept[engine] = LRUCache(_MOST_BYTES, getsizeof=_size)
        own = {name: options[name] for name in _SHAPING if name in options}
        keys, characters = _keys(own, messages)
        if key := next((key for key in reversed(keys) if key in kept), b""):
            chat, lead = kept[key].chat, kept[key].lead
        else:
            chat = engine.conversation(**own)
            lead = [] if has_system(messages) else chat.messages
        try:
            chat.messages = [*lead, *messages[:-1]]
        except BusyError:  # The client has gone on before its last request was seen to end.
            chat = chat.fork()
            chat.messages = [*lead, *messages[:-1]]
        reply: Reply = chat.send(messages[-1], **options)
        kept.pop(key, None)  # Only now, since a request that is refused will be sent again.
        if (size := _LEAST_BYTES + _BYTES_PER_CHARACTER * characters) <= _MOST_BYTES:
            kept[keys[-1]] = _Kept(chat, lead, own.get("cache_salt"), size)
        return reply

    def forget(self, engine: Engine, scope: Scope) -> None:
        """Let go of the chats that a reset covers."""
        kept: Any = self._kept.get(engine, {})
        for key in [key for key, each in kept.items() if scope in (..., each.salt)]:
            kept.pop(key, None)


def _keys(options: Json, messages: list[Json]) -> tuple[list[bytes], int]:
    """A digest of the history up to each message, and the length of it all."""
    digest = blake3(json.dumps(options, default=repr).encode())
    keys, characters = [], 0
    for message in messages:
        text = json.dumps(message, sort_keys=True, default=repr).encode()
        characters += len(text)
        keys.append(digest.update(text).digest())
    return keys, characters


def _size(kept: _Kept) -> int:
    return kept.size
