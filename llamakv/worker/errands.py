"""Work for a running request that takes several turns of the worker's loop, and other threads."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from llamakv.results import FinishReason
from llamakv.worker.request import Request

T = TypeVar("T")
Steps = Generator[bool, None, T]
"""Work that yields True after doing some, and False while it waits for another thread."""
Need = Callable[[Request], Steps[FinishReason | None] | None]
"""The errand that a request must go on before its next step, if any. Asking changes nothing."""

_TURN_SECONDS = 0.01


class Errands(dict[Request, Steps[FinishReason | None]]):
    """A request that is out on one is put into no step."""

    def __init__(self, wake: Callable[[], None]) -> None:
        super().__init__()
        self._wake = wake

    def end(self, request: Request) -> None:
        if (steps := self.pop(request, None)) is not None:
            steps.close()

    def end_all(self) -> None:
        for request in list(self):
            self.end(request)

    def advance(self) -> Iterator[tuple[Request, FinishReason | BaseException]]:
        """Work for about as long as a step takes. Yields the requests that must finish."""
        deadline = time.perf_counter() + _TURN_SECONDS
        for request, steps in list(self.items()):
            outcome: FinishReason | BaseException | None = None
            try:
                while next(steps):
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
