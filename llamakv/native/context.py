"""A llama.cpp context, and decoding in it."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from ctypes import c_int32, c_void_p
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.native.adapters import AdapterSet, apply_adapters
from llamakv.native.architectures import IGNORE_OUTPUT_FLAGS, ONE_SEQUENCE_AT_A_TIME
from llamakv.native.batch import Batch, Slice
from llamakv.native.context_params import context_params, kv_settings
from llamakv.native.headroom import Headroom
from llamakv.native.library import collect_errors, collect_lines, expect_failure, lib, quick
from llamakv.native.memories import open_memory, workable
from llamakv.native.model import Model
from llamakv.native.residency import Reservation
from llamakv.native.rows import MediaRows
from llamakv.native.run_ahead import run_ahead, step_on_gpu
from llamakv.native.sampling import Draws, Logits
from llamakv.native.sizes import Sizes
from llamakv.native.thread_pool import attach_thread_pool, free_thread_pool

_logits_now = quick("llama_get_logits", c_void_p, c_void_p)
_set_threads = quick("llama_set_n_threads", None, c_void_p, c_int32, c_int32)

# ggml asks the abort callback after each of its nodes, so it must not be Python, which would wait
# for the GIL each time. C's strlen on a string of zero or one characters is such a function.
_libc = ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)
_READ_FLAG = ctypes.cast(_libc.strlen, lib.ggml_abort_callback)

_ABORTED = 2
_FAILURES = {1: "the KV pool had no room", -1: "the batch was invalid", -2: "it ran out of memory"}


@dataclass(frozen=True, slots=True)
class TokenSlice:
    tokens: list[int]
    start: int = 0
    sequence_id: int = 0
    outputs: int = 1


class Context:
    """Only `interrupt` may come from another thread."""

    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        sizes: Sizes,
        observer: Callable[[Any], None] | None = None,
    ) -> None:
        """`observer` may set the parameters' graph callback, in place of the kernels."""
        self.sizes = sizes = workable(model, sizes)
        self.adapters: AdapterSet = ()
        self.native_seconds = 0.0
        """How long the last `decode` spent inside llama.cpp."""
        self.on_gpu = model.n_gpu_layers > 0
        self._guard = model.guard
        self._vocabulary_size = model.vocabulary.size
        self._flag = ctypes.create_string_buffer(2)
        self._logits_address = 0
        self._logits: Logits = np.empty((0, self._vocabulary_size), np.float32)
        params = self._params(model, config)
        if observer is not None:
            observer(params)
        elif model.kernels is not None:
            model.kernels.configure_context(params)
        self.kv_settings = kv_settings(config, long_rope=model.uses_long_rope(params.n_ctx))
        if not sizes.swa_full:
            self.kv_settings["swa_full"] = False
        if not model.code_path.rotates:
            self.kv_settings["rotates"] = False
        self.cell_bytes = 0
        self.headroom = Headroom(transposed_values=config.flash_attn is False)
        self._reservation = Reservation(self.headroom)
        with collect_errors() as errors, collect_lines() as lines, self._reservation.collecting():
            pointer = lib.llama_init_from_model(model.pointer, params)
        if not pointer:
            raise ModelError(
                f"llama.cpp could not make a context with n_ctx={sizes.n_ctx:,}: "
                f"{errors[0] if errors else 'it gave no cause'}. Lower n_ctx or n_batch"
                f"{'' if config.kv_type == 'f16' else ', or leave kv_type out'}."
            )
        self._pointer: Any = pointer
        self._reservation.keep()
        self._thread_pool = attach_thread_pool(pointer, sizes.n_threads)
        self.skips_other_cells = any("K/V rows enabled" in line for line in lines)
        """Whether a sequence's attention costs only as much as its own cells. Not on Vulkan."""
        if not lib.llama_get_memory(pointer) and model.generates:
            self.close()
            raise ModelError("This model keeps no state between tokens. Choose a chat model.")
        self.memory, self.states = open_memory(pointer, model, sizes)
        self.can_save = not self.memory.can_roll_back
        """Whether `states` may be used."""
        self._architecture = model.metadata("general.architecture")
        self._batch = Batch(
            lib.llama_n_batch(pointer), params.n_outputs_max, sizes.n_seq_max, model.vocabulary.size
        )

    @property
    def interruptible(self) -> bool:
        """Whether a step can be stopped half way and leave the pool as it was."""
        return self.memory.can_roll_back and not self.on_gpu

    @property
    def can_edit(self) -> bool:
        """Whether saved cells hold every layer, so that a drop can be carried out on them."""
        return self.can_save and self.sizes.swa_full

    def warm_up(self) -> None:
        """Touch the weights and buffers, and find out whether a tail can really be removed."""
        flag = self._flag
        expect_failure(lambda: bool(flag.value))
        self.decode([TokenSlice([0, 0])])
        self.memory.probe(0)
        self.decode([TokenSlice([0], start=self.memory.length(0))])
        self.can_save = self.can_save or self.memory.can_roll_back
        if self.can_save:
            one, two = (len(self.states.save_cells(0, 0, end)) for end in (1, 2))
            self.cell_bytes = two - one
        self.memory.truncate(0, 0)

    def decode(self, slices: Sequence[Slice]) -> Logits | None:
        """Compute one step. Its rows of logits are valid until the next. None if interrupted."""
        if folds := self.memory.folds:
            slices = [
                TokenSlice(
                    r.tokens, folds.position(r.sequence_id, r.start), r.sequence_id, r.outputs
                )
                if r.sequence_id in folds
                else r
                for r in slices
            ]
        if self._architecture in ONE_SEQUENCE_AT_A_TIME:
            return self._run_in_turn([[part] for part in slices])
        if self._architecture in IGNORE_OUTPUT_FLAGS:
            return self._run_in_turn(_split_at_outputs(slices))
        return self._run(self._batch.struct, slices, self._batch.fill(slices))

    def run_ahead(self, part: Slice, draws: Draws, seconds: float) -> tuple[list[int], Logits]:
        """Decode one token, then those that are drawn. Returns them, and every step's logits.

        The memory has room for a micro-batch of them. If interrupted, it gives the whole steps.
        """
        position = self.memory.folds.position(part.sequence_id, part.start)
        self._batch.fill([TokenSlice(part.tokens, position, part.sequence_id)])
        self._guard.check()
        self.memory.before_step()
        shadow = self.memory.shadow(part.sequence_id)
        status, drawn, logits, self.native_seconds = run_ahead(
            self._pointer, self._batch.struct, shadow, self._vocabulary_size, draws, seconds
        )
        self._guard.check()
        if status != _ABORTED:
            _check(status)
        return drawn, logits

    def use_threads(self, count: int) -> None:
        _set_threads(self._pointer, count, count)

    def decode_media(self, part: Slice, rows: MediaRows, start: int) -> Logits | None:
        """Like `decode`, for cells of the span that begins at `start`. It gives no logits."""
        if len(part.tokens) > (
            most := self.sizes.n_batch if rows.causal else self.sizes.micro_batch
        ):
            raise ValueError(f"A step holds at most {most} cells.")
        position = self.memory.folds.position(part.sequence_id, start)
        batch = rows.batch(part.sequence_id, position, part.start - start, len(part.tokens))
        lib.llama_set_causal_attn(self._pointer, rows.causal)
        try:
            return self._run(batch, [part], 0)
        finally:
            lib.llama_set_causal_attn(self._pointer, True)

    def release_cells(self) -> None:
        """Give the pool's pages back to the system. No sequence may hold anything."""
        if self._reservation.has_buffers:
            lib.llama_memory_clear(lib.llama_get_memory(self._pointer), True)
            self.headroom.forget()

    def adapt(self, adapters: AdapterSet) -> None:
        apply_adapters(self._pointer, adapters)
        self.adapters = adapters

    def _run_in_turn(self, batches: Sequence[Sequence[Slice]]) -> Logits | None:
        rows = []
        for slices in batches:
            if (logits := self._run(self._batch.struct, slices, self._batch.fill(slices))) is None:
                return None
            rows.append(logits.copy())
        return np.concatenate(rows)

    def _run(self, batch: Any, slices: Sequence[Slice], outputs: int) -> Logits | None:
        self._guard.check()
        self.memory.before_step()
        if self.on_gpu:
            status, address, self.native_seconds = step_on_gpu(self._pointer, batch)
        else:
            started = perf_counter()
            status = lib.llama_decode(self._pointer, batch)
            address = _logits_now(self._pointer)
            self.native_seconds = perf_counter() - started
        self._guard.check()  # Cells from other weights must not be kept.
        if status == _ABORTED:
            return None
        _check(status)
        if self.memory.window:
            for part in slices:
                self.memory.protect(part.sequence_id, part.start)
        if outputs and (address != self._logits_address or outputs > len(self._logits)):
            floats = (ctypes.c_float * (outputs * self._vocabulary_size)).from_address(address)
            self._logits = np.frombuffer(memoryview(floats), np.float32).reshape(outputs, -1)
            self._logits_address = address
        return self._logits[:outputs]

    def interrupt(self, on: bool = True) -> None:
        """Make decoding on a CPU stop after its node or convoy, until this is switched off."""
        self._flag.value = b"!" if on else b""

    def close(self) -> None:
        if self._pointer:
            self._reservation.close()
            lib.llama_free(self._pointer)
            free_thread_pool(self._thread_pool)
            self._pointer = None

    def _params(self, model: Model, config: EngineConfig) -> Any:
        params = context_params(config, self.sizes, model.window)
        params.abort_callback = _READ_FLAG
        params.abort_callback_data = ctypes.addressof(self._flag)
        return params


def _split_at_outputs(slices: Sequence[Slice]) -> list[list[TokenSlice]]:
    """Batches in which either no token gets logits, or all do."""
    batches: list[list[TokenSlice]] = [[], []]
    for part in slices:
        if any(earlier.sequence_id == part.sequence_id for earlier in batches[-1]):
            batches += [[], []]
        silent, heard = batches[-2:]
        if cut := len(part.tokens) - part.outputs:
            silent.append(TokenSlice(part.tokens[:cut], part.start, part.sequence_id, 0))
        if part.outputs:
            tokens = part.tokens[cut:]
            heard.append(TokenSlice(tokens, part.start + cut, part.sequence_id, part.outputs))
    return list(filter(None, batches))


def _check(status: int) -> None:
    if status:
        cause = _FAILURES.get(status, "the backend failed")
        raise RuntimeError(f"llama_decode returned {status}: {cause}")
