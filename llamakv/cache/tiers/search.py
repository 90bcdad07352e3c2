"""Find the chunks of a store that cover a prompt."""

from collections.abc import Iterator
from dataclasses import dataclass

from llamakv.cache.tiers.keys import BLOCK, Keys, block_start, end_of, shared_tokens, turn_of
from llamakv.cache.turns import TurnMark
from llamakv.core.store import Chunk, Store

# An old turn's checkpoint stays if it saves this many tokens, for the sake of edits far back.
_SPACING = 2048


@dataclass(frozen=True, slots=True)
class Hit:
    """A chunk, whose tokens are the prompt's up to `end`. It may go on with others."""

    chunk: Chunk
    end: int


def find_cells(store: Store, keys: Keys, position: int) -> list[Hit]:
    """Consecutive parts, from the one that holds `position` to where the store has no more."""
    parts: list[Hit] = []
    for first in range(block_start(position), len(keys.tokens), BLOCK):
        found = _cover(store, keys.of(min(first + BLOCK, len(keys.tokens))), first)
        parts += [part for part in found if part.end > position]
        if not found or found[-1].end < first + BLOCK:
            break
    return parts


def find_checkpoint(store: Store, keys: Keys, after: int, end: int) -> Hit | None:
    """The last checkpoint that is past `after`, and not past `end`."""
    while end > after:
        key = keys.of(end, checkpoint=True)
        first = block_start(end - 1)
        below = next((chunk for chunk in store.around(key) if chunk.key <= key), None)
        end = first + (0 if below is None else shared_tokens(key, below.key))
        if below is not None and key.startswith(below.key):
            return Hit(below, end) if end > after else None
    return None


def find_superseded(store: Store, keys: Keys, turn: TurnMark) -> Iterator[TurnMark]:
    """The earlier turns whose checkpoints the chat has moved past, latest first."""
    last = find_checkpoint(store, keys, 0, turn.position - 1)
    while last is not None:
        if (old := turn_of(last.chunk)) is None:
            last = find_checkpoint(store, keys, 0, last.end - 1)
            continue
        # Templates rewrite all of a turn's rounds when the next begins. It resumes before them.
        if turn.after_tool and not old.after_tool:
            return
        earlier = find_checkpoint(store, keys, 0, min(old.position, last.end) - 1)
        if last.end - (0 if earlier is None else earlier.end) >= _SPACING:
            return
        yield old
        last = earlier


def _cover(store: Store, key: bytes, first: int) -> list[Hit]:
    """The parts of one block: the nearest chunk, and those of its ancestors that start earlier."""
    near = store.around(key)
    best = max(near, key=lambda chunk: (shared_tokens(key, chunk.key), -chunk.start), default=None)
    if best is None:
        return []
    parts: list[Hit] = []
    chunk: Chunk | None = best
    end = first + shared_tokens(key, best.key)
    for _ in range(BLOCK + 1):
        if end == first:
            return parts[::-1]
        if chunk is None or chunk.start < first or first + shared_tokens(key, chunk.key) < end:
            break
        if chunk.start < end <= end_of(chunk):
            parts.append(Hit(chunk, end))
            end = chunk.start
        if end > first:
            chunk = _parent(store, chunk)
    store.delete(best.key)  # An orphan would hide whatever is written in its place.
    return []


def _parent(store: Store, chunk: Chunk) -> Chunk | None:
    near = () if chunk.parent is None else store.around(chunk.parent)
    return next((other for other in near if other.key == chunk.parent), None)
