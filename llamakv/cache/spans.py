"""How media stand in a list of tokens, so that the tree and the tiers need not know of them.

A span is a run of cells that a projector encodes together: a picture, one of its tiles, a stretch
of sound. Each cell is an id above every vocabulary, with 30 bits of a hash of the content. A match
never ends inside a span, so two spans match only if all their bits do.
"""

import hashlib
import struct

FIRST_CELL = 1 << 31
_LAST_OF_SPAN = FIRST_CELL | 1 << 30
_HASH = (1 << 30) - 1

FEWEST_CELLS = 4
"""With fewer, an item's first span would have too few bits to rule a forgery out."""


def cell_ids(seed: bytes, count: int) -> list[int]:
    numbers = struct.unpack(f">{count}I", hashlib.shake_256(seed).digest(4 * count))
    ids = [FIRST_CELL | number & _HASH for number in numbers]
    ids[-1] |= _LAST_OF_SPAN
    return ids


def whole(tokens: list[int], length: int) -> int:
    """`length`, or the start of the span that it would cut."""
    while length > 0 and FIRST_CELL <= tokens[length - 1] < _LAST_OF_SPAN:
        length -= 1
    return length
