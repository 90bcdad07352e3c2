"""Which requests may share a step."""

from llamakv.worker.request import Request

# llama.cpp plans its graphs anew whenever the adapters change.
_STEPS_PER_TURN = 4


class Grouping:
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
