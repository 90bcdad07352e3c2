"""Texts to vectors: check and tokenize them here, and have the worker compute them."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from llamakv.api.bounds import MOST_TO_EMBED, at_most, is_collection
from llamakv.api.handle import Handle
from llamakv.api.waiting import result_of
from llamakv.core.errors import ContextOverflowError, InvalidRequestError
from llamakv.core.results import Usage

if TYPE_CHECKING:
    from llamakv.worker.session import Session

Texts = str | Iterable[int] | Iterable[str | Sequence[int]]

# Texts are tokenized this many at a time, so that a cancel or another caller gets in between.
_GROUP = 256


@dataclass(frozen=True, slots=True, eq=False)
class Embeddings:
    vectors: NDArray[np.float32]
    """One row for each text, in order."""
    usage: Usage


async def embed(handle: Handle, texts: Texts, normalize: bool) -> Embeddings:
    session = handle.session
    # It imports llama.cpp, which an open engine has done.
    from llamakv.worker.embedder import EmbeddingRequest

    if not isinstance(normalize, bool):
        raise InvalidRequestError(f"normalize is {normalize!r:.40}. Pass True or False.")
    if session.loaded.model.pooling == "rank":
        raise InvalidRequestError("This model scores pairs of texts. Choose an embedding model.")
    inputs, job = _as_list(texts), EmbeddingRequest([])
    for first in range(0, len(inputs), _GROUP):
        group = inputs[first : first + _GROUP]
        job.texts.extend(await handle.aside(functools.partial(_tokenize, session, group, first)))
    try:
        await handle.on_worker(lambda: handle.worker.session.embedder.add(job))
        vectors = await result_of(job.done)
    finally:
        job.done.cancel()
    if normalize:
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(1e-12)[:, None]
    tokens = sum(map(len, job.texts))
    return Embeddings(vectors, Usage(prompt_tokens=tokens, cached_tokens=0, completion_tokens=0))


def _as_list(texts: Any) -> list[Any]:
    if isinstance(texts, str):
        return [texts]
    if not is_collection(texts):
        raise InvalidRequestError(
            f"embed() got {type(texts).__name__}. Pass a text, or a list of texts or of token ids."
        )
    inputs = at_most(texts, MOST_TO_EMBED, "texts")
    return [inputs] if inputs and isinstance(inputs[0], Integral) else inputs


def _tokenize(session: "Session", inputs: list[Any], first: int) -> list[list[int]]:
    from llamakv.native.embedding import framed

    loaded, tokenizer = session.loaded, session.prompts.tokenizer
    encode = functools.partial(tokenizer.encode_plain, leading_space=True)
    # Whitespace and unknown words can make a text far longer than its tokens, hence the slack.
    longest = loaded.limit * max(loaded.model.vocabulary.longest_piece, 128)
    texts = []
    for number, given in enumerate(inputs, first):
        if isinstance(given, str):
            if len(given) > longest:
                raise _overflow(session, number, f"{len(given):,} characters")
            tokens = framed(loaded.model, encode, given)
        elif is_collection(given):
            tokens = tokenizer.check(given)
        else:
            raise InvalidRequestError(
                f"Input {number} is {type(given).__name__}. Pass text or a list of token ids."
            )
        if not tokens:
            raise InvalidRequestError(f"Input {number} is empty. Leave it out.")
        if len(tokens) > loaded.limit:
            raise _overflow(session, number, f"{len(tokens):,} tokens")
        texts.append(tokens)
    return texts


def _overflow(session: "Session", number: int, size: str) -> ContextOverflowError:
    limit = session.loaded.limit
    fix = ", or raise n_ctx" if limit < session.loaded.model.n_ctx_train else ""
    return ContextOverflowError(
        f"Input {number} has {size}, but at most {limit:,} tokens can be embedded. "
        f"Split it into shorter texts{fix}."
    )
