"""How much of something each user has: places, cells, or recent tokens.

A user is a salt. Keys share among themselves first, so a key gains nothing by having many salts.
"""

from collections.abc import Callable, Iterable

from llamakv.worker.request.state import Request


class Shares:
    """An amount for each key, and for each salt. It starts as the sum over some requests."""

    def __init__(
        self, requests: Iterable[Request] = (), amount: Callable[[Request], float] = lambda _: 1
    ) -> None:
        self._keys: dict[str | None, float] = {}
        self._salts: dict[str | None, float] = {}
        for request in requests:
            self.add(request, amount(request))

    def add(self, request: Request, amount: float) -> None:
        key, salt = self.of(request)
        self._keys[request.key] = key + amount
        self._salts[request.salt] = salt + amount

    def fade(self, factor: float) -> None:
        """Scale every amount, and forget those that fall below 1."""
        self._keys = {key: n * factor for key, n in self._keys.items() if n * factor >= 1}
        self._salts = {salt: n * factor for salt, n in self._salts.items() if n * factor >= 1}

    def of(self, request: Request) -> tuple[float, float]:
        """Its key's amount, and its salt's."""
        return self._keys.get(request.key, 0), self._salts.get(request.salt, 0)

    def between(self, first: Request, second: Request) -> tuple[float, float]:
        """The amounts of their two keys or, under one key, of their salts."""
        level = first.key == second.key
        return self.of(first)[level], self.of(second)[level]

    def lead(self, first: Request, second: Request) -> float:
        """How much more the first one's user has."""
        ours, theirs = self.between(first, second)
        return ours - theirs
