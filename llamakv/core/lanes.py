"""Threads for slow work, shared so that nobody's backlog holds up another's."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Hashable

from llamakv.core.threads import Executor


class Lanes:
    """A queue of functions for each lane. A lane runs one at a time, and lanes take turns.

    The functions must not raise.
    """

    def __init__(self, name: str, threads: int) -> None:
        self._executor = Executor(name, threads)
        self._jobs: dict[Hashable, deque[Callable[[], None]]] = {}
        self._changed = threading.Condition()

    def put(self, lane: Hashable, job: Callable[[], None]) -> None:
        with self._changed:
            jobs = self._jobs.setdefault(lane, deque())
            jobs.append(job)
            if len(jobs) == 1:
                self._executor.put(functools.partial(self._run_first, lane))

    def close(self) -> None:
        """Wait for the jobs that are queued."""
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs)
        self._executor.close()

    def _run_first(self, lane: Hashable) -> None:
        jobs = self._jobs[lane]
        jobs[0]()
        with self._changed:
            jobs.popleft()
            if jobs:
                self._executor.put(functools.partial(self._run_first, lane))
            else:
                del self._jobs[lane]
                self._changed.notify_all()
