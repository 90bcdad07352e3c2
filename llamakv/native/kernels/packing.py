"""Decide how much of a model's weights our kernels may keep a packed copy of."""

import ctypes
import logging
import os
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

from llamakv.core.shards import shard_paths
from llamakv.host import free_memory
from llamakv.native.library import ggml_function, lib

_logger = logging.getLogger("llamakv")

_OUR_TYPES = {lib.GGML_TYPE_Q8_0, lib.GGML_TYPE_Q4_K, lib.GGML_TYPE_Q5_K, lib.GGML_TYPE_Q6_K}
_FLOAT_TYPES = {lib.GGML_TYPE_F32, lib.GGML_TYPE_F16}
_ACCELERATOR = 3  # GGML_BACKEND_DEVICE_TYPE_ACCEL
_SHARE_OF_MEMORY = 0.75  # The rest is for the KV cache and the host program.


@dataclass(frozen=True, slots=True)
class Choice:
    budget: int
    """Bytes that our packed copies may take. Weights beyond it stay with llama.cpp."""
    nearly_all: bool = False
    """Whether so little of the file is still read that its pages are cheap to let go of."""


def choose(path: Path, *, evictable: bool = True) -> Choice:
    """`evictable`: the file is mapped and not locked, so its pages give way to our copy."""
    if reason := obstacle():
        return _leave(reason)
    ours = theirs = total = 0
    for name, kind, size in tensors(path):
        total += size
        if is_packable(name, kind):
            ours += size
        elif kind not in _FLOAT_TYPES:
            theirs += size
    budget = int(free_memory() * _SHARE_OF_MEMORY) - theirs - (0 if evictable else ours)
    if ours > budget:
        return _leave("there is too little memory for a packed copy of the weights")
    return Choice(budget, nearly_all=ours > 0.99 * total)


def is_packable(name: bytes, kind: int) -> bool:
    return kind in _OUR_TYPES and b"_exps" not in name  # Experts go through MUL_MAT_ID.


def obstacle() -> str | None:
    """Why llama.cpp multiplies the weights of every model, if it does."""
    if _has_accelerator():
        # BLAS and its like compute in the CPU's buffers, so the hook cannot tell their nodes from
        # the CPU's, and they abort on an op that they do not know.
        return "this build has an accelerator backend"
    return None


def _has_accelerator() -> bool:
    return bool(ggml_function("ggml_backend_dev_by_type", c_void_p, c_int)(_ACCELERATOR))


def _leave(reason: str) -> Choice:
    _logger.info("Leaving weight multiplication to llama.cpp: %s", reason)
    return Choice(budget=0)


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


def tensors(path: Path) -> Iterator[tuple[bytes, int, int]]:
    """Yield each tensor's name, type and bytes. ggml reads a header far faster than `gguf`."""
    read = ggml_function("gguf_init_from_file", c_void_p, c_char_p, _GgufParams)
    count = ggml_function("gguf_get_n_tensors", c_int64, c_void_p)
    name = ggml_function("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
    kind = ggml_function("gguf_get_tensor_type", c_int, c_void_p, c_int64)
    size = ggml_function("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
    for shard in shard_paths(path):
        # A bad file is for the model loader to report.
        if header := read(os.fsencode(shard), _GgufParams(no_alloc=True)):
            try:
                for i in range(count(header)):
                    yield name(header, i), kind(header, i), size(header, i)
            finally:
                ggml_function("gguf_free", None, c_void_p)(header)
