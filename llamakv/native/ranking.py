"""A context that gives a reranker's scores."""

from collections.abc import Sequence
from ctypes import POINTER, c_float, c_uint32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.native.batch import Slice
from llamakv.native.context import TokenSlice
from llamakv.native.embedding import EmbeddingContext
from llamakv.native.library import extension, lib
from llamakv.native.model import Model
from llamakv.native.sizes import Sizes
from llamakv.native.tensors import read_floats

_TOKEN_ROWS = (
    "_Z29llama_model_get_tok_embd_rowsPK11llama_modelPKijPf",
    "?llama_model_get_tok_embd_rows@@YAIPEBUllama_model@@PEBHIPEAM@Z",
    "llama_model_get_tok_embd_rows",
)
_AFFIRMING = (b"yes", b"true")


class RankingContext(EmbeddingContext):
    """llama.cpp pools each sequence, and puts it through the model's head.

    Its BERT gives every token the first segment's type, which is wrong for the text after a
    query. So an encoder with two types gets rows of embeddings in place of ids, with the
    difference between the types added.
    """

    def __init__(self, model: Model, config: EngineConfig, sizes: Sizes) -> None:
        _check_head(model)
        self._model = model
        self._separator = lib.llama_vocab_sep(lib.llama_model_get_vocab(model.pointer))
        self._second_type = _second_type(model)
        super().__init__(model, config, sizes)

    def try_out(self, tokens: list[int]) -> None:
        self.scores([TokenSlice(tokens, outputs=len(tokens))])
        self.clear()

    def scores(self, slices: Sequence[Slice]) -> list[float]:
        """For each slice, of its sequence as far as it goes."""
        self._batch.fill(slices)
        batch: Any = self._batch.struct
        if self._second_type is not None:
            rows = self._rows(slices, self._second_type)
            batch = lib.llama_batch.from_buffer_copy(batch)
            batch.token, batch.embd = None, rows.ctypes.data_as(POINTER(c_float))
        self._decode(batch)
        return [float(self._pooled(part)[0]) for part in slices]

    def _rows(self, slices: Sequence[Slice], second_type: NDArray[np.float32]) -> Any:
        tokens = np.array([token for part in slices for token in part.tokens], np.int32)
        rows = np.empty((len(tokens), len(second_type)), np.float32)
        self._guard.check()
        written = _token_rows()(
            self._model.pointer, tokens.ctypes.data, len(tokens), rows.ctypes.data
        )
        if written != rows.size:
            raise RuntimeError("llama.cpp gave no embeddings for the tokens")
        start = 0
        for part in slices:
            if self._separator in part.tokens:  # Text never becomes one, so it ends the query.
                second = start + part.tokens.index(self._separator) + 1
                rows[second : start + len(part.tokens)] += second_type
            start += len(part.tokens)
        return rows

    def _params(self, model: Model, config: EngineConfig) -> Any:
        params = super()._params(model, config)
        params.pooling_type = lib.LLAMA_POOLING_TYPE_RANK
        return params


def embedding_context(model: Model, config: EngineConfig, sizes: Sizes) -> EmbeddingContext:
    """The kind that the model's pooling calls for."""
    return (RankingContext if model.reranks else EmbeddingContext)(model, config, sizes)


def _check_head(model: Model) -> None:
    if not model.has_head:
        raise ModelError(
            f"{model.files[0]} says that it is a reranker, but has no head to score with. "
            "Use another copy, or convert it again."
        )
    labels = lib.llama_model_n_cls_out(model.pointer)
    if labels > 1 and lib.llama_model_cls_label(model.pointer, 0) not in _AFFIRMING:
        raise ModelError(
            f"{model.files[0]} sorts texts into {labels} classes, and does not score how well one "
            "answers a query. Choose a reranker."
        )


def _second_type(model: Model) -> NDArray[np.float32] | None:
    """What to add to a token of the second segment. RoBERTa and its kin have only one."""
    if lib.llama_vocab_type(lib.llama_model_get_vocab(model.pointer)) != lib.LLAMA_VOCAB_TYPE_WPM:
        return None
    types = read_floats(model.files[0], "token_types.weight")
    if types is None or types.ndim < 2 or len(types) < 2:
        return None
    return np.asarray(types[1] - types[0], np.float32)


def _token_rows() -> Any:
    function = extension(_TOKEN_ROWS, c_uint32, c_void_p, c_void_p, c_uint32, c_void_p)
    if function is None:
        raise RuntimeError("this build of llama.cpp does not export llama_model_get_tok_embd_rows")
    return function
