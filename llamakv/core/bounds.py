"""Check the collections that callers pass, where no context bounds them."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import TypeVar

from llamakv.core.errors import InvalidRequestError

T = TypeVar("T")

MOST_TO_TOKENIZE = 1 << 24
MOST_TO_EMBED = 1 << 20


def at_most(items: Iterable[T], most: int, what: str) -> list[T]:
    """As a list. An iterator may be endless."""
    if len(taken := list(islice(items, most + 1))) > most:
        raise InvalidRequestError(f"There are over {most:,} {what}. Pass fewer at a time.")
    return taken


def is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, bytes | bytearray | Mapping)
