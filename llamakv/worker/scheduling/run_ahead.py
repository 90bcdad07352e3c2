"""Take several steps of a lone reply in one native call, while other threads keep the GIL busy.

Taking the GIL back from a busy thread costs a whole switch interval, which can be as long as the
step. The native loop draws each token just as the request's sampler will. Its tokens then pass
through the sampler like a draft, so the reply is the same either way. None is ever wrong, so a
recurrent state needs no fork to return to.
"""

import sys

from llamakv.cache.pool import Pool
from llamakv.native.sampling import Draws
from llamakv.worker.step import RequestSlice

BURST_SECONDS = 0.15
_MOST_STEPS = 32
_LEARNING = 0.3


class RunAhead:
    """The choice of when to run ahead, and how far."""

    def __init__(self, pool: Pool, micro_batch: int) -> None:
        self._pool = pool
        self._most_steps = min(_MOST_STEPS, micro_batch)
        self._waiting_share = 0.0
        """Of recent decode calls, the share that waited for the GIL."""
        self._step_seconds = BURST_SECONDS

    @property
    def is_held_up(self) -> bool:
        """Whether another thread seems to keep the GIL busy, and so a core."""
        return self._waiting_share >= 0.5

    def learn(self, waited: float, step_seconds: float) -> None:
        """`waited` is the time of a call that was not spent computing, and is no part of a step."""
        held_up = waited > sys.getswitchinterval() / 2
        self._waiting_share += _LEARNING * (held_up - self._waiting_share)
        self._step_seconds = max(step_seconds, 1e-6)  # A thread's clock may be coarse.

    def draws_for(self, part: RequestSlice) -> Draws | None:
        """For a slice that is one token to sample after, and has the step to itself."""
        if not self.is_held_up or not part.request.output.token_ids:  # A first token never waits.
            return None
        request, pool = part.request, self._pool
        in_time = int(BURST_SECONDS / self._step_seconds)
        steps = min(in_time, self._most_steps, request.output.remaining)
        count = min(steps - 1, request.context - len(request.tokens))
        if not pool.memory.can_roll_back:  # Room would cost a whole sequence, perhaps for nothing.
            count = min(count, pool.capacity - pool.used_cells - 1)
        draws = request.output.next_draws(count)
        return draws if draws and pool.make_room(1 + len(draws.keys)) else None
