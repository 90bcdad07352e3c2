"""A context that gives hidden states in place of logits, and what a model wants as its input."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from ctypes import c_float, c_void_p, cast
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.native.batch import Slice
from llamakv.native.context import Context, TokenSlice
from llamakv.native.library import lib
from llamakv.native.model import Model

# WordPiece gives up on a word of over 100 characters, but llama.cpp's spells it out.
_OVERLONG_WORD = re.compile(r"(?<![A-Za-z0-9])[A-Za-z0-9]{101,}")
_UNKNOWN_LETTER = "\U00013000"


class EmbeddingContext(Context):
    """Every token is an output. Pooling is left to the caller, so that a text may take steps."""

    def warm_up(self) -> None:
        self.memory.can_roll_back = False
        self.hidden_states([TokenSlice([0, 0], outputs=2)])
        self.clear()

    def hidden_states(self, slices: Sequence[Slice]) -> NDArray[np.float32]:
        """One row for each token. They are valid until the next call."""
        count = self._batch.fill(slices)
        self._guard.check()
        status = lib.llama_decode(self._pointer, self._batch.struct)
        self._guard.check()
        if status:
            raise RuntimeError(f"llama_decode returned {status}")
        if not (address := cast(lib.llama_get_embeddings(self._pointer), c_void_p).value):
            raise RuntimeError("llama.cpp gave no hidden states")
        floats = (c_float * (count * self._width)).from_address(address)
        return np.frombuffer(memoryview(floats), np.float32).reshape(count, -1)

    def clear(self) -> None:
        lib.llama_memory_clear(lib.llama_get_memory(self._pointer), False)

    def _params(self, model: Model, config: EngineConfig) -> Any:
        if not model.code_path.embeds:
            raise ModelError(
                "This build of llama.cpp crashes when it computes embeddings with this model. "
                "Use another build, or another model. `llamakv doctor MODEL` says more."
            )
        self._width = model.width
        params = super()._params(model, config)
        params.embeddings, params.pooling_type = True, lib.LLAMA_POOLING_TYPE_NONE
        return params


def framed(model: Model, encode: Callable[[str], list[int]], text: str) -> list[int]:
    """A text's tokens, between those that the model was trained to find around one."""
    own, vocabulary = lib.llama_model_get_vocab(model.pointer), model.vocabulary
    if lib.llama_vocab_type(own) == lib.LLAMA_VOCAB_TYPE_WPM:
        rules = (f"tokenizer.ggml.normalizer.{key}" for key in ("strip_accents", "lowercase"))
        if next(filter(None, map(model.metadata, rules)), "true") == "true":
            text = unicodedata.normalize("NFD", text)  # llama.cpp's keeps only a first part.
        text = _OVERLONG_WORD.sub(_UNKNOWN_LETTER, text)
        first, last = vocabulary.bos, lib.llama_vocab_sep(own)
    else:
        first = vocabulary.bos if vocabulary.adds_bos else None
        last = vocabulary.eos if lib.llama_vocab_get_add_eos(own) else None
    return [n for n in (first, *encode(text), last) if n is not None and 0 <= n < vocabulary.size]
