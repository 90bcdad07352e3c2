"""Fairness before the worker: whose prompt is prepared next, and whom a full queue refuses."""

from llamakv.worker.commands import Call, Reset
from llamakv.worker.request.shares import Shares
from llamakv.worker.request.state import Request, Status
from llamakv.worker.scheduling.turns import Turns

Arrival = Request | Reset | Call


class Arrivals:
    """What waits for the prompts thread. Any thread may add, and that one alone takes.

    Users take turns, each in call order. A command follows the requests that were ahead of it, a
    reset only those that it covers, and no request passes a reset that covers it.
    """

    def __init__(self) -> None:
        self._waiting: list[Arrival] = []
        self._turns = Turns()

    def add(self, arrival: Arrival) -> None:
        self._waiting.append(arrival)

    def take(self) -> Arrival | None:
        if not self._waiting:
            return None
        arrival = self._choose()
        del self._waiting[next(n for n, other in enumerate(self._waiting) if other is arrival)]
        if isinstance(arrival, Request):
            self._turns.note(arrival)
        return arrival

    def _choose(self) -> Arrival:
        firsts: dict[str | None, Request] = {}
        resets: list[Reset] = []
        for arrival in self._waiting[:]:
            if isinstance(arrival, Request):
                if arrival.salt not in firsts and not any(r.covers(arrival) for r in resets):
                    firsts[arrival.salt] = arrival
            elif not firsts:
                return arrival
            elif isinstance(arrival, Reset):
                if not resets and not any(map(arrival.covers, firsts.values())):
                    return arrival
                resets.append(arrival)
        return min(firsts.values(), key=self._turns.waiting_since)


def to_refuse(newcomer: Request, unfinished: list[Request]) -> Request:
    """Who must leave a full queue: the lowest priority, then the heaviest user, then the latest.

    One that has begun stays, unless its readers have stopped and its user is the heavier.
    """
    shares = Shares([*unfinished, newcomer])
    priority = newcomer.settings.priority
    able = []
    for request in unfinished:
        if request.settings.priority > priority or request.feed.start:  # Or a tool loop's round.
            continue
        heavier = request.salt != newcomer.salt and shares.lead(request, newcomer) > 0
        if request.status in (Status.PREPARING, Status.WAITING):
            if heavier or request.settings.priority < priority:
                able.append(request)
        elif request.status is Status.PAUSED and heavier:
            able.append(request)

    def order(request: Request) -> tuple[float, ...]:
        return request.status is not Status.PAUSED, -request.settings.priority, *shares.of(request)

    return max(reversed(able), key=order, default=newcomer)
