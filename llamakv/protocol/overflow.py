"""A built-in overflow policy as a field, such as `{"policy": "DropOldTurns", "keep": 0.5}`."""

import dataclasses

from llamakv.cache.policies import BUILT_IN
from llamakv.core.view import Policy
from llamakv.protocol.fields import Fields

# A policy's memory grows with these, and the caller may be anyone.
_MOST = {"kernel": 63, "window": 512}
_MOST_OTHERWISE = 1 << 24


def read_overflow(body: Fields) -> Policy | None:
    if "overflow" not in body.left:
        return None
    given = body.child("overflow")
    kind = BUILT_IN[given.choice("policy", BUILT_IN)]
    arguments = {}
    for field in dataclasses.fields(kind):
        arguments[field.name] = given.take(field.name, float, field.default)
        if arguments[field.name] > (most := _MOST.get(field.name, _MOST_OTHERWISE)):
            raise given.error(field.name, f"is over {most:,}. Send less.")
    for name in given.left:
        raise given.error(name[:80], f"is unknown. {kind.__name__} has {', '.join(arguments)}.")
    return kind(**arguments)
