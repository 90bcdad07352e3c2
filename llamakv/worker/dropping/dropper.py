"""Ask a request's policy what to keep, and give the request a sequence that holds just that.

llama.cpp's own shift would move cells for every sequence that shares them, and rewrite all keys in
the pool. So the kept cells are saved, rotated, and loaded into a tree of their own.
"""

import concurrent.futures
import contextlib
import functools
import operator
import os
import queue
import reprlib
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from llamakv.cache.drops import TokenMap
from llamakv.cache.pool import Pool
from llamakv.cache.tiers.keys import BLOCK
from llamakv.cache.tree import PrefixTree
from llamakv.core.errors import ContextOverflowError, InvalidRequestError
from llamakv.core.results import FinishReason
from llamakv.core.threads import Task, spawn
from llamakv.core.view import Policy, View
from llamakv.native import cells, rope
from llamakv.native.scratch import ScratchContexts
from llamakv.native.state import States
from llamakv.prompt.prompt import NO_DROPS
from llamakv.worker.dropping.view import Fetch, NothingComputed, RequestView
from llamakv.worker.jobs import Job
from llamakv.worker.request.state import Request


@dataclass(frozen=True, slots=True)
class _Edit:
    """What a policy has decided, with the KV that carries it out."""

    kept: list[int]
    computed: int
    """How many of the kept tokens had been computed."""
    states: list[cells.Bytes] | None
    """Their cells at the new positions. None if none moves, or they cannot be moved."""


class Dropper:
    """The source of the jobs that apply overflow policies.

    Each policy runs on a thread of its own, so other streams keep flowing.
    """

    def __init__(
        self,
        pool: Pool,
        states: States | None,
        scratch: ScratchContexts,
        limit: int,
        wake: Callable[[], None],
    ) -> None:
        self._pool = pool
        self._states = states
        self._scratch = scratch
        self._wake = wake
        self._measure = functools.cache(lambda: rope.measure(scratch, limit))
        self._measuring = threading.Lock()

    def job_for(self, request: Request) -> Job[FinishReason | None] | None:
        """A prompt that is too long is shown to the policy at once, which may spare reading it."""
        if len(request.tokens) > request.context:
            due = not request.drops.asked_policy or request.computed >= request.context
        else:
            due = request.drops.compacts and not request.pending
        return self._drop(request) if due else None

    def _drop(self, request: Request) -> Job[FinishReason | None]:
        policy = request.settings.overflow
        compacts = len(request.tokens) <= request.context
        assert policy is not None
        if request.media:
            raise InvalidRequestError(f"{NO_DROPS}. Remove the media from the messages first.")
        drops = request.drops
        cuts = self._cuts(request.computed)
        token_map = drops.current(request.tokens, request.sampled)
        needs = queue.SimpleQueue[Task[cells.Bytes]]()
        gone = threading.Event()

        fetched: dict[tuple[int, int], cells.Bytes] = {}

        def fetch(start: int, end: int) -> cells.Bytes:
            if (state := fetched.get((start, end))) is None:
                needs.put(call := Task(lambda: self._copy(request, start, end)))
                self._wake()
                while not concurrent.futures.wait([call.done], 0.05).done:
                    if gone.is_set():
                        raise InvalidRequestError("This view's request has moved on.")
                state = fetched[start, end] = call.done.result()
            return state

        most = len(token_map.tokens) if compacts else request.context
        view = RequestView(
            token_map, request.marks(), most, cuts, fetch, self._scratch, request.adapters
        )
        job = spawn("llamakv-policy", lambda: self._edit(policy, view, cuts, fetch, fetched))
        job.add_done_callback(lambda _: self._wake())
        try:
            while not job.done():
                if busy := not needs.empty():
                    needs.get().run()
                yield busy
        finally:
            gone.set()
            job.cancel()
            fetched.clear()
        edit = job.result()
        drops.note_asked(to_compact=compacts)
        if edit.computed >= request.context and len(edit.kept) > request.context:
            if request.sampled:
                return "length"
            raise ContextOverflowError(
                f"The overflow policy keeps {len(edit.kept):,} tokens but only "
                f"{request.context:,} fit. Raise max_context, or use a policy that drops more."
            )
        if len(edit.kept) < len(token_map.tokens):
            self._apply(request, token_map, edit)
        return None

    def _cuts(self, end: int) -> list[int]:
        cuts = [0]
        while cuts[-1] < end:
            cut = min(cuts[-1] + BLOCK, end)
            cuts.append(cut if self._states is None else self._states.limit(cuts[-1], cut))
        return cuts

    def _copy(self, request: Request, start: int, end: int) -> cells.Bytes:
        if self._states is None or request.sequence is None:
            raise ValueError("its state cannot be saved in parts")
        return self._states.copy_cells(request.sequence.id, start, end)

    def _edit(
        self, policy: Policy, view: View, cuts: list[int], fetch: Fetch, fetched: Collection[object]
    ) -> _Edit:
        try:
            kept = _checked(policy(view), len(view.tokens))
        except NothingComputed:  # It is asked again when the context is full.
            kept = list(range(len(view.tokens)))
        if fetched and kept[-1] < view.computed:  # It has chosen by KV, which the rest lack.
            kept += range(view.computed, len(view.tokens))
        survivors = np.array([index for index in kept if index < cuts[-1]], np.int64)
        count = len(survivors)
        if not count or survivors[-1] == count - 1 or (rotation := self._rope()) is None:
            return _Edit(kept, count, None)
        places = np.full(cuts[-1], -1)
        places[survivors] = np.arange(count)
        states = []
        for start, end in pairwise(cuts):
            if len(inside := np.flatnonzero(places[start:end] >= 0)):
                trimmed = start + int(inside[0]), start + int(inside[-1]) + 1
                state = fetch(start, end) if (start, end) in fetched else fetch(*trimmed)
                states.append(cells.select(state, places >= 0))
                cells.move(states[-1], places, rotation.rotate)
        return _Edit(kept, count, states)

    def _rope(self) -> rope.Rope | None:
        if self._states is None:
            return None
        with self._measuring:
            return self._measure()

    def _apply(self, request: Request, token_map: TokenMap, edit: _Edit) -> None:
        pool = self._pool
        old = request.sequence
        tree = request.tree
        needed = request.drops.is_needed(ended=False)
        assert old is not None
        assert tree is not None
        unmoved = not edit.computed or edit.kept[edit.computed - 1] == edit.computed - 1
        if edit.states:  # Moved KV is approximate, so it gets a tree of its own.
            private = os.urandom(16)
        elif unmoved:
            private = token_map.private
        else:  # It is all computed again, and so exact.
            private = b""
        turn = request.turn_so_far()
        request.keep(token_map.keep(edit.kept, private), edit.kept)
        pool.release(old, turn=turn)
        if private != tree.private:
            if not (needed and tree.keeps):
                pool.drop_idle(tree)
            salt, digest = request.settings.cache_salt, tree.adapter_digest
            if tree.keeps:
                tree = pool.tree(salt, private, digest)
            else:
                tree = PrefixTree(keeps=False, salt=salt, private=private, adapter_digest=digest)
        sequence = pool.acquire(tree, request.reusable)
        request.hold(sequence)
        if edit.states and self._states is not None and pool.make_room(edit.computed):
            count = min(edit.computed, len(request.reusable))
            with contextlib.ExitStack() as undo:
                undo.callback(pool.truncate, sequence, 0)
                for state in edit.states:
                    self._states.load(sequence.id, memoryview(state.data), 0, count)
                undo.pop_all()
            pool.extend(sequence, request.tokens[:count])


def _checked(returned: object, count: int) -> list[int]:
    fix = f"Return at least one index from 0 to {count - 1:,}, each once."
    try:
        items = list(islice(returned, count + 1))  # type: ignore[call-overload]
        if any(isinstance(item, bool | np.bool_) for item in items):
            raise TypeError("a mask is not indices")
        kept = sorted(map(operator.index, items))
    except TypeError as error:
        raise InvalidRequestError(f"The overflow policy gave no indices: {error}. {fix}") from error
    if not kept or kept[0] < 0 or kept[-1] >= count or len(set(kept)) < len(kept):
        raise InvalidRequestError(f"The overflow policy returned {reprlib.repr(kept)}. {fix}")
    return kept
