"""Bring back from the tiers what running requests would otherwise compute."""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from llamakv.cache.memory import States
from llamakv.cache.pool import Pool
from llamakv.cache.spans import whole
from llamakv.cache.tiers.keys import end_of, is_checkpoint, turn_of
from llamakv.cache.tiers.search import Hit
from llamakv.cache.tree import common_length
from llamakv.worker.jobs import Job
from llamakv.worker.request.state import Request
from llamakv.worker.tiering.link import READERS, Link

T = TypeVar("T")

_WORTH_WAITING_FOR = 32
# Computing a token takes at least as long as reading this many.
_READ_PER_TOKEN_SAVED = 64


class _TooSlowError(Exception):
    pass


class Restorer:
    """The source of the jobs that load KV from the tiers."""

    def __init__(
        self, tiers: list[Link], pool: Pool, states: States, wake: Callable[[], None]
    ) -> None:
        self._wake = wake
        self._tiers = tiers
        self._pool = pool
        self._states = states
        self._restoring: list[Request] = []

    def has_sources(self, request: Request) -> bool:
        return bool(self._tiers) or request.spec.source is not None

    def restore(self, request: Request) -> Job[None]:
        """Ends when the tiers have no more, or the request needs no more."""
        wanted = len(request.reusable)
        earlier = list(self._restoring)
        self._restoring.append(request)
        source = request.spec.source
        files = [] if source is None else [Link(source, self._wake)]
        try:
            with contextlib.closing(self._restore(request, earlier, files)) as job:
                while request.computed < wanted and (worked := next(job, None)) is not None:
                    yield worked
        finally:
            self._restoring.remove(request)
            for link in files:
                link.close(0)

    def _restore(self, request: Request, earlier: list[Request], files: list[Link]) -> Job[None]:
        for leader in earlier:  # One request reads a common prefix, and the others share it.
            if leader.tree is not request.tree:
                continue
            common = common_length(leader.tokens, request.tokens)
            while leader in self._restoring and common > request.computed + _WORTH_WAITING_FOR:
                yield False
        for link in (*files, *self._tiers):
            assert request.sequence is not None
            if earlier:
                self._pool.catch_up(request.sequence, request.reusable)
                request.note_computed(request.computed, 0)
            if link.tier.reading.is_over() and request.computed < len(request.reusable):
                try:
                    yield from self._from(link, request)
                    link.tier.reading.forgive()
                except _TooSlowError:
                    link.tier.fail(link.tier.reading, "it does not answer")
                self._pool.trim(request.sequence)

    def _from(self, link: Link, request: Request) -> Job[None]:
        tier = link.tier
        if link.erasure is not None:
            yield from _until_done(link, link.erasure)
        assert request.tree is not None
        position = request.computed
        keys = tier.keys(request.tree.salt, request.reusable, request.tree.variant)
        found = yield from _result(link, link.read(lambda: tier.find(keys, position)))
        request.note_match(found.matched, [])
        if found.parts and not (link.in_process or tier is request.spec.source):
            to_read = sum(end_of(part.chunk) - part.chunk.start for part in found.parts)
            if to_read > _READ_PER_TOKEN_SAVED * (found.parts[-1].end - position):
                return
        unread = iter(found.parts)
        reads = deque[Future[memoryview | None]]()
        arrived: list[tuple[Hit, memoryview]] = []
        try:
            for part in found.parts:
                _read_ahead(link, unread, reads)
                if (state := (yield from _result(link, reads[0]))) is None:
                    return
                reads.popleft()
                arrived.append((part, state))
                # Without its checkpoint, a recurrent model's sequence would be of no use.
                if is_checkpoint(part.chunk) or not tier.checkpoints:
                    if not self._place(link, request, arrived):
                        return
                    arrived.clear()
                    yield True
        finally:
            for read in reads:
                read.cancel()

    def _place(self, link: Link, request: Request, parts: list[tuple[Hit, memoryview]]) -> bool:
        sequence = request.sequence
        start = request.computed
        end = parts[-1][0].end
        assert sequence is not None
        if not (parts := [(part, state) for part, state in parts if part.end > start]):
            return True
        chunks = [part.chunk for part, _ in parts]
        alone = sum(other.in_use for other in self._pool.sequences.values()) == 1
        first = chunks[0].start
        if whole(request.tokens, start) > whole(request.tokens, first):
            first = whole(request.tokens, first)  # A span's last chunk may hold all of its cells.
        if not self._pool.make_room(max(map(end_of, chunks)) - first, pinned=alone):
            return False
        memory = self._pool.memory
        chunk = chunks[0]
        request.media.fold(memory, sequence.id, start, end)
        try:
            for part, state in parts:
                chunk = part.chunk
                if is_checkpoint(chunk):
                    self._states.load_checkpoint(sequence.id, state, end)
                else:
                    self._states.load(sequence.id, state, max(start, chunk.start), part.end)
            if memory.length(sequence.id) != end:
                raise ValueError("it holds other positions")
        except ValueError as error:
            self._pool.roll_back(sequence)
            link.write(functools.partial(link.tier.discard, chunk, str(error)))
            return False
        self._pool.extend(sequence, request.tokens[start:end])
        request.note_restored(link.tier.name)
        # The lasting tiers have had what comes from RAM, and may have dropped it on purpose.
        self._pool.checkpoint(sequence, lasting=not link.in_process, turn=turn_of(chunk))
        return True


def _read_ahead(link: Link, unread: Iterator[Hit], reads: deque[Future[memoryview | None]]) -> None:
    """One for each reader. Any more would wait in new memory, which is slow to come by."""
    while len(reads) < READERS and (part := next(unread, None)) is not None:
        reads.append(link.read(functools.partial(link.tier.read, part.chunk)))


def _until_done(link: Link, future: Future[T]) -> Job[None]:
    since = time.monotonic()
    while not future.done():
        if link.reads_stalled(since):
            raise _TooSlowError
        yield False


def _result(link: Link, future: Future[T]) -> Job[T]:
    yield from _until_done(link, future)
    return future.result()
