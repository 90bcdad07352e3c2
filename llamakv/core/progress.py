"""Progress reports and cancellation for the stages that make a model ready."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from llamakv.core.errors import Stage


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a stage has come: bytes, summed over shards, except that `warmup` counts steps."""

    model: str
    """The model as it was named."""
    stage: Stage
    """The stage that is under way."""
    current: int
    """How much of it is done."""
    total: int | None
    """How much there is, if that is known."""


class LoadCancelled(BaseException):
    """Unwinds a cancelled load. Not an `Exception`, so that libraries on the way let it pass."""


@dataclass(frozen=True, slots=True)
class LoadMonitor:
    """What the loading thread reports to, and how another thread stops it."""

    model: str
    callback: Callable[[Progress], object] | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)

    def check(self) -> None:
        """Raise `LoadCancelled` if the load has been cancelled."""
        if self.cancelled.is_set():
            raise LoadCancelled

    def report(self, stage: Stage, current: int, total: int | None) -> None:
        """Tell the callback, then `check`. An exception from the callback ends the load."""
        if self.callback is not None:
            self.callback(Progress(self.model, stage, current, total))
        self.check()
