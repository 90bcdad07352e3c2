"""The view that a policy gets, which fetches from the worker only what the policy reads."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import overload

import numpy as np
from numpy.typing import NDArray

from llamakv.cache.drops import Mark, TokenMap
from llamakv.core.errors import InvalidRequestError
from llamakv.core.view import Span
from llamakv.native import cells
from llamakv.native.adapters import AdapterSet
from llamakv.native.attention import attention
from llamakv.native.cells import Floats
from llamakv.native.scratch import ScratchContexts

Fetch = Callable[[int, int], cells.Bytes]


class NothingComputed(BaseException):
    """Unwinds a policy that wants KV before there is any. No `Exception`, so that it gets out."""


class _Layers(Sequence[Floats]):
    """A layer is decoded when it is read: all of them as floats can be gigabytes."""

    def __init__(self, count: int, read: Callable[[int], Floats]) -> None:
        self._indices = range(count)
        self._read = read

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Floats: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Floats]: ...
    def __getitem__(self, index: int | slice) -> Floats | Sequence[Floats]:
        if isinstance(index, slice):
            return [self._read(n) for n in self._indices[index]]
        return self._read(self._indices[index])


class RequestView:
    """A request as its policy sees it.

    Implements `llamakv.core.view.View`. `fetch` gives the cells between two of the `cuts`.
    """

    def __init__(
        self,
        token_map: TokenMap,
        marks: list[Mark],
        max_context: int,
        cuts: list[int],
        fetch: Fetch,
        scratch: ScratchContexts,
        adapters: AdapterSet,
    ) -> None:
        self.tokens: NDArray[np.int64] = np.array(token_map.tokens, np.int64)
        self.tokens.flags.writeable = False
        self.computed = cuts[-1]
        self.max_context = max_context
        self._window = token_map
        self._marks = marks
        self._cuts = cuts
        self._fetch = fetch
        self._scratch = scratch
        self._adapters = adapters

    @cached_property
    def spans(self) -> list[Span]:
        spans = []
        end = len(self.tokens)
        for n, (role, position) in reversed(list(enumerate(self._marks))):
            start = self._window.resident(position)
            if start < end and (position >= 0 or not n):
                spans.append(Span(role, start, end))
                end = start
        return spans[::-1]

    @cached_property
    def keys(self) -> Sequence[Floats]:
        return self._layers("key")

    @cached_property
    def values(self) -> Sequence[Floats]:
        return self._layers("value")

    def attention(self, last: int = 32) -> Sequence[Floats]:
        if not isinstance(last, int) or not 0 < last <= 512:
            raise InvalidRequestError(f"attention(last={last!r}) takes from 1 to 512 tokens.")
        if self._scratch.recurrent:
            raise _unavailable("attention scores", "it has recurrent layers")
        if not self.computed:
            raise NothingComputed
        start = max(0, self.computed - last)
        earlier = np.arange(self.computed) < start
        pieces = [(a, b) for a, b in pairwise(self._cuts) if a < start]
        try:
            states = [cells.select(self._fetch(a, b), earlier) for a, b in pieces]
            tokens = self._window.tokens[start : self.computed]
            return attention(self._scratch, states, start, tokens, self._adapters)
        except ValueError as error:
            raise _unavailable("attention scores", str(error)) from error

    def _layers(self, kind: str) -> Sequence[Floats]:
        if not self.computed:
            raise NothingComputed
        try:
            pieces = [cells.parse(self._fetch(a, b)) for a, b in pairwise(self._cuts)]
        except ValueError as error:
            raise _unavailable(f"{kind}s", str(error)) from error
        sections = enumerate(pieces[0])
        layers = [(n, m) for n, found in sections for m in range(len(getattr(found, f"{kind}s")))]
        if not layers:
            raise _unavailable(f"{kind}s", "it keeps none")
        heads = self._scratch.head_sizes[kind]

        def read(layer: int) -> Floats:
            n, m = layers[layer]
            parts = [getattr(piece[n], f"{kind}s")[m].floats() for piece in pieces]
            whole = np.empty((self.computed, parts[0].shape[1]), np.float32)
            for piece, part in zip(pieces, parts, strict=True):
                whole[piece[n].cells[:, 0]] = part
            head = heads[min(n, len(heads) - 1)]  # The second section is the sliding window's.
            return whole.reshape(len(whole), -1, whole.shape[1] if whole.shape[1] % head else head)

        return _Layers(len(layers), read)


def _unavailable(what: str, cause: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"The policy reads {what}, which this model cannot show: {cause}. "
        "Use DropOldTurns, DropMiddle or SlidingWindow."
    )
