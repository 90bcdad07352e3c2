"""A store in this process's memory."""

import heapq
import threading
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass, field

from llamakv.cache.tiers.keys import last_with
from llamakv.core.store import Chunk

TICK = 1e-9
"""What a use adds to a store's clock, so that uses with no write between them are ordered."""


@dataclass(slots=True)
class _Entry:
    chunk: Chunk
    data: bytes
    value: float
    children: set[bytes] = field(default_factory=set)

    @property
    def size(self) -> int:
        return len(self.chunk.key) + len(self.data)


class RamStore:
    """Evicts the childless chunk of least value: the clock at its last use, plus its worth.

    The clock counts budgets written, so the rule needs no tuning to the traffic's pace.
    """

    name = "ram"

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._size = 0
        self._clock = 0.0
        self._entries: dict[bytes, _Entry] = {}
        self._keys: list[bytes] = []
        self._leaves: list[tuple[float, bytes]] = []  # A heap, with outdated items left in.
        self._lock = threading.Lock()

    def around(self, key: bytes) -> list[Chunk]:
        with self._lock:
            at = bisect_right(self._keys, key)
            return [self._entries[near].chunk for near in self._keys[max(0, at - 1) : at + 1]]

    def read(self, key: bytes) -> bytes | None:
        entry = self._entries.get(key)
        return None if entry is None else entry.data

    def write(self, chunk: Chunk, data: bytes) -> bool:
        with self._lock:
            if chunk.key in self._entries:
                return True
            entry = _Entry(chunk, data, self._clock + chunk.worth)
            parent = None if chunk.parent is None else self._entries.get(chunk.parent)
            if (chunk.parent is not None and parent is None) or entry.size > self._budget:
                return False
            if parent is not None:
                parent.children.add(chunk.key)
            self._entries[chunk.key] = entry
            insort(self._keys, chunk.key)
            self._size += entry.size
            self._clock += entry.size / self._budget
            while self._size > self._budget:
                self._remove(self._cheapest_leaf() or entry)
            if kept := chunk.key in self._entries:
                self._offer(entry)
            return kept

    def touch(self, chunks: Sequence[Chunk]) -> None:
        with self._lock:
            self._clock += TICK
            for chunk in chunks:
                if (entry := self._entries.get(chunk.key)) is not None:
                    entry.chunk, entry.value = chunk, self._clock + chunk.worth
                    self._offer(entry)

    def delete(self, prefix: bytes) -> None:
        with self._lock:
            keys = self._keys
            doomed = keys[bisect_left(keys, prefix) : bisect_right(keys, last_with(prefix))]
            while doomed:
                if (entry := self._entries.get(doomed.pop())) is not None:
                    doomed += entry.children
                    self._remove(entry)
            self._compact()

    def size(self) -> int:
        return self._size

    def _cheapest_leaf(self) -> _Entry | None:
        while self._leaves:
            value, key = heapq.heappop(self._leaves)
            entry = self._entries.get(key)
            if entry is not None and entry.value == value and not entry.children:
                return entry
        return None

    def _remove(self, entry: _Entry) -> None:
        key = entry.chunk.key
        del self._entries[key], self._keys[bisect_left(self._keys, key)]
        self._size -= entry.size
        if (parent := self._entries.get(entry.chunk.parent or b"")) is not None:
            parent.children.discard(key)
            if not parent.children:
                heapq.heappush(self._leaves, (parent.value, parent.chunk.key))

    def _offer(self, entry: _Entry) -> None:
        if not entry.children:
            heapq.heappush(self._leaves, (entry.value, entry.chunk.key))
        if len(self._leaves) > 2 * len(self._entries):
            self._compact()

    def _compact(self) -> None:
        self._leaves = sorted((e.value, key) for key, e in self._entries.items() if not e.children)
