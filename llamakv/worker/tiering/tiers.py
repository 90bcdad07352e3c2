"""When KV is copied: to RAM as it leaves the pool, and further down as soon as it is finished."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from weakref import WeakKeyDictionary

from llamakv.cache.memory import States
from llamakv.cache.pool import Pool
from llamakv.cache.tiers.tier import Tier
from llamakv.cache.tree import Sequence
from llamakv.cache.turns import TurnMark
from llamakv.core.errors import StorageError
from llamakv.core.options import Scope
from llamakv.prompt.prompt import Prompt
from llamakv.worker.tiering.link import PATIENCE_SECONDS, Link
from llamakv.worker.tiering.restorer import Restorer
from llamakv.worker.tiering.saver import Saver

_IDLE_MARGIN = 1 / 16
"""Of the pool. What is copied ahead of time takes room in RAM from what is nowhere else."""


class Tiers:
    """An engine's tiers, and the rules for when KV is copied to them.

    For the worker alone. `wake` is called from other threads, when a tier has answered.
    """

    def __init__(
        self,
        pool: Pool,
        states: States,
        ram: Tier | None,
        lasting: list[Tier],
        wake: Callable[[], None],
        unused: Iterable[Tier] = (),
    ) -> None:
        self._pool = pool
        self._states = states
        self._wake = wake
        self._ram = None if ram is None else Saver(Link(ram, None), pool, states)
        self._lasting = [Saver(Link(tier, wake), pool, states) for tier in lasting]
        self._savers = [*filter(None, [self._ram]), *self._lasting]
        self.links = [saver.link for saver in self._savers]
        self._unused = [Link(tier, wake) for tier in unused]
        self.restorer = Restorer(self.links, pool, states, wake)
        self._spilled: WeakKeyDictionary[Sequence, bool] = WeakKeyDictionary()
        """Idle sequences that were sent to RAM: ahead of time, or (True) as they were evicted."""
        self._changed = False
        self._resets: dict[Future[None], dict[Link, Future[None]]] = {}
        pool.on_release = self._released
        pool.on_evict = self._evicting
        for link in self.links:
            link.write(link.tier.measure)

    @property
    def unfinished(self) -> bool:
        """Whether `save` must be called again, even if no tier answers."""
        return bool(self._resets) or any(saver.jobs for saver in self._savers)

    @property
    def has_work(self) -> bool:
        """Whether `save` may do anything."""
        return self.unfinished or (self._changed and self._ram is not None)

    def save(self) -> bool:
        """Copy at most a chunk for each tier. False if there was nothing to do."""
        if self._resets:
            self._acknowledge()
        if self._changed:
            self._changed = False
            self._spill_ahead(0)
        busy = False
        for saver in self._savers:
            if saver.jobs:
                busy = saver.advance() or busy
        return busy

    def look_further(self) -> None:
        """For idle time. What the next requests would send to RAM then holds none of them up."""
        self._spill_ahead(_IDLE_MARGIN)

    def export(
        self, tier: Tier, salt: str | None, adapter_digest: bytes, prompt: Prompt
    ) -> Future[bool]:
        """Copy a prompt from the pool to a tier that is used for nothing else, if it is there."""
        saver = Saver(Link(tier, self._wake), self._pool, self._states)
        done = Future[bool]()
        done.add_done_callback(lambda _: saver.link.close(0))
        saver.want(self._pool.tree(salt, prompt.private, adapter_digest), prompt.tokens, done=done)
        self._savers = [*(s for s in self._savers if s.jobs or s.link in self.links), saver]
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
        links = [
            link for link in (*self.links, *self._unused) if link.in_process or scope is not ...
        ]
        self._resets[done] = {link: link.erase(scope) for link in links}
        self._acknowledge()

    def abandon(self) -> None:
        """Save nothing more, because the pool may not hold what its tree says."""
        for saver in self._savers:
            saver.forget(...)

    def close(self) -> None:
        for saver in self._savers:
            alive = True
            while alive and saver.jobs and saver is not self._ram:
                alive = saver.advance() or (saver.link.wait() and saver.is_usable())
            saver.forget(...)
            alive = saver.link.wait()
            saver.link.close(PATIENCE_SECONDS if alive else 0)
        for link in self._unused:
            link.close(PATIENCE_SECONDS if link.wait() else 0)
        if self._ram is not None:
            self._ram.link.tier.erase(...)

    def _spill_ahead(self, margin: float) -> None:
        """Copy what may soon be evicted, so that no step must wait for a whole sequence."""
        if self._ram is None:
            return
        for sequence in self._pool.next_to_go(margin):
            if sequence not in self._spilled and sequence.tree.keeps:
                self._spilled[sequence] = False
                self._ram.want(sequence.tree, sequence.tokens)

    def _released(self, sequence: Sequence, lasting: bool, turn: TurnMark | None) -> None:
        self._spilled.pop(sequence, None)
        self._changed = True
        for saver in self._lasting if lasting else ():
            saver.want(sequence.tree, sequence.tokens, turn=turn)

    def _evicting(self, sequence: Sequence) -> None:
        if self._ram is not None and not self._spilled.get(sequence):
            self._ram.want(sequence.tree, sequence.tokens, touch=sequence not in self._spilled)
            self._spilled[sequence] = self._changed = True
        for saver in self._savers:
            saver.rescue(sequence)

    def _acknowledge(self) -> None:
        for done, erasures in list(self._resets.items()):
            if any(not (e.done() or link.writes_stalled()) for link, e in erasures.items()):
                continue
            del self._resets[done]
            for link, erasure in erasures.items():
                cause = erasure.exception() if erasure.done() else TimeoutError("no answer")
                if cause is not None and not done.done():
                    error = StorageError(
                        f"The {link.tier.name} cache could not be cleared: {cause!r}. "
                        "Reset again when it works."
                    )
                    error.__cause__ = cause
                    done.set_exception(error)
            if not done.done():
                done.set_result(None)
