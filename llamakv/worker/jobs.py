"""Work for a running request that takes several passes of the worker's loop, and other threads."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from llamakv.core.results import FinishReason
from llamakv.worker.request.state import Request

T = TypeVar("T")
Job = Generator[bool, None, T]
"""Work that yields True after doing some, and False while it waits for another thread."""
Need = Callable[[Request], Job[FinishReason | None] | None]
"""The job that a request must go on before its next step, if any. Asking changes nothing."""

_TIME_SLICE_SECONDS = 0.01


class Jobs(dict[Request, Job[FinishReason | None]]):
    """The job that each request waits for, if any. Such a request is put into no step."""

    def __init__(self, wake: Callable[[], None]) -> None:
        super().__init__()
        self._wake = wake

    def end(self, request: Request) -> None:
        if (job := self.pop(request, None)) is not None:
            job.close()

    def end_all(self) -> None:
        for request in list(self):
            self.end(request)

    def advance(self) -> Iterator[tuple[Request, FinishReason | BaseException]]:
        """Work for about as long as a step takes. Yields the requests that must finish."""
        deadline = time.perf_counter() + _TIME_SLICE_SECONDS
        for request, job in list(self.items()):
            outcome: FinishReason | BaseException | None = None
            try:
                while next(job):
                    if time.perf_counter() > deadline:
                        self._wake()
                        break
                continue
            except StopIteration as stop:
                outcome = stop.value
            except BaseException as error:  # It may be from the request's own code.
                outcome = error
            del self[request]
            if outcome is not None:
                yield request, outcome
