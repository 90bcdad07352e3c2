"""Copy sequences from the pool to one tier, a chunk at a time."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from llamakv.cache.memory import States
from llamakv.cache.pool import Pool
from llamakv.cache.tiers.keys import BLOCK, block_start
from llamakv.cache.tiers.tier import Extension
from llamakv.cache.tree import PrefixTree, Sequence, common_length
from llamakv.cache.turns import TurnMark
from llamakv.core.options import Scope
from llamakv.worker.tiering.link import Link

# Bytes that may wait for the tier: normally, and when the pool is about to lose them.
_BACKLOG, _MOST_BACKLOG = 64 << 20, 1 << 30
_MOST_JOBS = 256


@dataclass(eq=False, slots=True)
class _Save:
    """Tokens whose KV a tier is to get."""

    tree: PrefixTree
    tokens: list[int]
    extension: Extension
    touch: bool
    looked: Future[None] | None = None
    position: int = 0
    done: Future[bool] | None = None


class Saver:
    """The queue of sequences to copy to one tier.

    They go one at a time, so that each finds what the one before has written.
    """

    def __init__(self, link: Link, pool: Pool, states: States) -> None:
        self.link = link
        self._pool = pool
        self._states = states
        self.jobs: deque[_Save] = deque()
        self._sent: deque[tuple[Future[None], int]] = deque()

    def want(
        self,
        tree: PrefixTree,
        tokens: list[int],
        *,
        touch: bool = True,
        turn: TurnMark | None = None,
        done: Future[bool] | None = None,
    ) -> None:
        """In the end, `done` gets whether the tier has all of the tokens."""
        tier = self.link.tier
        tokens = list(tokens)
        if self._pool.memory.can_roll_back:
            for job in [job for job in self.jobs if job.tree is tree and job.looked is None]:
                if common_length(job.tokens, tokens) == len(job.tokens):
                    self._end(job)
        if len(self.jobs) == _MOST_JOBS:
            self._end(self.jobs[0])
        extension = Extension(tier, tier.keys(tree.salt, tokens, tree.variant), turn)
        self.jobs.append(_Save(tree, tokens, extension, touch, done=done))

    def advance(self) -> bool:
        """Do a little. False if there is nothing to do, or the tier must answer or rest first."""
        if not (self.jobs and self.is_usable() and self._backlog() <= _BACKLOG):
            return False
        if ready := self._look(job := self.jobs[0]).done():
            self._copy(job)
        return ready

    def is_usable(self) -> bool:
        return self.link.tier.writing.is_over() and not self.link.writes_stalled()

    def rescue(self, sequence: Sequence) -> None:
        """Copy now what the jobs need of a sequence that is about to go."""
        for job in [job for job in self.jobs if job.tree is sequence.tree]:
            if self._source(job) is not sequence:
                continue
            if self.is_usable():
                self._look(job)
                while job in self.jobs and self._backlog() < _MOST_BACKLOG:
                    self._copy(job)
            if job in self.jobs:
                self.link.tier.fail(self.link.tier.writing, "it is too slow to keep up")
                self._end(job)

    def forget(self, scope: Scope) -> None:
        for job in [job for job in self.jobs if scope in (..., job.tree.salt)]:
            self._end(job)

    def _look(self, job: _Save) -> Future[None]:
        if job.looked is None:
            job.looked = self.link.write(lambda: job.extension.look(touch=job.touch))
        return job.looked

    def _copy(self, job: _Save) -> None:
        extension = job.extension
        source = self._source(job)
        start = max(job.position, extension.length)
        length = len(job.tokens)
        try:
            if source is None or extension.refused:
                self._end(job)
            elif start < length:
                end = self._states.limit(start, min(block_start(start) + BLOCK, length))
                cells = self._states.save_cells(source.id, start, end)
                job.position = end
                written = self.link.write(lambda: extension.add_cells(start, end, cells))
                self._sent.append((written, len(cells)))
            else:
                if extension.lacks_checkpoint:
                    state = self._states.save_checkpoint(source.id)
                    written = self.link.write(lambda: extension.add_checkpoint(state))
                    self._sent.append((written, len(state)))
                self._end(job)
        except (ValueError, MemoryError) as error:
            self.link.tier.fail(self.link.tier.writing, repr(error))
            self._end(job)

    def _source(self, job: _Save) -> Sequence | None:
        length, source = self._pool.best(job.tree, job.tokens)
        return source if length == len(job.tokens) else None

    def _end(self, job: _Save) -> None:
        self.jobs.remove(job)
        if (done := job.done) is not None:
            self.link.write(lambda: done.set_result(job.extension.is_whole))

    def _backlog(self) -> int:
        while self._sent and self._sent[0][0].done():
            self._sent.popleft()
        return sum(size for _, size in self._sent)
