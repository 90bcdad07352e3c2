"""Limits on input that no context bounds."""

from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

from llamakv.errors import InvalidRequestError

T = TypeVar("T")

MOST_TO_TOKENIZE = 1 << 24
MOST_TO_EMBED = 1 << 20


def at_most(items: Iterable[T], most: int, what: str) -> list[T]:
    """As a list. An iterator may be endless."""
    if len(taken := list(islice(items, most + 1))) > most:
        raise InvalidRequestError(f"There are over {most:,} {what}. Pass fewer at a time.")
    return taken
