"""Time a few steps at load, so that budgets and drafts start from this device's costs."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter as _clock

from llamakv.native.context import Context, TokenSlice
from llamakv.native.model import Model

_WIDTHS = (16, 64, 256)
UPLOAD_WIDTH = 32
"""From here llama.cpp has a GPU multiply the weights that lie in RAM, and copies them for it."""
# A wide step must take this many plain ones before the difference says more than noise does.
_TELLING = 2
# A shorter step is mostly noise, and the first real ones correct the defaults in no time.
_SHORTEST_SECONDS = 0.0005


@dataclass(frozen=True, slots=True)
class Pace:
    """A step takes `step_seconds`, and `token_seconds` more for each token after its first."""

    step_seconds: float
    token_seconds: float
    wide: "Pace | None" = None
    """That of steps which upload weights. Their fixed cost is far higher, and a token's lower."""


def measure_pace(context: Context, model: Model, check: Callable[[], None]) -> Pace | None:
    """On a warm, empty context. None if its steps are too small or too short to tell."""

    def timed(width: int) -> float:
        check()
        # Only the experts that are used are uploaded, so there the tokens must differ.
        tokens = [n % model.vocabulary.size if model.uploads else 0 for n in range(width)]
        started = _clock()
        context.decode([TokenSlice(tokens)])
        seconds = _clock() - started
        context.memory.truncate(0, 0)
        return seconds

    if not (widths := [width for width in _WIDTHS if width <= context.sizes.n_batch]):
        return None
    if (plain := min(timed(1), timed(1))) < _SHORTEST_SECONDS:
        return None
    for width in widths[:1] if model.uploads else widths:
        seconds = timed(width)
        # A GPU compiles and loads kernels for a width when it first meets it.
        if context.on_gpu:
            seconds = min(seconds, timed(width))
        if seconds > _TELLING * plain:
            break
    plain = min(plain, seconds)
    token_seconds = max(seconds - plain, seconds / 10) / (width - 1)
    wide = _wide_pace(timed, context.sizes.micro_batch) if model.uploads else None
    return Pace(plain, token_seconds, wide)


def _wide_pace(timed: Callable[[int], float], most: int) -> Pace | None:
    narrow, wide = 2 * UPLOAD_WIDTH, min(most, _WIDTHS[-1])
    if wide <= narrow:
        return None
    less, more = (min(timed(width), timed(width)) for width in (narrow, wide))
    token_seconds = max(more - less, more / 50) / (wide - narrow)
    return Pace(max(less - (narrow - 1) * token_seconds, 0), token_seconds)
