"""What the worker takes from its queue. A cancel is no command: it sets a flag on the request."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from llamakv.core.options import Scope
from llamakv.core.threads import SharedFuture, Task

if TYPE_CHECKING:
    from llamakv.worker.request.state import Request


@dataclass(frozen=True, slots=True)
class Chat:
    """Run a request to its end. Every request starts so, as nobody has begun to read it yet."""

    request: "Request"


@dataclass(frozen=True, slots=True)
class ChatStream:
    """Go on with a request that was paused for its readers, who now want more."""

    request: "Request"


@dataclass(frozen=True, slots=True)
class Reset:
    """Forget the cache in scope, once every earlier request in scope has started."""

    scope: Scope
    done: Future[None] = field(default_factory=SharedFuture)

    def covers(self, request: "Request") -> bool:
        return self.scope in (..., request.settings.cache_salt)


class Call(Task[Any]):
    """Run a function on the worker, between two steps."""


Command = Chat | ChatStream | Reset | Call
