"""The arrays that one decode call reads."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int8, c_int32, c_void_p
from typing import Any, Protocol

from llamakv.native.library import lib


class Slice(Protocol):
    """Consecutive tokens of one sequence. The last `outputs` of them get logits."""

    @property
    def sequence_id(self) -> int: ...
    @property
    def start(self) -> int: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def outputs(self) -> int: ...


class Batch:
    """A reusable `llama_batch` that refuses whatever would abort llama.cpp."""

    def __init__(self, capacity: int, max_outputs: int, sequences: int, vocabulary: int) -> None:
        self._capacity, self._max_outputs, self._vocabulary = capacity, max_outputs, vocabulary
        self._tokens: Any = (c_int32 * capacity)()
        self._positions: Any = (c_int32 * capacity)()
        self._wants_logits: Any = (c_int8 * capacity)()
        self._id_pointers = (c_void_p * capacity)()
        self._ids = (c_int32 * sequences)(*range(sequences))
        self._addresses = {n: ctypes.addressof(self._ids) + 4 * n for n in range(sequences)}
        self.struct = lib.llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=(c_int32 * capacity)(*[1] * capacity),
            seq_id=ctypes.cast(self._id_pointers, ctypes.POINTER(ctypes.POINTER(c_int32))),
            logits=self._wants_logits,
        )

    def fill(self, slices: Sequence[Slice]) -> int:
        """Lay the runs out in order. Returns how many rows of logits they ask for."""
        at = outputs = 0
        for run in slices:
            tokens, count = run.tokens, len(run.tokens)
            end = at + count
            outputs += run.outputs
            if end > self._capacity or outputs > self._max_outputs:
                raise ValueError(
                    f"A step holds at most {self._capacity} tokens and {self._max_outputs} outputs."
                )
            if min(tokens) < 0 or max(tokens) >= self._vocabulary:
                raise ValueError(f"A token is outside the vocabulary of {self._vocabulary}.")
            self._tokens[at:end] = tokens
            self._positions[at:end] = range(run.start, run.start + count)
            self._id_pointers[at:end] = [self._addresses[run.sequence_id]] * count
            self._wants_logits[at:end] = [0] * (count - run.outputs) + [1] * run.outputs
            at = end
        self.struct.n_tokens = at
        return outputs
