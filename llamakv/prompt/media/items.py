"""Media that have been read, and where their cells lie in a prompt."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from llamakv.cache.spans import FIRST_CELL
from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import Settings
from llamakv.prompt.media.parts import Kind, Part

_check: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)


@dataclass(frozen=True, slots=True)
class MediaLayout:
    """An item as tokens: its cells, and the model's own tokens around them."""

    tokens: list[int]
    spans: list[tuple[int, int, int | None, bool]]
    """Each one's start and end, its positions if its cells share them, and whether it is causal."""


@dataclass(eq=False, slots=True)
class Item:
    """An image, a sound or a video that has been read."""

    name: str
    kind: Kind
    data: bytes
    digest: bytes
    layout: MediaLayout
    chunks: Any = None
    """The encoder's, while it works through the spans."""


@dataclass(frozen=True, slots=True)
class MediaSpan:
    """Cells `start` to `end` of a prompt are the `index`th span of an item."""

    start: int
    end: int
    positions: int | None
    causal: bool
    item: Item
    index: int


class Reader(Protocol):
    """What reads a prompt's media. The worker has one."""

    def read(self, parts: Mapping[str, Part], settings: Settings, most: int) -> dict[str, Item]:
        """Raises as soon as they have over `most` tokens. It may take seconds."""


@contextlib.contextmanager
def checking(check: Callable[[], None]) -> Iterator[None]:
    """Meanwhile this thread calls `check`, which may raise, before and while it reads media."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def check() -> None:
    _check.get()()


def place(tokens: list[int], items: Collection[Item]) -> tuple[list[MediaSpan], list[int]]:
    """The spans in a prompt, and where each item ends. A template may have moved them about."""
    spans: list[MediaSpan] = []
    ends = [0]
    unseen = list(items)
    for at, token in enumerate(tokens):
        if token >= FIRST_CELL and at >= ends[-1]:
            item, start = next(filter(None, (_match(tokens, at, i) for i in (*unseen, *items))))
            for index, (first, end, positions, causal) in enumerate(item.layout.spans):
                spans.append(MediaSpan(start + first, start + end, positions, causal, item, index))
            ends.append(start + len(item.layout.tokens))
            unseen = [other for other in unseen if other is not item]
    if unseen:
        raise InvalidRequestError(
            f"{unseen[0].name} is left out by the chat template. Put it in a user's message."
        )
    return spans, ends[1:]


def _match(tokens: list[int], at: int, item: Item) -> tuple[Item, int] | None:
    own = item.layout.tokens
    start = at - item.layout.spans[0][0]
    return (item, start) if tokens[start : start + len(own)] == own else None
