"""Threads that run jobs, for work that belongs on neither the event loop nor the worker.

`ThreadPoolExecutor` would refuse jobs once the main thread has ended, while others still run.
"""

import queue
import threading
from collections.abc import Callable


class Lane:
    """With one thread, jobs run in order. They must not raise. Callers hold one lock."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._name, self._most = name, threads
        self._threads: list[threading.Thread] = []

    def put(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if len(self._threads) < self._most:
            self._threads.append(threading.Thread(target=self._run, name=self._name, daemon=True))
            self._threads[-1].start()

    def close(self, timeout: float | None = None) -> None:
        """Wait for the jobs that are queued, for up to `timeout` seconds a thread."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(timeout)

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # Or it would keep its caller's objects alive until the next one.
