"""What is known of a text's length before it is tokenized."""

import contextlib
import random
import statistics
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from llamakv.prompt.tokenizer import Tokenizer

WORTH_SAMPLING = 1 << 18
"""The characters from which samples cost little beside tokenizing them all."""
_SAMPLES = 32
_SAMPLE_CHARACTERS = 512
_TOKENS_FROM_CUTS = 4
_STANDARD_ERRORS = 5
_MARGIN = 0.8

_listener: ContextVar[Callable[[int], None]] = ContextVar("llamakv_length", default=lambda _: None)


@contextlib.contextmanager
def listening(listener: Callable[[int], None]) -> Iterator[None]:
    """Meanwhile this thread tells `listener`, which may raise, how much it is about to read."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(characters: int) -> None:
    _listener.get()(characters)


def surely_tokens(tokenizer: Tokenizer, text: str) -> int:
    """Far fewer tokens than samples suggest that a long text has. 0 if the samples differ much."""
    draws = random.Random(len(text))
    stride = (len(text) - _SAMPLE_CHARACTERS) // _SAMPLES
    counts = []
    for n in range(_SAMPLES):
        start = n * stride + draws.randrange(stride)
        sample = text[start : start + _SAMPLE_CHARACTERS]
        counts.append(len(tokenizer.encode(sample, parse_special=True, add_bos=False)))
    error = statistics.stdev(counts) / _SAMPLES**0.5
    fewest = statistics.fmean(counts) - _STANDARD_ERRORS * error - _TOKENS_FROM_CUTS
    return max(0, int(_MARGIN * fewest * len(text) / _SAMPLE_CHARACTERS))
