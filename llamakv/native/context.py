"""A llama.cpp context: decoding, and the sequences in its unified KV pool."""

import ctypes
import sys
from collections.abc import Sequence
from ctypes import c_bool, c_int32, c_void_p
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from llamakv.config import EngineConfig
from llamakv.errors import ModelError
from llamakv.native.batch import Batch, Run
from llamakv.native.library import collect_errors, expect_failure, lib, quick
from llamakv.native.model import Model
from llamakv.native.sampling import Logits

_remove = quick("llama_memory_seq_rm", c_bool, c_void_p, c_int32, c_int32, c_int32)
_share = quick("llama_memory_seq_cp", None, c_void_p, c_int32, c_int32, c_int32, c_int32)
_first = quick("llama_memory_seq_pos_min", c_int32, c_void_p, c_int32)
_last = quick("llama_memory_seq_pos_max", c_int32, c_void_p, c_int32)
_logits_now = quick("llama_get_logits", c_void_p, c_void_p)
_logits_when_ready = ctypes.CFUNCTYPE(c_void_p, c_void_p)(("llama_get_logits", lib._lib))

# ggml asks the abort callback after every graph node, so it must not be Python, which would wait
# for the GIL each time. C's strlen on a string of zero or one characters is such a function.
_libc = ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)
_READ_FLAG = ctypes.cast(_libc.strlen, lib.ggml_abort_callback)

_ROPE_SCALING = {"none": 0, "linear": 1, "yarn": 2, "longrope": 3}
_ROPE_OPTIONS = [name for name in EngineConfig.model_fields if name.startswith(("rope_f", "yarn_"))]
_ABORTED = 2
_FAILURES = {1: "the KV pool had no room", -1: "the batch was invalid", -2: "it ran out of memory"}


@dataclass(frozen=True, slots=True)
class Sizes:
    """A context's dimensions, with every default worked out."""

    n_ctx: int
    n_batch: int
    n_outputs: int
    n_seq_max: int
    n_threads: int


@dataclass(frozen=True, slots=True)
class _Probe:
    tokens: list[int]
    start: int = 0
    sequence_id: int = 0
    outputs: int = 1


class Context:
    """Implements `llamakv.cache.memory.Memory`. Only `interrupt` may come from another thread."""

    def __init__(self, model: Model, config: EngineConfig, sizes: Sizes) -> None:
        self.sizes = sizes
        self.can_roll_back = not model.recurrent
        self.native_seconds = 0.0
        """How long the last `decode` spent inside llama.cpp."""
        self._window = model.window
        self._on_gpu = model.n_gpu_layers > 0
        self._vocabulary_size = model.vocabulary.size
        self._flag = ctypes.create_string_buffer(2)
        self._logits_address = 0
        self._logits: Logits = np.empty((0, self._vocabulary_size), np.float32)
        params = self._params(model, config)
        with collect_errors() as errors:
            pointer = lib.llama_init_from_model(model.pointer, params)
        if not pointer:
            raise ModelError(
                f"llama.cpp could not make a context with n_ctx={sizes.n_ctx:,}: "
                f"{errors[0] if errors else 'it gave no cause'}. Lower n_ctx or n_batch."
            )
        self._pointer: Any = pointer
        self._memory = lib.llama_get_memory(pointer)
        if not self._memory:
            self.close()
            raise ModelError("This model keeps no state between tokens. Choose a chat model.")
        self._batch = Batch(
            lib.llama_n_batch(pointer), params.n_outputs_max, sizes.n_seq_max, model.vocabulary.size
        )

    @property
    def interruptible(self) -> bool:
        """Whether a step can be stopped half way and leave the pool as it was."""
        return self.can_roll_back and not self._on_gpu

    def warm_up(self) -> None:
        """Touch the weights and buffers, and find out whether a tail can really be removed."""
        flag = self._flag
        expect_failure(lambda: bool(flag.value))
        self.decode([_Probe([0, 0])])
        self.can_roll_back = self.can_roll_back and _remove(self._memory, 0, 1, -1)
        self.decode([_Probe([0], start=self.length(0))])
        self.truncate(0, 0)

    def decode(self, runs: Sequence[Run]) -> Logits | None:
        """Compute one step. Its rows of logits are valid until the next. None if interrupted."""
        outputs = self._batch.fill(runs)
        started = perf_counter()
        status = lib.llama_decode(self._pointer, self._batch.struct)
        # A GPU is still at work when llama_decode returns, and asking for logits waits for it.
        address = (_logits_when_ready if self._on_gpu else _logits_now)(self._pointer)
        self.native_seconds = perf_counter() - started
        if status == _ABORTED:
            return None
        if status:
            cause = _FAILURES.get(status, "the backend failed")
            raise RuntimeError(f"llama_decode returned {status}: {cause}")
        if outputs and (address != self._logits_address or outputs > len(self._logits)):
            floats = (ctypes.c_float * (outputs * self._vocabulary_size)).from_address(address)
            self._logits = np.frombuffer(memoryview(floats), np.float32).reshape(outputs, -1)
            self._logits_address = address
        return self._logits[:outputs]

    def interrupt(self, on: bool = True) -> None:
        """Make decoding on a CPU stop at the next graph node, until this is switched off."""
        self._flag.value = b"!" if on else b""

    def can_resume(self, sequence_id: int, position: int) -> bool:
        if position == self.length(sequence_id) and not self.can_roll_back:
            return True
        # llama.cpp overwrites cells that have left the sliding window, even with swa_full.
        needed_from = max(0, position - self._window + 1) if self._window else 0
        return self.can_roll_back and 0 <= _first(self._memory, sequence_id) <= needed_from

    def share(self, source_id: int, target_id: int, length: int) -> None:
        _share(self._memory, self._checked(source_id), self._checked(target_id), 0, length)

    def truncate(self, sequence_id: int, length: int) -> None:
        if not _remove(self._memory, self._checked(sequence_id), length or -1, -1):
            raise RuntimeError(f"llama.cpp cannot cut sequence {sequence_id} to {length} tokens")

    def length(self, sequence_id: int) -> int:
        return int(_last(self._memory, self._checked(sequence_id))) + 1

    def close(self) -> None:
        if self._pointer:
            lib.llama_free(self._pointer)
            self._pointer = self._memory = None

    def _checked(self, sequence_id: int) -> int:
        if not 0 <= sequence_id < self.sizes.n_seq_max:
            raise IndexError(f"There is no sequence {sequence_id} among {self.sizes.n_seq_max}.")
        return sequence_id

    def _params(self, model: Model, config: EngineConfig) -> Any:
        sizes = self.sizes
        params = lib.llama_context_default_params()
        # llama.cpp rounds n_ctx up too, but only after it has clamped n_batch to it.
        params.n_ctx = -(-sizes.n_ctx // 256) * 256
        # It reserves a token and an output for every sequence, and aborts if they do not fit.
        params.n_outputs_max = min(max(sizes.n_outputs, sizes.n_seq_max), params.n_ctx)
        params.n_batch = params.n_ubatch = max(sizes.n_batch, params.n_outputs_max, 2)
        params.n_seq_max = sizes.n_seq_max
        params.n_threads = params.n_threads_batch = sizes.n_threads
        params.kv_unified = True
        params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_AUTO
        params.no_perf = True
        params.abort_callback = _READ_FLAG
        params.abort_callback_data = ctypes.addressof(self._flag)
        if config.rope_scaling_type is not None:
            params.rope_scaling_type = _ROPE_SCALING[config.rope_scaling_type]
        for name in _ROPE_OPTIONS:
            if (value := getattr(config, name)) is not None:
                setattr(params, name, value)
        if model.kernels is not None:
            model.kernels.configure_context(params)
        return params
