"""The KV pool: hands out sequences with the longest reusable prefix, and evicts idle ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakSet, WeakValueDictionary

from llamakv.cache.memory import Memory
from llamakv.cache.spans import whole
from llamakv.cache.tree import PrefixTree, Sequence, past_other_ends, require
from llamakv.cache.turns import TurnMark
from llamakv.core.options import Scope


@dataclass(eq=False)
class Pin:
    """Tokens that leave the pool only when a request could not run otherwise."""

    salt: str | None
    place: tuple[bytes, list[int]] = field(default_factory=lambda: (b"", []))
    """The name of their private tree, if any, and the tokens. Another thread may replace it."""


class Pool:
    """The KV cells and their sequences.

    Changes the model's memory and the trees together, so that they always agree.
    """

    def __init__(self, memory: Memory, cells: int, sequences: int) -> None:
        self.memory = memory
        self.capacity = cells
        self.used_cells = 0
        self.sequences: dict[int, Sequence] = {}
        self.pins: WeakSet[Pin] = WeakSet()
        self.on_release: Callable[[Sequence, bool, TurnMark | None], None] = lambda *_: None
        """Called with each sequence that is kept: whether it is worth storing, and its turn."""
        self.on_evict: Callable[[Sequence], None] = lambda _: None
        """Called before an idle sequence loses cells for want of room."""
        self._ids = range(sequences)
        self._trees: WeakValueDictionary[tuple[str | None, bytes, bytes], PrefixTree]
        self._trees = WeakValueDictionary()
        self._clock = 0

    @property
    def is_full(self) -> bool:
        """Whether one more sequence would push another out."""
        return len(self.sequences) == len(self._ids)

    @property
    def sequences_per_turn(self) -> int:
        """How many a turn leaves behind: with checkpoints, one before its reply and one after."""
        return 1 if self.memory.can_roll_back else 2

    def tree(
        self, salt: str | None, private: bytes = b"", adapter_digest: bytes = b""
    ) -> PrefixTree:
        """The tree that all requests under this salt and adapter share, or a private one."""
        return self._trees.setdefault(
            (salt, private, adapter_digest),
            PrefixTree(keeps=True, salt=salt, private=private, adapter_digest=adapter_digest),
        )

    def trees(self, salt: str | None, private: bytes = b"") -> list[PrefixTree]:
        """One for each adapter that is in use."""
        return [t for t in self._trees.values() if (t.salt, t.private) == (salt, private)]

    def acquire(self, tree: PrefixTree, tokens: list[int]) -> Sequence:
        """A sequence that holds as much of `tokens` as the pool can give.

        The caller must not have every sequence id in use.
        """
        length, source = self.best(tree, tokens)
        if source is not None and not source.in_use:
            # Going on in place loses nothing, unless the old end is the only point to resume from.
            goes_on = length == len(source.tokens) and self.memory.can_roll_back
            if goes_on or (self.is_full and source is self._cheapest_first()[0]):
                if not goes_on:
                    self._evict(source, length)
                source.in_use = True
                source.reused = length
                return source
        sequence = self._new(tree)
        if source is not None:
            self._share(source, sequence, length)
            sequence.reused = length
        return sequence

    def checkpoint(
        self, sequence: Sequence, *, lasting: bool = True, turn: TurnMark | None = None
    ) -> None:
        """Keep the sequence's end as a point to resume from, where going on would lose it."""
        room = not self.is_full or self._idle()
        if room and sequence.tree.keeps and not self.memory.can_roll_back:
            fork = self._new(sequence.tree)
            self._share(sequence, fork, len(sequence.tokens))
            self.release(fork, lasting=lasting, turn=turn)

    def fork(self, sequence: Sequence) -> Sequence | None:
        """A copy to `rewind` to, which the caller must `drop`. None if no id can be spared."""
        if self.is_full and not set(self._idle()) - self.pinned().keys():
            return None
        fork = self._new(sequence.tree)
        self._share(sequence, fork, len(sequence.tokens))
        return fork

    def rewind(self, sequence: Sequence, fork: Sequence) -> None:
        self.truncate(sequence, 0)
        self._share(fork, sequence, len(fork.tokens))

    def drop(self, sequence: Sequence) -> None:
        self.truncate(sequence, 0)
        del self.sequences[sequence.id]

    def best(self, tree: PrefixTree, tokens: list[int]) -> tuple[int, Sequence | None]:
        """The longest start of `tokens` that can be resumed from, and a sequence that holds it."""
        resumable = (m for m in tree.matches(tokens) if self.memory.can_resume(m[1].id, m[0]))
        return next(resumable, (0, None))

    def catch_up(self, sequence: Sequence, tokens: list[int]) -> None:
        """Move a sequence ahead, if another has computed more of `tokens` in the meantime."""
        length, source = self.best(sequence.tree, tokens)
        if source is not None and length > len(sequence.tokens):
            self.truncate(sequence, 0)
            self._share(source, sequence, length)
            sequence.reused = length

    def extend(self, sequence: Sequence, tokens: list[int]) -> None:
        """Record tokens that a step has just computed."""
        sequence.tree.extend(sequence, tokens)
        self.used_cells += len(tokens)

    def truncate(self, sequence: Sequence, length: int) -> None:
        if length < len(sequence.tokens) or not length:
            self.memory.truncate(sequence.id, length)
            self.used_cells -= sequence.tree.truncate(sequence, length)

    def trim(self, sequence: Sequence) -> None:
        """Let go of an unfinished span of media, from which nothing can resume."""
        if (length := whole(sequence.tokens, len(sequence.tokens))) < len(sequence.tokens):
            self.truncate(sequence, length if self.memory.can_roll_back else 0)

    def roll_back(self, sequence: Sequence) -> None:
        """Take back the cells that a step or a load added, and that were never recorded."""
        if self.memory.can_roll_back:
            self.memory.truncate(sequence.id, len(sequence.tokens))
            self.trim(sequence)
        else:
            self.truncate(sequence, 0)

    def release(
        self, sequence: Sequence, *, lasting: bool = True, turn: TurnMark | None = None
    ) -> None:
        """Keep a sequence for reuse, without keeping the same tokens twice."""
        self.trim(sequence)
        self._clock += 1
        sequence.in_use, sequence.last_used = False, self._clock
        if not sequence.tokens:
            self.drop(sequence)
            return
        if sequence.tree.keeps:
            self.on_release(sequence, lasting and not sequence.tree.private, turn)
        for length, other in sequence.tree.matches(sequence.tokens):
            if other is sequence or other.in_use:
                continue
            if length == len(other.tokens) and self.memory.can_resume(sequence.id, length):
                self.drop(other)
            elif length == len(sequence.tokens) and self.memory.can_resume(other.id, length):
                other.last_used = self._clock
                other.reused = max(other.reused, sequence.reused)
                self.drop(sequence)
                return

    def make_room(self, cells: int, *, pinned: bool = False) -> bool:
        """Free cells from the ends of the least recently used idle sequences. False if too few."""
        while (missing := self.used_cells + cells - self.capacity) > 0:
            floors = self.pinned()
            loose = [s for s in self._idle() if len(s.tokens) > floors.get(s, 0)]
            if not (victims := loose or (self._idle() if pinned else [])):
                return False
            victim = min(victims, key=lambda s: s.last_used)
            keep = whole(victim.tokens, len(victim.tokens) - missing)
            if missing >= victim.own_cells or not self.memory.can_resume(victim.id, keep):
                keep = 0
            if loose:
                keep = max(keep, floors.get(victim, 0))
            self._evict(victim, keep)
            if not keep:
                self.drop(victim)
        return True

    def pinned(self) -> dict[Sequence, int]:
        """The sequences that hold pinned tokens, with how many."""
        floors: dict[Sequence, int] = {}
        for pin in self.pins:
            private, tokens = pin.place
            for matches in (tree.matches(tokens) for tree in self.trees(pin.salt, private)):
                if holders := [m for m in matches if self.memory.can_resume(m[1].id, m[0])]:
                    length, holder = max(holders, key=lambda m: (m[0], not m[1].in_use))
                    floors[holder] = max(length, floors.get(holder, 0))
        return floors

    def next_to_go(self, margin: float = 0) -> list[Sequence]:
        """The idle sequences that one more turn, or a quarter of the pool, would push out.

        `margin` is a further share of the pool's sequences and cells.
        """
        ids, room = len(self._ids), self.capacity // 4 + int(margin * self.capacity)
        missing = len(self.sequences) + self.sequences_per_turn + int(margin * ids) - ids
        victims = self._cheapest_first()[:missing] if missing > 0 else []
        if (spare := self.capacity - self.used_cells) < room:
            floors = self.pinned()
            for sequence in sorted(self._idle(), key=lambda s: s.last_used):
                if spare < room and sequence not in floors:
                    victims.append(sequence)
                    spare += sequence.own_cells
        return victims

    def retire(self, scope: Scope) -> None:
        """Forget the sequences of the salts in scope. Those in use go when they are released."""
        for name in [name for name in list(self._trees) if scope in (..., name[0])]:
            if (tree := self._trees.pop(name, None)) is not None:
                tree.keeps = False
                self.drop_idle(tree)

    def drop_idle(self, tree: PrefixTree) -> None:
        for sequence in self._idle():
            if sequence.tree is tree:
                self.drop(sequence)

    def check(self) -> None:
        """Raise AssertionError unless the trees say exactly what the memory holds."""
        sequences = list(self.sequences.values())
        trees = {*self._trees.values(), *(s.tree for s in sequences)}
        cells = sum(tree.check([s for s in sequences if s.tree is tree]) for tree in trees)
        require(cells == self.used_cells <= self.capacity, "the count of cells is wrong")
        for n in self._ids:
            recorded = len(self.sequences[n].tokens) if n in self.sequences else 0
            require(self.memory.length(n) == recorded, f"sequence {n} has another length")

    def _new(self, tree: PrefixTree) -> Sequence:
        if self.is_full:
            self._evict(victim := self._cheapest_first()[0], 0)
            self.drop(victim)
        sequence = Sequence(next(n for n in self._ids if n not in self.sequences), tree, tree.root)
        self.sequences[sequence.id] = sequence
        return sequence

    def _evict(self, sequence: Sequence, keep: int) -> None:
        if sequence.tree.keeps:
            self.on_evict(sequence)
        self.truncate(sequence, keep)

    def _share(self, source: Sequence, target: Sequence, length: int) -> None:
        self.memory.share(source.id, target.id, length)
        source.tree.share(source, target, length)
        if 2 * length > len(source.tokens):  # A shared template header is no sign of value.
            source.last_used = self._clock

    def _idle(self) -> list[Sequence]:
        return [sequence for sequence in self.sequences.values() if not sequence.in_use]

    def _cheapest_first(self) -> list[Sequence]:
        floors, losses = self.pinned(), self._losses()
        now = self._clock + 1
        return sorted(self._idle(), key=lambda s: (s in floors, losses[s] / (now - s.last_used)))

    def _losses(self) -> dict[Sequence, int]:
        """The tokens that would have to be computed again to get back to each sequence's end."""
        if self.memory.can_roll_back:
            return {sequence: sequence.own_cells for sequence in self.sequences.values()}
        return past_other_ends(self.sequences.values())
