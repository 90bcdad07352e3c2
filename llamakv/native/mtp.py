"""A context for multi-token prediction (MTP): layers that guess a token from a hidden state."""

from ctypes import POINTER, c_float
from dataclasses import replace
from typing import Any

import numpy as np

from llamakv.core.config import EngineConfig
from llamakv.native.cells import Floats
from llamakv.native.context import Context, TokenSlice
from llamakv.native.library import lib
from llamakv.native.model import Model
from llamakv.native.sizes import Sizes

_READ_AT_ONCE = 128


def mtp_sizes(model: Model, target: Sizes) -> Sizes:
    """One with a sliding window shares the target's cells, and so must lay them out alike."""
    if model.window:
        return replace(target, n_outputs=1)
    return replace(target, n_batch=_READ_AT_ONCE, n_ubatch=None, n_outputs=1)


class MtpContext(Context):
    """Each token comes with the hidden state of the position before it.

    `common/speculative.cpp` is the reference. Close it before its target.
    """

    def __init__(self, model: Model, config: EngineConfig, sizes: Sizes, target: Context) -> None:
        self._target = target
        self.width = model.width
        super().__init__(model, config, sizes)
        self.memory.can_roll_back = True  # A hybrid's MTP layer is one of attention.
        self.shares_cells = bool(lib.llama_get_ctx_other(self._pointer))
        """Whether it attends to the target's cells, and has none of its own."""
        # Asked only for its outputs' states, Qwen3.5's layer gives those of its first tokens.
        for context in (self, target):
            lib.llama_set_embeddings_nextn(context._pointer, True, self.shares_cells)

    def target_states(self, count: int) -> Floats:
        """Of the target's last step: one for each token, or if cells are shared, each output."""
        return self._states_of(self._target, count)

    def read(self, part: TokenSlice, states: Floats) -> None:
        self._decode(part, states)

    def predict(self, part: TokenSlice, states: Floats) -> tuple[int, Floats]:
        """The likeliest token after the slice, and the state to predict the next one from."""
        token = int(self._decode(part, states)[0].argmax())
        return token, self._states_of(self, len(part.tokens))[-1:]

    def _decode(self, part: TokenSlice, states: Floats) -> Floats:
        if states.shape != (len(part.tokens), self.width):
            raise ValueError(f"{len(part.tokens)} tokens cannot take states of {states.shape}.")
        states = np.ascontiguousarray(states, np.float32)
        batch: Any = self._batch.struct
        batch.embd = states.ctypes.data_as(POINTER(c_float))
        logits = self.decode([part])
        assert logits is not None  # Nothing interrupts this context.
        return logits

    def _states_of(self, context: Context, count: int) -> Floats:
        if not (rows := lib.llama_get_embeddings_nextn(context._pointer)):
            raise RuntimeError("llama.cpp gave no hidden states")
        return np.array(np.ctypeslib.as_array(rows, (count, self.width)), np.float32)

    def _params(self, model: Model, config: EngineConfig) -> Any:
        params = super()._params(model, config)
        params.ctx_type = lib.LLAMA_CONTEXT_TYPE_MTP
        params.ctx_other = self._target._pointer
        return params
