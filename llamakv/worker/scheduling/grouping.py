"""Which requests may share a step."""

from llamakv.worker.request.state import Request

# llama.cpp plans its graphs anew whenever the adapters change.
_STEPS_PER_GROUP = 4


class Grouping:
    """The choice of which requests share the next step.

    A step has one set of adapters, and holds either text or one request's media.
    """

    def __init__(self) -> None:
        self._key: object = ()
        self._since = 0

    def group(self, ready: list[Request], step: int) -> list[Request]:
        """Those like the request that has waited longest."""
        same = [request for request in ready if request.adapters == self._key]
        stays = same and step - self._since < _STEPS_PER_GROUP
        first = min(same if stays else ready, key=lambda request: request.last_eligible_step)
        if first.adapters != self._key:
            self._key = first.adapters
            self._since = step
        kind = (first.adapters, first.span is None)
        group = [request for request in ready if (request.adapters, request.span is None) == kind]
        for request in group:
            request.last_eligible_step = step
        return group
