"""The KV pool: hands out sequences with the longest reusable prefix, and evicts idle ones."""

from collections.abc import Iterable
from weakref import WeakValueDictionary

from llamakv.cache.memory import Memory
from llamakv.cache.tree import PrefixTree, Sequence, require
from llamakv.options import Scope


class Pool:
    """Changes the model's memory and the trees together, so that they always agree."""

    def __init__(self, memory: Memory, cells: int, sequences: int) -> None:
        self.memory = memory
        self.capacity = cells
        self.used_cells = 0
        self.sequences: dict[int, Sequence] = {}
        self._ids = range(sequences)
        self._trees: WeakValueDictionary[str | None, PrefixTree] = WeakValueDictionary()
        self._clock = 0

    def tree(self, salt: str | None) -> PrefixTree:
        """The tree that all requests under this salt share."""
        return self._trees.setdefault(salt, PrefixTree(keeps=True))

    def acquire(self, tree: PrefixTree, tokens: list[int]) -> Sequence:
        """A sequence that holds as much of `tokens` as the pool can give.

        The caller must not have every sequence id in use.
        """
        length, source = self._best(tree, tokens)
        full = len(self.sequences) == len(self._ids)
        if source is not None and not source.in_use:
            # Going on in place loses nothing, unless the old end is the only point to resume from.
            goes_on = length == len(source.tokens) and self.memory.can_roll_back
            if goes_on or (full and source is self._cheapest_idle()):
                self.truncate(source, length)
                source.in_use = True
                return source
        if full:
            self._drop(self._cheapest_idle())
        sequence = Sequence(next(n for n in self._ids if n not in self.sequences), tree, tree.root)
        self.sequences[sequence.id] = sequence
        if source is not None:
            self._share(source, sequence, length)
        return sequence

    def catch_up(self, sequence: Sequence, tokens: list[int]) -> None:
        """Move a sequence ahead, if another has computed more of `tokens` in the meantime."""
        length, source = self._best(sequence.tree, tokens)
        if source is not None and length > len(sequence.tokens):
            self.truncate(sequence, 0)
            self._share(source, sequence, length)

    def extend(self, sequence: Sequence, tokens: list[int]) -> None:
        """Record tokens that a step has just computed."""
        sequence.tree.extend(sequence, tokens)
        self.used_cells += len(tokens)

    def truncate(self, sequence: Sequence, length: int) -> None:
        if length < len(sequence.tokens) or not length:
            self.memory.truncate(sequence.id, length)
            self.used_cells -= sequence.tree.truncate(sequence, length)

    def release(self, sequence: Sequence) -> None:
        """Keep a sequence for reuse, without keeping the same tokens twice."""
        self._clock += 1
        sequence.in_use, sequence.last_used = False, self._clock
        if not sequence.tokens:
            self._drop(sequence)
            return
        for length, other in sequence.tree.matches(sequence.tokens):
            if other is sequence or other.in_use:
                continue
            if length == len(other.tokens) and self.memory.can_resume(sequence.id, length):
                self._drop(other)
            elif length == len(sequence.tokens) and self.memory.can_resume(other.id, length):
                other.last_used = self._clock
                self._drop(sequence)
                return

    def make_room(self, cells: int) -> bool:
        """Free cells from the ends of the least recently used idle sequences. False if too few."""
        while (missing := self.used_cells + cells - self.capacity) > 0:
            victim = min(self._idle(), key=lambda s: s.last_used, default=None)
            if victim is None:
                return False
            keep = len(victim.tokens) - missing
            if missing < victim.own_cells and self.memory.can_resume(victim.id, keep):
                self.truncate(victim, keep)
            else:
                self._drop(victim)
        return True

    def retire(self, scope: Scope) -> None:
        """Forget the sequences of the salts in scope. Those in use go when they are released."""
        for name in list(self._trees) if scope is ... else [scope]:
            if (tree := self._trees.pop(name, None)) is not None:
                tree.keeps = False
                self.drop_idle(tree)

    def drop_idle(self, tree: PrefixTree) -> None:
        for sequence in self._idle():
            if sequence.tree is tree:
                self._drop(sequence)

    def check(self) -> None:
        """Raise AssertionError unless the trees say exactly what the memory holds."""
        sequences = list(self.sequences.values())
        trees = {*self._trees.values(), *(s.tree for s in sequences)}
        cells = sum(tree.check([s for s in sequences if s.tree is tree]) for tree in trees)
        require(cells == self.used_cells <= self.capacity, "the count of cells is wrong")
        for n in self._ids:
            recorded = len(self.sequences[n].tokens) if n in self.sequences else 0
            require(self.memory.length(n) == recorded, f"sequence {n} has another length")

    def _best(self, tree: PrefixTree, tokens: list[int]) -> tuple[int, Sequence | None]:
        resumable = (m for m in tree.matches(tokens) if self.memory.can_resume(m[1].id, m[0]))
        return next(resumable, (0, None))

    def _share(self, source: Sequence, target: Sequence, length: int) -> None:
        self.memory.share(source.id, target.id, length)
        source.tree.share(source, target, length)
        if 2 * length > len(source.tokens):  # A shared template header is no sign of value.
            source.last_used = self._clock

    def _idle(self) -> Iterable[Sequence]:
        return [sequence for sequence in self.sequences.values() if not sequence.in_use]

    def _cheapest_idle(self) -> Sequence:
        return min(self._idle(), key=lambda s: self._loss(s) / (1 + self._clock - s.last_used))

    def _loss(self, sequence: Sequence) -> int:
        """The tokens that would have to be computed again to get back to the sequence's end."""
        if self.memory.can_roll_back:
            return sequence.own_cells
        others = (m for m in sequence.tree.matches(sequence.tokens) if m[1] is not sequence)
        kept = next((n for n, other in others if self.memory.can_resume(other.id, n)), 0)
        return len(sequence.tokens) - kept

    def _drop(self, sequence: Sequence) -> None:
        self.truncate(sequence, 0)
        del self.sequences[sequence.id]
