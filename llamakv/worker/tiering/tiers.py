"""When KV is copied: to RAM as it leaves the pool, and further down as soon as it is finished."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from weakref import WeakKeyDictionary

from llamakv.cache.memory import States
from llamakv.cache.pool import Pool
from llamakv.cache.tiers.tier import Tier
from llamakv.cache.tree import Sequence
from llamakv.errors import StorageError
from llamakv.options import Scope
from llamakv.prompt.builder import Prompt
from llamakv.worker.tiering.link import PATIENCE_SECONDS, Link
from llamakv.worker.tiering.restorer import Restorer
from llamakv.worker.tiering.saver import Saver


class Tiers:
    """For the worker alone. `wake` is called from other threads, when a tier has answered."""

    def __init__(
        self,
        pool: Pool,
        states: States,
        ram: Tier | None,
        lasting: list[Tier],
        wake: Callable[[], None],
    ) -> None:
        self._pool, self._states, self._wake = pool, states, wake
        self._ram = None if ram is None else Saver(Link(ram, None), pool, states)
        self._lasting = [Saver(Link(tier, wake), pool, states) for tier in lasting]
        self._savers = [*filter(None, [self._ram]), *self._lasting]
        self.links = [saver.link for saver in self._savers]
        self.restorer = Restorer(self.links, pool, states)
        self._spilled: WeakKeyDictionary[Sequence, bool] = WeakKeyDictionary()
        """Idle sequences that were sent to RAM: ahead of time, or (True) as they were evicted."""
        self._changed = False
        pool.on_release, pool.on_evict = self._released, self._evicting
        for link in self.links:
            link.write(link.tier.measure)

    def link(self, tier: Tier) -> Link:
        """For a saved file that one request reads. Any thread may call this."""
        return Link(tier, self._wake)

    def save(self) -> bool:
        """Copy at most a chunk for each tier. False if there was nothing to do."""
        if self._changed and self._ram is not None:
            self._changed = False
            for sequence in self._pool.next_to_go():  # Or a whole one would hold a step up.
                if sequence not in self._spilled and sequence.tree.keeps:
                    self._spilled[sequence] = False
                    self._ram.want(sequence.tree, sequence.tokens)
        busy = False
        for saver in self._savers:
            if saver.jobs:
                busy = saver.advance() or busy
        return busy

    def export(self, tier: Tier, salt: str | None, prompt: Prompt) -> Future[None]:
        """Copy what the pool has of a prompt to a tier that is used for nothing else."""
        saver = Saver(self.link(tier), self._pool, self._states)
        tree = self._pool.tree(salt, prompt.private)
        done = saver.want(tree, prompt.tokens[: self._pool.best(tree, prompt.tokens)[0]])
        finished = [s for s in self._savers if s.link not in self.links and not s.jobs]
        self._savers = [*(s for s in self._savers if s not in finished), saver]
        done.add_done_callback(lambda _: saver.link.close(0))
        return done

    def reset(self, scope: Scope, done: Future[None]) -> None:
        """Clear the pool and RAM. One salt is cleared from the lasting tiers too."""
        for saver in self._savers:
            if saver is self._ram or scope is not ...:
                saver.forget(scope)
            else:
                for sequence in list(self._pool.sequences.values()):
                    saver.rescue(sequence)
        self._pool.retire(scope)
        savers = [*filter(None, [self._ram]), *(() if scope is ... else self._lasting)]
        erasures = {saver.link.tier.name: _erase(saver.link, scope) for saver in savers}
        for erasure in erasures.values():
            erasure.add_done_callback(lambda _: _acknowledge(erasures, done))
        _acknowledge(erasures, done)

    def abandon(self) -> None:
        """Save nothing more, because the pool may not hold what its tree says."""
        for saver in self._savers:
            saver.forget(...)

    def close(self) -> None:
        for saver in self._savers:
            alive = True
            while alive and saver.jobs and saver is not self._ram:
                alive = saver.advance() or saver.link.wait()
            saver.forget(...)
            alive = alive and saver.link.wait()
            saver.link.close(PATIENCE_SECONDS if alive else 0)
        if self._ram is not None:
            self._ram.link.tier.erase(...)

    def _released(self, sequence: Sequence, lasting: bool) -> None:
        self._spilled.pop(sequence, None)
        self._changed = True
        for saver in self._lasting if lasting else ():
            saver.want(sequence.tree, sequence.tokens)

    def _evicting(self, sequence: Sequence) -> None:
        if self._ram is not None and not self._spilled.get(sequence):
            self._ram.want(sequence.tree, sequence.tokens, touch=sequence not in self._spilled)
            self._spilled[sequence] = self._changed = True
        for saver in self._savers:
            saver.rescue(sequence)


def _erase(link: Link, scope: Scope) -> Future[None]:
    link.erasure = link.write(lambda: link.tier.erase(scope))
    return link.erasure


def _acknowledge(erasures: dict[str, Future[None]], done: Future[None]) -> None:
    if not all(erasure.done() for erasure in erasures.values()):
        return
    with contextlib.suppress(InvalidStateError):  # By another thread, or the engine has closed.
        for name, erasure in erasures.items():
            if (cause := erasure.exception()) is not None:
                error = StorageError(
                    f"The {name} cache could not be cleared: {cause!r}. The other tiers were. "
                    "Reset again when it works."
                )
                error.__cause__ = cause
                done.set_exception(error)
        done.set_result(None)
