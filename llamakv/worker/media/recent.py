"""Keep the latest results of slow work on media, apart for each salt."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from llamakv.options import Scope

T = TypeVar("T")


class Recent(Generic[T]):
    """Any thread may use it."""

    def __init__(self, capacity: int, size: Callable[[T], int]) -> None:
        self._room, self._size = capacity, size
        self._entries: OrderedDict[tuple[str | None, Hashable], T] = OrderedDict()
        self._lock = threading.Lock()

    def get(
        self, salt: str | None, key: Hashable, make: Callable[[], T], cached: Callable[[], bool]
    ) -> T:
        """`cached` is asked again after `make`, during which the salt may have been reset."""
        with self._lock:
            if cached() and (found := self._entries.get((salt, key))) is not None:
                self._entries.move_to_end((salt, key))
                return found
        made = make()
        with self._lock:
            if cached() and self._entries.setdefault((salt, key), made) is made:
                self._room -= self._size(made)
                while self._room < 0:
                    self._room += self._size(self._entries.popitem(last=False)[1])
        return made

    def forget(self, scope: Scope) -> None:
        with self._lock:
            for key in [key for key in self._entries if scope in (..., key[0])]:
                self._room += self._size(self._entries.pop(key))
