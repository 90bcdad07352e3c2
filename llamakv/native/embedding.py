"""A context that gives hidden states in place of logits, and what a model wants as its input."""

from collections.abc import Sequence
from ctypes import c_float, c_void_p, cast
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.core.config import EngineConfig
from llamakv.core.embedding import POOLS_PROMPT_KEY, PROMPT_KEY, Framing
from llamakv.core.errors import ModelError
from llamakv.native.batch import Slice
from llamakv.native.context import Context, TokenSlice
from llamakv.native.library import lib
from llamakv.native.model import Model


class EmbeddingContext(Context):
    """Every token is an output. Pooling is left to the caller, so that a text may take steps."""

    def warm_up(self) -> None:
        self.memory.can_roll_back = False
        self.try_out([0, 0])

    def try_out(self, tokens: list[int]) -> None:
        self.hidden_states([TokenSlice(tokens, outputs=len(tokens))])
        self.clear()

    def hidden_states(self, slices: Sequence[Slice]) -> NDArray[np.float32]:
        """One row for each token. They are valid until the next call.

        Where only a text's last token counts, only each slice's last row is filled.
        """
        count = self._batch.fill(slices)
        self._decode(self._batch.struct)
        if self._pools_last:
            rows = np.zeros((count, self._width), np.float32)
            for part, end in zip(slices, accumulate(s.outputs for s in slices), strict=True):
                rows[end - 1] = np.ctypeslib.as_array(self._pooled(part), (self._width,))
            return rows
        if not (address := cast(lib.llama_get_embeddings(self._pointer), c_void_p).value):
            raise RuntimeError("llama.cpp gave no hidden states")
        floats = (c_float * (count * self._width)).from_address(address)
        return np.frombuffer(memoryview(floats), np.float32).reshape(count, -1)

    def clear(self) -> None:
        lib.llama_memory_clear(lib.llama_get_memory(self._pointer), False)

    def _pooled(self, part: Slice) -> Any:
        if not (output := lib.llama_get_embeddings_seq(self._pointer, part.sequence_id)):
            raise RuntimeError("llama.cpp gave nothing for a sequence")
        return output

    def _decode(self, batch: Any) -> None:
        self._guard.check()
        status = lib.llama_decode(self._pointer, batch)
        self._guard.check()
        if status:
            raise RuntimeError(f"llama_decode returned {status}")

    def _params(self, model: Model, config: EngineConfig) -> Any:
        if not model.code_path.embeds:
            raise ModelError(
                "This build of llama.cpp crashes when it computes embeddings with this model. "
                "Use another build, or another model. `llamakv doctor MODEL` says more."
            )
        self._width = model.width
        params = super()._params(model, config)
        params.embeddings, params.pooling_type = True, lib.LLAMA_POOLING_TYPE_NONE
        self._pools_last = model.generates and not makes_logits(model)
        if self._pools_last:
            params.pooling_type = lib.LLAMA_POOLING_TYPE_LAST
        return params


def makes_logits(model: Model) -> bool:
    """Unless it does the pooling, llama.cpp computes logits for every token beside its state."""
    return model.generates and model.pooling not in ("last", "rank")


def framing_of(model: Model, config: EngineConfig) -> Framing:
    own, vocabulary = lib.llama_model_get_vocab(model.pointer), model.vocabulary

    def known(*tokens: int | None) -> tuple[int, ...]:
        return tuple(n for n in tokens if n is not None and 0 <= n < vocabulary.size)

    separator = lib.llama_vocab_sep(own)
    if lib.llama_vocab_type(own) == lib.LLAMA_VOCAB_TYPE_WPM:
        before = known(vocabulary.bos)
        between = after = known(separator)
    else:
        before = known(vocabulary.bos if vocabulary.adds_bos else None)
        after = known(vocabulary.eos if lib.llama_vocab_get_add_eos(own) else None)
        between = after + known(separator if lib.llama_vocab_get_add_sep(own) else None)
    stored = {
        name: prompt
        for name in ("query", "document", "default")
        if (prompt := model.metadata(PROMPT_KEY.format(name))) is not None
    }
    return Framing(
        before=before,
        between=between,
        after=after,
        pair_template=model.metadata("tokenizer.chat_template.rerank"),
        prompts=stored | {str(name): text for name, text in config.embedding_prompts.items()},
        pools_prompt=model.metadata(POOLS_PROMPT_KEY) != "false",
    )
