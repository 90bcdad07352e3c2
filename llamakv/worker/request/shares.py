"""How much of something each user has: requests, places or cells.

A user is a salt. Keys share among themselves first, so a key gains nothing by having many salts.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from llamakv.worker.request.state import Request


class Shares:
    """The sum of an amount over some requests, for each key and for each salt."""

    def __init__(
        self, requests: Iterable[Request], amount: Callable[[Request], int] = lambda _: 1
    ) -> None:
        self._keys = Counter[str | None]()
        self._salts = Counter[str | None]()
        for request in requests:
            own = amount(request)
            self._keys[request.key] += own
            self._salts[request.salt] += own

    def of(self, request: Request) -> tuple[int, int]:
        """Its key's amount, and its salt's."""
        return self._keys[request.key], self._salts[request.salt]

    def between(self, first: Request, second: Request) -> tuple[int, int]:
        """The amounts of their two keys or, under one key, of their salts."""
        level = first.key == second.key
        return self.of(first)[level], self.of(second)[level]

    def lead(self, first: Request, second: Request) -> int:
        """How much more the first one's user has."""
        ours, theirs = self.between(first, second)
        return ours - theirs

    def dwarfs(self, first: Request, second: Request) -> bool:
        """Whether the first one's user has over twice as much, and its priority is no higher."""
        ours, theirs = self.between(first, second)
        return ours > 2 * theirs and first.settings.priority <= second.settings.priority
