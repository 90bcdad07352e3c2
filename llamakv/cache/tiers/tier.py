"""A store as the engine uses it: by tokens, with its bytes verified and its faults contained."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from llamakv.cache.tiers import envelope
from llamakv.cache.tiers.keys import Keys, is_checkpoint, reply_key, tenant_of
from llamakv.cache.tiers.search import Hit, find_cells, find_checkpoint, find_superseded
from llamakv.cache.turns import TurnMark
from llamakv.core.options import Scope
from llamakv.core.store import Chunk, Store

_logger = logging.getLogger("llamakv")

_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 2.0, 60.0


@dataclass(frozen=True, slots=True)
class Found:
    """What a tier has of a prompt."""

    parts: list[Hit] = field(default_factory=list)
    """What to restore, in order. The last one ends where the model can resume."""
    matched: int = 0
    """Where the prompt leaves the nearest stored one."""


class _Rest:
    """After a failure a store is left alone, for twice as long each time."""

    def __init__(self) -> None:
        self._until = 0.0
        self._seconds = _FIRST_REST_SECONDS

    def is_over(self) -> bool:
        return time.monotonic() >= self._until

    def begin(self) -> None:
        if self.is_over():
            self._until = time.monotonic() + self._seconds
            self._seconds = min(2 * self._seconds, _LONGEST_REST_SECONDS)

    def forgive(self) -> None:
        if self.is_over():
            self._seconds = _FIRST_REST_SECONDS


class Tier:
    """A store, with what guards against its faults.

    No method raises, except `erase`. Any thread may call them.

    `model` is a digest of all that shapes KV, besides the salt, the variant and the tokens. A tier
    that is not `sealed` never leaves the process. One that is not `salted` has a single owner.
    """

    def __init__(
        self,
        store: Store,
        model: bytes,
        *,
        checkpoints: bool,
        secret: bytes | None = None,
        sealed: bool = True,
        salted: bool = True,
    ) -> None:
        self.name = store.name
        self.checkpoints = checkpoints
        self.size = self.faults = 0
        self.quiet = False
        self.reading = _Rest()
        self.writing = _Rest()
        self._store = store
        self._model = model
        self._secret = secret
        self._sealed = sealed
        self._salted = salted
        self._warned: dict[str, object] = {}

    def keys(self, salt: str | None, tokens: list[int], variant: bytes = b"") -> Keys:
        return Keys(self._model + variant, salt if self._salted else None, tokens)

    def find(self, keys: Keys, position: int) -> Found:
        """What the store has for a sequence that holds the first `position` tokens."""
        with self._guard(self.reading):
            parts = find_cells(self._store, keys, position)
            matched = parts[-1].end if parts else 0
            if not self.checkpoints:
                return Found(parts, matched)
            if (last := find_checkpoint(self._store, keys, position, matched)) is None:
                return Found([], matched)
            needed = (part for part in parts if part.chunk.start < last.end)
            return Found([*(Hit(p.chunk, min(p.end, last.end)) for p in needed), last], matched)
        return Found()

    def read(self, chunk: Chunk) -> memoryview | None:
        """A chunk's state, fit for native code to parse."""
        with self._guard(self.reading):
            try:
                if (data := self._store.read(chunk.key)) is not None:
                    if not self._sealed:
                        return memoryview(data)
                    return envelope.unseal(chunk, data, self._secret)
                if any(near.key == chunk.key for near in self._store.around(chunk.key)):
                    self._store.delete(chunk.key)  # Or it would never be written again.
            except envelope.DamagedError as error:
                self.discard(chunk, str(error))
        return None

    def held(self, keys: Keys, *, touch: bool) -> list[Hit] | None:
        """All that it has of these tokens, and their checkpoint. None if it cannot be written."""
        with self._guard(self.writing):
            parts = find_cells(self._store, keys, 0)
            end = len(keys.tokens)
            if self.checkpoints and (last := find_checkpoint(self._store, keys, end - 1, end)):
                parts.append(last)
            if touch and parts:
                self._store.touch([replace(p.chunk, hits=p.chunk.hits + 1) for p in parts])
            return parts
        return None

    def write(self, chunk: Chunk, state: bytes) -> bool:
        with self._guard(self.writing):
            data = envelope.seal(chunk, state, self._secret) if self._sealed else state
            written = self._store.write(chunk, data)
            self.size = self._store.size()
            self.writing.forgive()
            return written
        return False

    def supersede(self, keys: Keys, turn: TurnMark) -> None:
        """Remove the checkpoints that this turn's have made needless."""
        with self._guard(self.writing):
            for old in find_superseded(self._store, keys, turn):
                self._store.delete(keys.of_turn(old))
            self.size = self._store.size()

    def read_reply(self, salt: str | None, history: bytes) -> memoryview | None:
        key = reply_key(self._model, salt, history)
        with self._guard(self.reading):
            for chunk in self._store.around(key):
                if chunk.key == key:
                    return self.read(chunk)
        return None

    def write_reply(
        self, salt: str | None, history: bytes, after: bytes | None, ids: bytes
    ) -> None:
        """The reply `after` which it comes is its parent, so that a history ages from its end."""
        key = reply_key(self._model, salt, history)
        parent = None if after is None else reply_key(self._model, salt, after)
        if not self.write(Chunk(key, parent, 0), ids) and parent and self.writing.is_over():
            self.write(Chunk(key, None, 0), ids)

    def measure(self) -> None:
        with self._guard(self.writing):
            self.size = self._store.size()

    def discard(self, chunk: Chunk, cause: str) -> None:
        kind = "checkpoint" if is_checkpoint(chunk) else "chunk"
        self._warn("damage", f"holds a damaged {kind}: {cause}. Its tokens are computed again")
        with contextlib.suppress(Exception):  # It is verified whenever it is read.
            self._store.delete(chunk.key)

    def erase(self, scope: Scope) -> None:
        self._store.delete(b"" if scope is ... else tenant_of(scope))
        self.size = self._store.size()

    def fail(self, rest: _Rest, cause: object) -> None:
        rest.begin()
        self._warn("failure", f"failed: {cause}. Until it works, tokens are computed without it")

    @contextlib.contextmanager
    def _guard(self, rest: _Rest) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(rest, f"{type(error).__name__}: {str(error).rstrip('.')}")

    def _warn(self, kind: str, message: str) -> None:
        self.faults += 1
        first = self._warned.setdefault(kind, mark := object()) is mark
        level = logging.WARNING if first and not self.quiet else logging.DEBUG
        _logger.log(level, "The %s cache %s.", self.name, message)


class Extension:
    """Makes a tier hold one list of tokens. One thread calls it, and another may watch."""

    def __init__(self, tier: Tier, keys: Keys, turn: TurnMark | None = None) -> None:
        self.length = 0
        self.lacks_checkpoint = tier.checkpoints
        self.refused = False
        self._tier = tier
        self._keys = keys
        self._turn = turn
        self._parts: list[Hit] = []

    @property
    def is_whole(self) -> bool:
        return self.length == len(self._keys.tokens) and not self.lacks_checkpoint

    def look(self, *, touch: bool) -> None:
        parts = self._tier.held(self._keys, touch=touch)
        self.refused = parts is None
        if parts and is_checkpoint(parts[-1].chunk):
            self.lacks_checkpoint = False
            parts.pop()
        if parts:
            self._parts, self.length = parts, parts[-1].end

    def add_cells(self, start: int, end: int, state: bytes) -> None:
        if end > self.length and (chunk := self._add(self._keys.of(end), start, start, state)):
            self._parts.append(Hit(chunk, end))
            self.length = end

    def add_checkpoint(self, state: bytes) -> None:
        if not self.lacks_checkpoint:
            return
        end = len(self._keys.tokens)
        key = self._keys.of(end, checkpoint=True)
        if (turn := self._turn) is None:
            self.lacks_checkpoint = self._add(key, end - 1, end, state) is None
            return
        # Deleting by a checkpoint's key would take later ones too, so they go with a parent.
        mark = self._add(self._keys.of_turn(turn), turn.position - 1, turn.position, b"")
        if mark and end == self.length and self._tier.write(Chunk(key, mark.key, end - 1), state):
            self.lacks_checkpoint = False
            self._tier.supersede(self._keys, turn)

    def _add(self, key: bytes, start: int, follows: int, state: bytes) -> Chunk | None:
        """Write a chunk that needs the first `follows` cells."""
        parents = (p.chunk.key for p in reversed(self._parts) if p.chunk.start < follows <= p.end)
        chunk = Chunk(key, next(parents, None), start)
        self.refused = self.refused or follows > self.length or not self._tier.write(chunk, state)
        return None if self.refused else chunk
