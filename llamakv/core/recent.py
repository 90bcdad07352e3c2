"""Keep the latest results of slow work, apart for each salt, so that a reset can find them."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from llamakv.core.options import Scope

T = TypeVar("T")


class Recent(Generic[T]):
    """A cache of the latest values under each salt. Any thread may use it."""

    def __init__(self, capacity: int, size: Callable[[T], int]) -> None:
        self._size = size
        self._entries = LRUCache[tuple[str | None, Hashable], T](capacity, size)
        self._lock = threading.Lock()

    def find(self, salt: str | None, key: Hashable) -> T | None:
        with self._lock:
            return self._entries.get((salt, key))

    def keep(self, salt: str | None, key: Hashable, value: T, wanted: Callable[[], bool]) -> None:
        """`wanted` says that the salt has not been reset since the work began."""
        with self._lock:
            if wanted() and self._size(value) <= self._entries.maxsize:
                self._entries[salt, key] = value

    def get(
        self, salt: str | None, key: Hashable, make: Callable[[], T], cached: Callable[[], bool]
    ) -> T:
        if not cached() or (value := self.find(salt, key)) is None:
            self.keep(salt, key, value := make(), cached)
        return value

    def forget(self, scope: Scope) -> None:
        with self._lock:
            for key in [key for key in self._entries if scope in (..., key[0])]:
                del self._entries[key]
