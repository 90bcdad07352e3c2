"""What an overflow policy sees."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Span:
    """A message's tokens: from where its text starts to where the next one's does."""

    role: str
    start: int
    end: int


class View(Protocol):
    """A request's resident tokens. Keys, values and attention cost nothing until they are read."""

    @property
    def tokens(self) -> "NDArray[np.int64]": ...

    @property
    def computed(self) -> int:
        """How many of the tokens have keys and values. The rest are still to be read."""

    @property
    def max_context(self) -> int:
        """The most that may be resident. For `compact`, the number that are."""

    @property
    def spans(self) -> Sequence[Span]:
        """The messages that have tokens left, in order. Empty for `complete`."""

    @property
    def keys(self) -> "Sequence[NDArray[np.float32]]":
        """For each attention layer, an array of (computed, KV heads, head size), after RoPE."""

    @property
    def values(self) -> "Sequence[NDArray[np.float32]]": ...

    def attention(self, last: int = 32) -> "Sequence[NDArray[np.float32]]":
        """For each attention layer, the last computed tokens' weights: (heads, last, computed)."""


Policy = Callable[[View], Iterable[int]]
"""Returns the indices of the tokens to keep."""
