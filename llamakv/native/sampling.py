"""Draw one token from logits (top-k, top-p, min-p, then temperature), and total them for logprobs.

llama.cpp's own samplers first copy the whole vocabulary into an array of structs, which takes
longer than all of sampling.cpp. Without llamakv's compiled library, numpy does the same work.

The draw is Gumbel-max, with each token's noise made from its id. So a slight change in the logits
seldom changes the token. With one random number along a cumulative sum, it often would.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Collection, Sequence
from ctypes import c_char, c_double, c_int32, c_uint32, c_void_p
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llamakv.core.options import Settings
from llamakv.native.kernels import binding

Logits = NDArray[np.float32]

NO_WINNER = -1
"""Returned in place of a token when the best logit is not a finite number."""
_NO_MEMORY = -2
_LARGEST = 2**31 - 1
_compiled = functools.partial(binding.optional_function, keeps_gil=True)


class Chain(ctypes.Structure):
    _fields_ = (
        ("temperature", c_double),
        ("top_p", c_double),
        ("min_p", c_double),
        ("top_k", c_int32),
        ("min_keep", c_int32),
    )

    @classmethod
    def of(cls, settings: Settings) -> "Chain":
        temperature = settings.temperature and max(settings.temperature, 1e-9)
        counts = min(settings.top_k, _LARGEST), min(settings.min_keep, _LARGEST)
        return cls(temperature, settings.top_p, settings.min_p, *counts)


@dataclass(frozen=True, slots=True)
class Draws:
    """All that decides a request's next tokens, besides their logits."""

    chain: Chain
    keys: Sequence[int]
    """The random number of each token that is to be drawn."""
    bias: dict[int, float]
    ends: Collection[int]
    """Tokens after which nothing is decoded."""
    triggers: bytes = b""
    """A token with any of these bytes is such an end too."""


Draw = Callable[[Logits, Chain, int], int]
"""Takes contiguous, writable logits, the chain, and a random key of 32 bits."""


def draw_in_numpy(logits: Logits, chain: Chain, key: int) -> int:
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        return NO_WINNER
    if chain.temperature == 0:
        return best
    gaps = (logits - logits[best]).astype(np.float64)
    ids = np.arange(len(gaps))
    if chain.top_k or chain.top_p < 1 or chain.min_p:
        ids = (-gaps).argsort()[: chain.top_k or None]
        weights = np.exp(gaps[ids])
        by_top_p = int(weights.cumsum().searchsorted(chain.top_p * weights.sum())) + 1
        by_min_p = int(np.count_nonzero(weights >= chain.min_p))
        ids = ids[: max(chain.min_keep, min(by_top_p, by_min_p))]
    return int(ids[(gaps[ids] / chain.temperature + _gumbel(key, ids)).argmax()])


def _gumbel(key: int, ids: NDArray[np.intp]) -> NDArray[np.float64]:
    x = np.uint32(key) + ids.astype(np.uint32) * np.uint32(0x9E3779B9)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    noise: NDArray[np.float64] = -np.log(-np.log1p(((x ^ x >> 16) + 0.5) / -(2**32)))
    return noise


@functools.cache
def fastest_draw() -> Draw:
    compiled = _compiled("llamakv_draw", c_int32, c_void_p, c_int32, c_void_p, c_uint32)
    if compiled is None:
        return draw_in_numpy
    address = ctypes.addressof

    def draw(logits: Logits, chain: Chain, key: int) -> int:
        first = c_char.from_buffer(logits.data)
        token: int = compiled(address(first), len(logits), address(chain), key)
        if token == _NO_MEMORY:
            raise MemoryError
        return token

    return draw


def log_total(logits: Logits) -> float:
    """What each logit exceeds its logprob by. If the best logit is not finite, it is that."""
    if (compiled := _compiled("llamakv_log_total", c_double, c_void_p, c_int32)) is None:
        return log_total_in_numpy(logits)
    row = np.ascontiguousarray(logits, np.float32)
    return float(compiled(row.ctypes.data, len(row)))


def log_total_in_numpy(logits: Logits) -> float:
    best = float(logits.max())
    return best + math.log(np.exp(logits - best).sum()) if math.isfinite(best) else best
