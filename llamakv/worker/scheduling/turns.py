"""Whose turn it is: to be prepared or started, and to have its prompt read."""

from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter
from time import perf_counter

from cachetools import TTLCache

from llamakv.worker.request.state import Request

_RECENT_SECONDS = 60
_RECENT_USERS = 1024
# A user's prompt tokens count half as much once this many more have been read for anyone.
_HALF_LIFE_TOKENS = 512
# A smaller lead counts as none, and the shortest prompt then goes first.
_EQUAL_TOKENS = 64

_LEVELS = (attrgetter("key"), attrgetter("salt"))


class Turns:
    """A round robin among keys, and under each key among its salts."""

    def __init__(self) -> None:
        self._keys = TTLCache[str | None, float](_RECENT_USERS, _RECENT_SECONDS)
        self._salts = TTLCache[str | None, float](_RECENT_USERS, _RECENT_SECONDS)

    @property
    def has_several_users(self) -> bool:
        """Whether more than one has had a turn of late."""
        return len(self._salts) > 1

    def note(self, request: Request) -> None:
        self._keys[request.key] = self._salts[request.salt] = perf_counter()

    def waiting_since(self, request: Request) -> tuple[float, float]:
        """Its key's last turn and its salt's, or else its own arrival."""
        arrived = request.called_at
        return self._keys.get(request.key, arrived), self._salts.get(request.salt, arrived)


class PromptTokens:
    """How far ahead of the others each key and each salt is, in recent prompt tokens."""

    def __init__(self) -> None:
        self._leads = [defaultdict[str | None, float](float) for _ in _LEVELS]

    def note(self, read: Mapping[Request, int], prompts: list[Request]) -> None:
        """Charge the users whose prompts a step reads, and owe the others an equal part."""
        total = sum(read.values())
        fading = 0.5 ** (total / _HALF_LIFE_TOKENS)
        for leads, user_of in zip(self._leads, _LEVELS, strict=True):
            users = set(map(user_of, prompts))
            for user in users.difference(map(user_of, read)):
                leads[user] -= total / len(users)
            for request, count in read.items():
                leads[user_of(request)] += count
            for user in list(leads):
                leads[user] *= fading
                if abs(leads[user]) < 1:
                    del leads[user]

    def lead(self, request: Request) -> tuple[int, ...]:
        """Its key's and its salt's, rounded towards 0."""
        levels = zip(self._leads, _LEVELS, strict=True)
        return tuple(int(leads.get(user(request), 0) / _EQUAL_TOKENS) for leads, user in levels)
