"""A step's decode call, adapted to how busy the host is."""

from time import perf_counter, thread_time

from llamakv.cache.pool import Pool
from llamakv.host import preemptions
from llamakv.native.context import Context
from llamakv.native.sampling import Logits
from llamakv.worker.scheduling.run_ahead import RunAhead
from llamakv.worker.step import RequestSlice
from llamakv.worker.scheduling.thread_count import ThreadCount


class CpuDecoder:
    """Decodes on the cores that are free, and takes the GIL less often when it is contended."""

    def __init__(self, context: Context, pool: Pool) -> None:
        self._context = context
        self._threads = ThreadCount(context.sizes.n_threads, context.use_threads, preemptions)
        self._run_ahead = RunAhead(pool) if context.can_run_ahead else None

    def decode(self, slices: list[RequestSlice], tokens: int) -> Logits | None:
        """Like `Context.decode`. If it runs ahead, the slice grows by the tokens that it drew."""
        part, run_ahead = slices[0], self._run_ahead
        lone = tokens == 1 and part.outputs == 1
        draws = run_ahead.draws_for(part) if run_ahead and lone else None
        started, computing_before = perf_counter(), thread_time()
        logits: Logits | None
        if draws is None:
            logits = self._context.decode(slices)
        else:
            drawn, logits = self._context.run_ahead(part, draws)
            part.tokens += drawn
            part.outputs += len(drawn)
            part.ahead = len(drawn)
        seconds = perf_counter() - started
        if logits is not None:
            steps = 1 + part.ahead
            self._threads.learn(tokens, seconds, steps)
            if run_ahead and lone:
                run_ahead.learn(seconds - (thread_time() - computing_before), seconds / steps)
        return logits
