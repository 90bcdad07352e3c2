"""An HTTP request on its way from the gateway, past the router, to a replica."""

from dataclasses import dataclass
from typing import Any

REPLICA_HEADER = b"x-llamakv-replica"


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Forwarded:
    """An HTTP request, with what the router needs to place it."""

    scope: dict[str, Any]
    body: bytes
    keys: list[bytes]
    """The prefixes of its prompt."""
    replica: str | None = None
    """The replica that it must go to, as long as that one lives."""
