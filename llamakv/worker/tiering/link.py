"""The worker's way to one tier: its threads, and futures that wake the worker."""

import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from llamakv.cache.tiers.tier import Tier
from llamakv.worker.commands import Call
from llamakv.worker.lane import Lane

T = TypeVar("T")

READERS = 3
PATIENCE_SECONDS = 3.0
"""How long a request, or closing, waits for a tier that delivers nothing."""


class Link:
    """For the worker alone. With no `wake`, the tier is RAM, and calls run on the spot."""

    def __init__(self, tier: Tier, wake: Callable[[], None] | None) -> None:
        self.tier, self._wake = tier, wake
        self.erasure: Future[None] | None = None
        """The last reset. Reads have threads of their own, and must not overtake it."""
        self._readers = Lane(f"llamakv-{tier.name}-reader", READERS)
        self._writer = Lane(f"llamakv-{tier.name}-writer")
        self._writes: list[Future[Any]] = []

    def read(self, function: Callable[[], T]) -> Future[T]:
        return self._run(self._readers, function)

    def write(self, function: Callable[[], T]) -> Future[T]:
        """Writes run in order."""
        self._writes = [write for write in self._writes if not write.done()]
        self._writes.append(self._run(self._writer, function))
        return self._writes[-1]

    def wait(self) -> bool:
        """Block until the writes are done. False if they have stopped making progress."""
        for write in self._writes:
            if not concurrent.futures.wait([write], 3 * PATIENCE_SECONDS).done:
                self.tier.fail(self.tier.writing, "it does not answer")
                return False
        return True

    def close(self, timeout: float) -> None:
        self._writer.close(timeout)
        self._readers.close(timeout / READERS)

    def _run(self, lane: Lane, function: Callable[[], T]) -> Future[T]:
        call, wake = Call(function), self._wake
        if wake is None:
            call.run()
        else:
            call.done.add_done_callback(lambda _: wake())
            lane.put(call.run)
        return call.done
