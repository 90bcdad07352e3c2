"""Memory to read chunks into. New pages can cost more time than the read that fills them."""

import weakref
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_SIZE_STEP = 64 << 10
"""Sizes are rounded up to it, so that chunks whose headers differ can share a buffer."""


class Buffers:
    """A buffer is lent again once nothing refers to its bytes. For any thread.

    Only those that are lent keep the spare ones alive, so none stays after a restore.
    """

    def __init__(self) -> None:
        self._spares: Callable[[], deque[NDArray[np.uint8]] | None] = lambda: None

    def lend(self, size: int) -> memoryview:
        if (spares := self._spares()) is None:
            spares = deque()
            self._spares = weakref.ref(spares)
        try:
            whole = spares.pop()
        except IndexError:
            whole = None
        if whole is None or len(whole) < size:
            whole = np.empty(size + -size % _SIZE_STEP, np.uint8)  # numpy asks for huge pages.
        # A view of a slice would refer to `whole` itself, and let this array go too early.
        lent = np.frombuffer(whole.data, np.uint8, size)
        weakref.finalize(lent, spares.append, whole)
        return lent.data
