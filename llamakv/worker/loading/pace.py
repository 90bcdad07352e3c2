"""Time a few steps at load, so that budgets and drafts start from this device's costs."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter as _clock

from llamakv.native.context import Context, TokenSlice

_WIDTHS = (16, 64, 256)
# A wide step must take this many plain ones before the difference says more than noise does.
_TELLING = 2
# A shorter step is mostly noise, and the first real ones correct the defaults in no time.
_SHORTEST_SECONDS = 0.0005


@dataclass(frozen=True, slots=True)
class Pace:
    """A step takes `step_seconds`, and `token_seconds` more for each token after its first."""

    step_seconds: float
    token_seconds: float


def measure_pace(context: Context, check: Callable[[], None]) -> Pace | None:
    """On a warm, empty context. None if its steps are too small or too short to tell."""

    def timed(width: int) -> float:
        check()
        started = _clock()
        context.decode([TokenSlice([0] * width)])
        seconds = _clock() - started
        context.memory.truncate(0, 0)
        return seconds

    if not (widths := [width for width in _WIDTHS if width <= context.sizes.n_batch]):
        return None
    if (plain := min(timed(1), timed(1))) < _SHORTEST_SECONDS:
        return None
    for width in widths:
        seconds = timed(width)
        # A GPU compiles and loads kernels for a width when it first meets it.
        if context.on_gpu:
            seconds = min(seconds, timed(width))
        if seconds > _TELLING * plain:
            break
    plain = min(plain, seconds)
    return Pace(plain, max(seconds - plain, seconds / 10) / (width - 1))
