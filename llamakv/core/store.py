"""The interface to a place that keeps KV outside the pool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

# In turnovers of a store. Chosen with `python -m benchmarks.eviction`.
_PER_DOUBLED_HITS = 0.5
_PER_DOUBLED_COST = 0.005
# About the depth at which attention costs a token as much as the weights do.
_DOUBLE_COST_AT = 8192


@dataclass(frozen=True, slots=True)
class Chunk:
    """What a store knows about one value."""

    key: bytes
    """Up to 1,081 bytes. It spells the chunk's tokens, so similar prompts sort together."""
    parent: bytes | None
    """The key of the chunk that this one is useless without."""
    start: int
    """The position of its first token."""
    hits: int = 0
    """How often it has been used again."""

    @property
    def worth(self) -> float:
        """How much longer to keep it than LRU would, as a share of the budget written meanwhile."""
        cost = 1 + self.start / _DOUBLE_COST_AT
        return _PER_DOUBLED_HITS * math.log2(1 + self.hits) + _PER_DOUBLED_COST * math.log2(cost)


@runtime_checkable
class Store(Protocol):
    """An ordered map from keys to bytes, which holds itself to a budget.

    Several threads call it at once, but never the worker or an event loop. It may raise anything,
    lose anything and return wrong bytes: that costs a recompute.
    """

    @property
    def name(self) -> str:
        """What `result.cache.tier` and `stats().tiers` call it."""

    def around(self, key: bytes) -> Sequence[Chunk]:
        """The chunk with the greatest key up to `key`, and the one with the next key, if any.

        Args:
            key: Any bytes.
        """

    def read(self, key: bytes) -> bytes | memoryview | None:
        """What was written under this key, or None if it is not there.

        Args:
            key: A chunk's key.
        """

    def write(self, chunk: Chunk, data: bytes) -> bool:
        """Add a chunk unless its key is there. False if its parent is missing, or it cannot fit.

        To make room, evict chunks that are nobody's parent, and not this one's either.

        Args:
            chunk: Its key and its parent.
            data: The value.
        """

    def touch(self, chunks: Sequence[Chunk]) -> None:
        """Record that these were used again, and their new `hits`.

        Args:
            chunks: The chunks that were used.
        """

    def delete(self, prefix: bytes) -> None:
        """Remove every chunk whose key starts with `prefix`, and their descendants.

        Args:
            prefix: The first bytes of the keys.
        """

    def size(self) -> int:
        """The bytes held."""
