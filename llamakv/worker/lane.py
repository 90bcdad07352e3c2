"""A thread that runs jobs in order, for work that belongs on neither the event loop nor the worker.

`ThreadPoolExecutor` would refuse jobs once the main thread has ended, while others still run.
"""

import queue
import threading
from collections.abc import Callable


class Lane:
    """Jobs must not raise. The thread starts with the first job. Callers hold one lock."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def put(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        """Wait for the jobs that are queued."""
        if self._thread.ident is not None:
            self._jobs.put(None)
            self._thread.join()

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # Or it would keep its caller's objects alive until the next one.
