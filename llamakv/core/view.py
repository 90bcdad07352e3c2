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
    """The message's role."""
    start: int
    """The index of its first token in `View.tokens`."""
    end: int
    """The index after its last."""


class View(Protocol):
    """A request's resident tokens. Keys, values and attention cost nothing until they are read."""

    @property
    def tokens(self) -> "NDArray[np.int64]":
        """The ids of the resident tokens. A policy returns indices into these."""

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
    def values(self) -> "Sequence[NDArray[np.float32]]":
        """The values, shaped like `keys`."""

    def attention(self, last: int = 32) -> "Sequence[NDArray[np.float32]]":
        """For each attention layer, the last computed tokens' weights: (heads, last, computed).

        Args:
            last: How many tokens, from 1 to 512.

        Raises:
            InvalidRequestError: The model cannot show its attention.
        """


Policy = Callable[[View], Iterable[int]]
"""A function that takes a `View`, and returns the indices of the tokens to keep."""
