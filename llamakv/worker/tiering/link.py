"""The worker's way to one tier: its threads, and futures that wake the worker."""

import concurrent.futures
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from llamakv.cache.tiers.tier import Tier
from llamakv.core.options import Scope
from llamakv.core.threads import Executor, Task

T = TypeVar("T")

READERS = 3
PATIENCE_SECONDS = 3.0
"""How long a request waits for a tier that delivers nothing. Writes get five times as long."""


class Link:
    """One tier, with the threads that read and write it.

    Only reads may come from other threads than the worker. With no `wake`, the tier is RAM, and
    calls run on the spot.
    """

    def __init__(self, tier: Tier, wake: Callable[[], None] | None) -> None:
        self.tier = tier
        self._wake = wake
        self.erasure: Future[None] | None = None
        """The last reset. Reads have threads of their own, and must not overtake it."""
        self._readers = Executor(f"llamakv-{tier.name}-reader", READERS)
        self._starting = threading.Lock()
        self._writer = Executor(f"llamakv-{tier.name}-writer")
        self._progress = dict.fromkeys((self._readers, self._writer), 0.0)
        self._writes: deque[Future[Any]] = deque()

    @property
    def in_process(self) -> bool:
        return self._wake is None

    def read(self, function: Callable[[], T]) -> Future[T]:
        with self._starting:
            return self._run(self._readers, function)

    def write(self, function: Callable[[], T]) -> Future[T]:
        """Writes run in order."""
        if not self._is_writing():
            self._progress[self._writer] = time.monotonic()
        self._writes.append(self._run(self._writer, function))
        return self._writes[-1]

    def erase(self, scope: Scope) -> Future[None]:
        self.erasure = self.write(lambda: self.tier.erase(scope))
        return self.erasure

    def reads_stalled(self, since: float) -> bool:
        """Time that a read spends behind others, which are being served, does not count."""
        return time.monotonic() > max(since, self._progress[self._readers]) + PATIENCE_SECONDS

    def writes_stalled(self) -> bool:
        deadline = self._progress[self._writer] + 5 * PATIENCE_SECONDS
        if stalled := self._is_writing() and time.monotonic() > deadline:
            self.tier.fail(self.tier.writing, "it does not answer")
        return stalled

    def wait(self) -> bool:
        """Block until the writes are done. False if they have stalled."""
        while self._is_writing():
            if self.writes_stalled():
                return False
            concurrent.futures.wait([self._writes[-1]], 0.05)
        return True

    def close(self, timeout: float) -> None:
        self._writer.close(timeout)
        self._readers.close(timeout / READERS)

    def _is_writing(self) -> bool:
        while self._writes and self._writes[0].done():
            self._writes.popleft()
        return bool(self._writes)

    def _run(self, executor: Executor, function: Callable[[], T]) -> Future[T]:
        def run() -> None:
            task.run()
            self._progress[executor] = time.monotonic()
            if self._wake is not None:
                self._wake()

        task = Task(function)
        if self._wake is None:
            task.run()
        else:
            executor.put(run)
        return task.done
