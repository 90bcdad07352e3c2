"""When requests of negative priority sit a step out."""

from collections.abc import Sequence

from llamakv.worker.request.state import Request

LOW_PRIORITY_PERIOD = 32
"""Beside ordinary requests, those of negative priority get one step in this many."""


def taking_part(requests: list[Request], beside: Sequence[Request] = ()) -> list[Request]:
    """In any other step: the ordinary requests, or all if none here or `beside` is ordinary."""
    ordinary = [request for request in requests if request.settings.priority >= 0]
    return ordinary if ordinary or any(r.settings.priority >= 0 for r in beside) else requests
