"""Decode and sample several tokens of one sequence without taking the GIL between them."""

import ctypes
from ctypes import addressof, c_char_p, c_double, c_float, c_int32, c_uint32, c_void_p
from typing import Any

import numpy as np

from llamakv.native.kernels import binding
from llamakv.native.library import ggml_address, quick
from llamakv.native.sampling import Draws, Logits

_model = quick("llama_get_model", c_void_p, c_void_p)
_vocabulary = quick("llama_model_get_vocab", c_void_p, c_void_p)


class _Shadow(ctypes.Structure):
    _fields_ = (("share", c_void_p), ("memory", c_void_p), ("id", c_int32))


class _Triggers(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("to_piece", "vocabulary")),
        ("bytes", c_char_p),
        ("count", c_int32),
    )


class _Run(ctypes.Structure):
    _fields_ = (
        ("shadow", _Shadow),
        ("triggers", _Triggers),
        *((name, c_void_p) for name in ("decode", "get_logits", "context", "batch", "chain")),
        *((name, c_void_p) for name in ("keys", "biased", "ends", "biases")),
        *((name, c_int32) for name in ("bias_count", "end_count", "vocabulary", "most")),
        ("seconds", c_double),
        ("rows", c_void_p),
        ("tokens", c_void_p),
        ("steps", c_int32),
    )


def _compiled() -> Any:
    return binding.optional_function("llamakv_run_ahead", c_int32, c_void_p)


def is_available() -> bool:
    return _compiled() is not None


def run_ahead(
    context: Any,
    batch: Any,
    shadow: tuple[Any, int] | None,
    vocabulary_size: int,
    draws: Draws,
    seconds: float,
) -> tuple[int, list[int], Logits]:
    """Decode the batch's one token, and then each that is drawn, until `seconds` have passed.

    A `shadow`, as its memory and its id, gets each new cell before the next step.
    Returns llama_decode's last status, the tokens that followed, and a row for every step.
    """
    count = len(draws.keys)
    rows = np.empty((count + 1, vocabulary_size), np.float32)
    tokens = (c_int32 * count)()
    arrays = (
        (c_uint32 * count)(*draws.keys),
        (c_int32 * len(draws.bias))(*draws.bias),
        (c_int32 * len(draws.ends))(*draws.ends),
        (c_float * len(draws.bias))(*draws.bias.values()),
    )
    to_piece, vocabulary = ggml_address(b"llama_token_to_piece"), _vocabulary(_model(context))
    run = _Run(
        _Shadow(ggml_address(b"llama_memory_seq_cp"), *shadow or ()),
        _Triggers(to_piece, vocabulary, draws.triggers, len(draws.triggers)),
        *(ggml_address(b"llama_decode"), ggml_address(b"llama_get_logits"), context),
        *map(addressof, (batch, draws.chain, *arrays)),
        *(len(draws.bias), len(draws.ends), vocabulary_size, count + 1, seconds),
        *(rows.ctypes.data, addressof(tokens)),
    )
    status: int = _compiled()(addressof(run))
    return status, tokens[: max(run.steps - 1, 0)], rows[: run.steps]
