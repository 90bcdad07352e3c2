"""Name stored KV by all that shaped it.

Positions are cut into blocks, and a chunk never crosses one. A key is a digest of everything before
the block, then the block's tokens up to the chunk's end. So of all stored chunks, the one that
shares most with a prompt is next to the prompt's own key, in key order.
"""

import hashlib
import struct
from functools import cached_property

from llamakv.cache.tree import common_length
from llamakv.cache.turns import TurnMark
from llamakv.core.store import Chunk

BLOCK = 256
TENANT = slice(0, 16)
MODEL = slice(16, 24)

_HEAD = 57
_KIND = slice(_HEAD - 1, _HEAD)
_CELLS, _CHECKPOINT = b"c", b"s"
_TURN, _ROUND, _REPLY = b"t", b"u", b"r"


class Keys:
    """The keys along one list of tokens. Nothing is hashed until a key is asked for."""

    def __init__(self, model: bytes, salt: str | None, tokens: list[int]) -> None:
        self.tokens = tokens
        self._model = model
        self._salt = salt

    def of(self, end: int, *, checkpoint: bool = False) -> bytes:
        """The key of a chunk that ends at `end`."""
        block = (end - 1) // BLOCK
        kind = _CHECKPOINT if checkpoint else _CELLS
        return self._heads[block] + kind + self._packed[4 * block * BLOCK : 4 * end]

    def of_turn(self, turn: TurnMark) -> bytes:
        """The key of the parent of a turn's checkpoints. No other key starts with it."""
        cells = self.of(turn.position)
        kind = _ROUND if turn.after_tool else _TURN
        return cells[: MODEL.stop] + _digest(cells) + kind + turn.position.to_bytes(4)

    @cached_property
    def _packed(self) -> bytes:
        return struct.pack(f">{len(self.tokens)}I", *self.tokens)

    @cached_property
    def _heads(self) -> list[bytes]:
        tenant = tenant_of(self._salt)
        owner = tenant + self._model[:8]
        digest = _digest(tenant + self._model)
        heads = []
        for at in range(0, len(self._packed), 4 * BLOCK):
            heads.append(owner + digest)
            digest = _digest(digest + self._packed[at : at + 4 * BLOCK])
        return heads


def tenant_of(salt: str | None) -> bytes:
    """How every key under a salt starts."""
    return _digest(b"" if salt is None else b"+" + salt.encode(errors="surrogatepass"))[TENANT]


def reply_key(model: bytes, salt: str | None, history: bytes) -> bytes:
    """The key of the ids of the reply that ends the history with this digest."""
    tenant = tenant_of(salt)
    return tenant + model[:8] + _digest(tenant + model + history) + _REPLY


def last_with(prefix: bytes) -> bytes:
    """No key that starts with `prefix` sorts after this, and no other sorts between the two."""
    return prefix + b"\xff" * (_HEAD + 4 * BLOCK)


def shared_tokens(a: bytes, b: bytes) -> int:
    """How many tokens of their block two keys have in common."""
    return max(0, common_length(a, b) - _HEAD) // 4


def block_start(position: int) -> int:
    return position // BLOCK * BLOCK


def end_of(chunk: Chunk) -> int:
    return block_start(chunk.start) + (len(chunk.key) - _HEAD) // 4


def is_checkpoint(chunk: Chunk) -> bool:
    return chunk.key[_KIND] == _CHECKPOINT


def holds_cells(chunk: Chunk) -> bool:
    return chunk.key[_KIND] == _CELLS


def turn_of(checkpoint: Chunk) -> TurnMark | None:
    parent = checkpoint.parent or b""
    if parent[_KIND] not in (_TURN, _ROUND):
        return None
    return TurnMark(int.from_bytes(parent[_HEAD:]), after_tool=parent[_KIND] == _ROUND)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
