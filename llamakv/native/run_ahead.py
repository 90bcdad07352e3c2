"""Take a whole step, or several of one sequence, without taking the GIL back in between."""

import ctypes
from ctypes import addressof, c_char_p, c_double, c_float, c_int32, c_uint32, c_void_p
from time import perf_counter
from typing import Any

import numpy as np

from llamakv.native.kernels import binding
from llamakv.native.library import ggml_address, lib, quick
from llamakv.native.sampling import Draws, Logits

_model = quick("llama_get_model", c_void_p, c_void_p)
_vocabulary = quick("llama_model_get_vocab", c_void_p, c_void_p)
_logits_when_ready = ctypes.CFUNCTYPE(c_void_p, c_void_p)(("llama_get_logits", lib._lib))
_DECODE, _GET_LOGITS = ggml_address(b"llama_decode"), ggml_address(b"llama_get_logits")


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("decode", "get_logits", "context", "batch", "logits")),
        ("seconds", c_double),
    )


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
        ("call", _Call),
        ("shadow", _Shadow),
        ("triggers", _Triggers),
        *((name, c_void_p) for name in ("chain", "keys", "biased", "ends", "biases")),
        *((name, c_int32) for name in ("bias_count", "end_count", "vocabulary", "most")),
        ("seconds", c_double),
        ("rows", c_void_p),
        ("tokens", c_void_p),
        ("steps", c_int32),
    )


def _compiled(name: str) -> Any:
    return binding.optional_function(name, c_int32, c_void_p)


def is_available() -> bool:
    return _compiled("llamakv_run_ahead") is not None


def step_on_gpu(context: Any, batch: Any) -> tuple[int, int, float]:
    """A GPU is still at work when llama_decode returns, and asking for logits waits for it.

    Returns the status, the address of the logits, and the seconds until they were ready.
    """
    if (step := _compiled("llamakv_step")) is None:
        started = perf_counter()
        status = lib.llama_decode(context, batch)
        return status, _logits_when_ready(context), perf_counter() - started
    call = _Call(_DECODE, _GET_LOGITS, context, addressof(batch))
    return step(addressof(call)), call.logits, call.seconds


def run_ahead(
    context: Any,
    batch: Any,
    shadow: tuple[Any, int] | None,
    vocabulary_size: int,
    draws: Draws,
    seconds: float,
) -> tuple[int, list[int], Logits, float]:
    """Decode the batch's one token, and then each that is drawn, until `seconds` have passed.

    A `shadow`, as its memory and its id, gets each new cell before the next step.
    Returns llama_decode's last status, the tokens that followed, a row for every step, and the
    seconds that it took.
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
        _Call(_DECODE, _GET_LOGITS, context, addressof(batch)),
        _Shadow(ggml_address(b"llama_memory_seq_cp"), *shadow or ()),
        _Triggers(to_piece, vocabulary, draws.triggers, len(draws.triggers)),
        *map(addressof, (draws.chain, *arrays)),
        *(len(draws.bias), len(draws.ends), vocabulary_size, count + 1, seconds),
        *(rows.ctypes.data, addressof(tokens)),
    )
    status: int = _compiled("llamakv_run_ahead")(addressof(run))
    return status, tokens[: max(run.steps - 1, 0)], rows[: run.steps], run.call.seconds
