"""Which requests may share a step, and who waits for whose media."""

from llamakv.cache.memory import Memory
from llamakv.worker.request import Request

# llama.cpp plans its graphs anew whenever the adapters change.
_STEPS_PER_TURN = 4


class Turns:
    """A step has one blend of adapters, and holds either text or one request's media."""

    def __init__(self) -> None:
        self._key: object = ()
        self._since = 0

    def group(self, ready: list[Request], step: int) -> list[Request]:
        """Those like the request that has waited longest."""
        same = [request for request in ready if request.batch_key == self._key]
        keeps_turn = same and step - self._since < _STEPS_PER_TURN
        first = min(same if keeps_turn else ready, key=lambda request: request.last_turn)
        if first.batch_key != self._key:
            self._key, self._since = first.batch_key, step
        kind = (first.batch_key, first.span is None)
        group = [request for request in ready if (request.batch_key, request.span is None) == kind]
        for request in group:
            request.last_turn = step
        return group


def follows(request: Request, running: list[Request], memory: Memory) -> bool:
    """Whether another request is ahead with the span that this one is about to begin."""
    if (span := request.span) is None or request.computed > span.start:
        return False
    earlier = running[: running.index(request)]
    for other in running:
        end = span.end
        if not memory.can_roll_back:  # Only a checkpoint can be taken over.
            end = min((stop for stop in other.stops if stop >= span.end), default=0)
        if (
            other.tree is request.tree
            and other.settings.priority >= request.settings.priority
            and span.start + (other not in earlier) <= other.computed < end
            and end <= len(request.tokens) - request.samples
            and other.tokens[:end] == request.tokens[:end]
        ):
            return True
    return False
