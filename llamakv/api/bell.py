"""Wake those who wait for anything to change."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable

from llamakv.core.waiting import wait


class Bell:
    """Any thread may ring it, and so may a finalizer."""

    def __init__(self) -> None:
        self.rings = 0
        self._waiters: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._has_timer = False

    def ring(self, *_: object) -> None:
        """A waiter that comes back meanwhile waits for the next ring."""
        self.rings += 1
        with contextlib.suppress(queue.Empty):  # Another thread has woken them.
            for _waiter in range(self._waiters.qsize()):
                self._waiters.get_nowait()()

    def ring_in(self, seconds: float) -> None:
        """Unless an earlier such ring is still to come."""

        def ring() -> None:
            self._has_timer = False
            self.ring()

        if not self._has_timer:
            self._has_timer = True
            threading.Timer(seconds, ring).start()

    def call_after(self, rings: int, wake: Callable[[], None]) -> None:
        """Call `wake`, perhaps twice, once there have been more than so many rings."""
        self._waiters.put(wake)
        if self.rings != rings:
            wake()

    async def after(self, rings: int) -> None:
        await wait(functools.partial(self.call_after, rings))
