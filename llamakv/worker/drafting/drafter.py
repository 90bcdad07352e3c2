"""What speculation asks of a source of draft tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from llamakv.native.batch import Slice
from llamakv.worker.request.state import Request
from llamakv.worker.step import RequestSlice

LEARNING = 0.12
"""How far one token moves a rate of acceptance."""
_HOPELESS = 0.15
_FIRST_RATE = 0.6
_RECOVERY = 0.002


class Drafter(ABC):
    """A source of guesses. It is asked for its chances first, and drafts only if they pay."""

    seconds_per_token = 0.0
    """What it takes to draft one."""
    reads_every_step = False
    """Whether `observe` takes from llama.cpp what the next step would overwrite."""

    @abstractmethod
    def chances(self, request: Request, most: int) -> list[float]:
        """For each token that it could draft, the chance that all up to it are accepted."""

    @abstractmethod
    def draft(self, request: Request, count: int) -> list[int]:
        """Up to `count` tokens to follow the request's."""

    def observe(  # noqa: B027
        self, slices: list[RequestSlice], before: Iterable[Slice] = ()
    ) -> None:
        """Called after a step with slices that their requests keep, and those that came first."""

    def finish(self, request: Request) -> None:  # noqa: B027
        """Called when a request has sampled its last token."""

    def tidy(self) -> None:  # noqa: B027
        """Called in idle time."""


def compound(rates: Iterable[float]) -> list[float]:
    """From each token's own rate to `Drafter.chances`, as far as there is hope."""
    chances = []
    chance = 1.0
    for rate in rates:
        chance *= min(rate, 0.999)
        if chance < _HOPELESS:
            break
        chances.append(chance)
    return chances


@dataclass(slots=True)
class _Record:
    rate: float = _FIRST_RATE
    draft: list[int] = field(default_factory=list)
    position: int = 0


class Acceptance:
    """How often each request accepts the tokens of a drafter that must compute them."""

    def __init__(self) -> None:
        self._records: WeakKeyDictionary[Request, _Record] = WeakKeyDictionary()

    def chances(self, request: Request, most: int) -> list[float]:
        record = self._records.setdefault(request, _Record())
        for guessed, sampled in zip(record.draft, request.tokens[record.position :], strict=False):
            record.rate += LEARNING * ((guessed == sampled) - record.rate)
            if guessed != sampled:
                break
        record.draft = []
        record.rate = min(record.rate + _RECOVERY, 1)  # Only a new try can show that it improved.
        return compound([record.rate] * most)

    def expect(self, request: Request, draft: list[int]) -> None:
        """Have a draft scored against what the request samples next."""
        record = self._records[request]
        record.draft = draft
        record.position = len(request.tokens)
