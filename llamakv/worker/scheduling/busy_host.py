"""Adapt decode calls to the other work of the host."""

from collections.abc import Callable
from time import perf_counter, thread_time

from llamakv.cache.pool import Pool
from llamakv.host import CoreUse, core_use, idle_seconds
from llamakv.native.context import Context
from llamakv.native.run_ahead import is_available
from llamakv.native.sampling import Logits
from llamakv.worker.scheduling.run_ahead import BURST_SECONDS, RunAhead
from llamakv.worker.scheduling.thread_count import ThreadCount
from llamakv.worker.step import RequestSlice


class BusyHost:
    """The observer of decode calls, which sets their threads and runs ahead when that pays."""

    def __init__(self, context: Context, pool: Pool, may_run_ahead: Callable[[], bool]) -> None:
        self._context = context
        threads = 1 if context.on_gpu else context.sizes.n_threads  # One leaves no choice.
        self._threads = ThreadCount(threads, context.use_threads, idle_seconds)
        self._may_run_ahead = may_run_ahead if is_available() else lambda: False
        self._run_ahead = RunAhead(pool, context.sizes.micro_batch)
        self._computing_before = 0.0
        self._used_before = CoreUse()
        self._ended = perf_counter()

    def prepare(self, tokens: int) -> None:
        """Call it before each step."""
        self._threads.prepare(tokens, perf_counter() - self._ended)
        self._computing_before, self._used_before = thread_time(), core_use()

    def run_ahead(self, part: RequestSlice, tokens: int) -> Logits | None:
        """Call it with a step's first slice. None leaves the decoding to the caller.

        Otherwise the slice has grown by the tokens that were drawn, and each has a row.
        """
        if tokens != 1 or not part.outputs or not self._may_run_ahead():
            return None
        if (draws := self._run_ahead.draws_for(part)) is None:
            return None
        drawn, logits = self._context.run_ahead(part, draws, BURST_SECONDS)
        if not len(logits):  # It was interrupted, and so the caller will be.
            return None
        part.tokens += drawn
        part.outputs += len(drawn)
        part.ahead = len(drawn)
        return logits

    def learn(self, tokens: int, steps: int, seconds: float) -> None:
        """Of the call that has just returned: the tokens in each step, and all their seconds."""
        before, self._ended = self._ended, perf_counter()
        self._threads.rest(self._ended - before - seconds)
        if tokens == 1:
            computing = thread_time() - self._computing_before
            if self._context.on_gpu:  # The thread may sleep while that computes.
                computing = self._context.native_seconds
            self._run_ahead.learn(seconds - computing, computing / steps)
        used = core_use().since(self._used_before)
        self._threads.learn(tokens, seconds, used, steps, has_rival=self._run_ahead.is_held_up)
