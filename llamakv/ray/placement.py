"""Which replica a prompt should go to. No I/O and no Ray: the benchmark replays this class."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

_MOST_KEYS = 200_000
_MOST_LEAD = 6
_FORKS_PER_HOLDER = 4


@dataclass(slots=True)
class _Prefix:
    holders: list[str] = field(default_factory=list)
    forks: int = 0
    """How many different prompts have gone on from here."""


class Placement:
    """Remembers where prefixes were sent. A prompt is a list of keys, each naming a longer prefix.

    It is a guess at what replicas hold, and a wrong one only costs time.
    """

    def __init__(self, parallel: int) -> None:
        self.parallel = parallel
        self._prefixes = OrderedDict[Hashable, _Prefix]()
        self._last_turn: dict[str, int] = {}
        self._turns = itertools.count(1)

    def choose(self, keys: Sequence[Hashable], loads: Mapping[str, int]) -> str:
        """The replica with the longest prefix among those that are not busy.

        `loads` has each live replica's count of unfinished requests.
        """
        least = min(loads.values())
        busy = least + _MOST_LEAD
        if least < self.parallel:
            busy = min(busy, self.parallel)
        free = {replica for replica, load in loads.items() if load < busy}
        for prefix in reversed(self._known(keys)):
            if holders := free.intersection(prefix.holders):
                # A system prompt would otherwise draw every new conversation to one replica.
                common = prefix.forks >= _FORKS_PER_HOLDER * len(prefix.holders)
                free = free if common else holders
                break
        self._last_turn = {replica: self._last_turn.get(replica, 0) for replica in loads}
        return min(free, key=lambda replica: (loads[replica], self._last_turn[replica], replica))

    def record(self, keys: Sequence[Hashable], replica: str) -> None:
        if not keys:
            return
        self._last_turn[replica] = next(self._turns)
        if 0 < len(known := self._known(keys)) < len(keys):
            known[-1].forks += 1
        # Backwards, so that a prefix is forgotten only after all that continues it.
        for key in reversed(keys):
            prefix = self._prefixes.setdefault(key, _Prefix())
            self._prefixes.move_to_end(key)
            if replica not in prefix.holders:
                prefix.holders = [r for r in prefix.holders if r in self._last_turn] + [replica]
        while len(self._prefixes) > _MOST_KEYS:
            self._prefixes.popitem(last=False)

    def _known(self, keys: Sequence[Hashable]) -> list[_Prefix]:
        known = itertools.takewhile(self._prefixes.__contains__, keys)
        return [self._prefixes[key] for key in known]
