"""Decide which waiting request starts next, and which running ones give way to it."""

import heapq
from collections import Counter
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary, WeakSet

from llamakv.cache.pool import Pool
from llamakv.cache.tree import PrefixTree, common_length
from llamakv.worker.request.shares import Shares
from llamakv.worker.request.state import Request, Status
from llamakv.worker.scheduling.turns import Turns

# Trying a request compares its tokens with all running ones, so a long queue is only sampled.
_TRIED = 4
# Pins and drops can make room while the queues stay the same.
_RETRY_PERIOD = 16

_Lack = Literal["place", "cells"]


@dataclass(frozen=True, slots=True)
class Start:
    """A request that can run in this tree, once the `victims` have been preempted."""

    request: Request
    tree: PrefixTree
    victims: list[Request]


class Admission:
    """The order in which requests start: by priority, then each user in turn, then by arrival.

    One that lacks cells lets those that fit go ahead, and preempts them as soon as only they are
    in its way.
    """

    def __init__(self, pool: Pool, parallel: int) -> None:
        self._pool = pool
        self._parallel = parallel
        self.turns = Turns()
        self._overtakers = WeakKeyDictionary[Request, WeakSet[Request]]()
        self._have_given_way = WeakSet[Request]()
        self._stuck_queues = 0
        self._stuck_calls = 0

    def next(self, waiting: list[Request], running: list[Request]) -> Start | None:
        """The caller must carry out what is returned. With nothing running, one always starts."""
        queues = hash((*running, None, *waiting))
        self._stuck_calls = self._stuck_calls + 1 if queues == self._stuck_queues else 0
        if running and self._stuck_calls % _RETRY_PERIOD:
            return None
        unfinished = Shares([*running, *waiting])
        overtaken: list[Request] = []
        for request in self._candidates(waiting, running):
            tree = self._tree(request)
            victims = self._victims(request, tree, running, unfinished)
            if victims is not None:
                self._note_start(request, victims, overtaken)
                return Start(request, tree, victims)
            if len(running) < self._parallel:
                overtaken.append(request)
        self._stuck_queues = queues
        return None

    def _note_start(self, request: Request, victims: list[Request], past: list[Request]) -> None:
        self.turns.note(request)
        self._have_given_way.update(victims)
        self._overtakers.pop(request, None)
        for other in past:
            self._overtakers.setdefault(other, WeakSet()).add(request)
        self._stuck_queues = 0

    def _candidates(self, waiting: list[Request], running: list[Request]) -> list[Request]:
        """The first request of the users whose turn it is, and then the shortest of the rest."""
        firsts: dict[str | None, Request] = {}
        for request in waiting:
            first = firsts.setdefault(request.salt, request)
            if request.settings.priority > first.settings.priority:
                firsts[request.salt] = request
        places = Shares(running)

        def turn(request: Request) -> tuple[float, ...]:
            key_places, salt_places = places.of(request)
            key_since, salt_since = self.turns.waiting_since(request)
            return -request.settings.priority, key_places, key_since, salt_places, salt_since

        # One for each key, before any key's second salt can crowd another key out.
        ordered = sorted(firsts.values(), key=turn)
        by_key: dict[str | None, Request] = {}
        for request in ordered:
            by_key.setdefault(request.key, request)
        due = list(by_key.values())[:_TRIED]
        # A user whose replies keep outgrowing the pool would only push its own cells out.
        preempted = Counter(r.salt for r in waiting if r.status is Status.PREEMPTED)
        rest = (r for r in waiting if r not in due and preempted[r.salt] < 2)
        return [*due, *heapq.nsmallest(_TRIED, rest, key=lambda request: len(request.tokens))]

    def _tree(self, request: Request) -> PrefixTree:
        private, adapter_digest = request.drops.private, request.adapter_digest
        if request.tree is not None:
            return request.tree
        if request.settings.cache:
            return self._pool.tree(request.salt, private, adapter_digest)
        return PrefixTree(keeps=False, private=private, adapter_digest=adapter_digest)

    def _victims(
        self, newcomer: Request, tree: PrefixTree, running: list[Request], unfinished: Shares
    ) -> list[Request] | None:
        """Those that must give way for it. None if all that may would not be enough."""
        staying = list(running)
        victims = []
        while staying and (lack := self._lack(newcomer, tree, staying)):
            able = [r for r in staying if self._gives_way(r, newcomer, lack, staying, unfinished)]
            if not able:
                return None
            victims.append(least_deserving(able))
            staying.remove(victims[-1])
        return victims

    def _gives_way(
        self,
        to_go: Request,
        newcomer: Request,
        lack: _Lack,
        running: list[Request],
        unfinished: Shares,
    ) -> bool:
        priority = to_go.settings.priority
        if priority > newcomer.settings.priority:
            return False
        if priority < min(0, newcomer.settings.priority):
            return True
        if to_go in self._overtakers.get(newcomer, ()):
            return True
        # Only arrivals preempt another user, so that no two can keep preempting each other.
        if newcomer.status is not Status.WAITING or to_go.salt == newcomer.salt:
            return False
        places = Shares(running).lead(to_go, newcomer)
        if places < 2 and to_go in self._have_given_way:
            return False
        if lack == "place":
            return places >= 2 or (places == 1 and unfinished.lead(to_go, newcomer) >= 2)
        theirs, ours = Shares(running, _cells).between(to_go, newcomer)
        return theirs > 2 * (ours + _cells(newcomer))

    def _lack(self, newcomer: Request, tree: PrefixTree, running: list[Request]) -> _Lack | None:
        if len(running) >= self._parallel:
            return "place"
        return None if self._fits(newcomer, tree, running) else "cells"

    def _fits(self, newcomer: Request, tree: PrefixTree, running: list[Request]) -> bool:
        """Whether the pool holds one more request, with room to spare against preemption."""
        pool = self._pool
        pinned = [(held.tree, held.tokens[:n]) for held, n in pool.pinned().items()]
        group = [*pinned, *((r.tree, r.tokens[: r.context]) for r in running)]
        group.append((tree, newcomer.tokens[: newcomer.context]))
        spare = min(32 * len(group), pool.capacity // 8)
        scored = sum(map(_scored_cells, [*running, newcomer]))
        excess = sum(len(tokens) for _, tokens in group) + scored + spare - pool.capacity
        if excess > 0:
            for n, (own_tree, tokens) in enumerate(group):
                sources = group[: n if pool.memory.can_roll_back else min(n, len(pinned))]
                shared = (common_length(tokens, t) for other, t in sources if other is own_tree)
                excess -= max(shared, default=0)
        return excess <= 0


def least_deserving(running: list[Request]) -> Request:
    """Of the lowest priority, and of the user with the most requests, the last to have started."""
    places = Shares(running)
    return max(reversed(running), key=lambda r: (-r.settings.priority, *places.of(r)))


def _cells(request: Request) -> int:
    return min(len(request.tokens), request.context) + _scored_cells(request)


def _scored_cells(request: Request) -> int:
    """Long continuations are computed one at a time."""
    return 0 if request.prompt is None else max(map(len, request.prompt.continuations), default=0)
