"""Texts to vectors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from llamakv.core.bounds import MOST_TO_EMBED, at_most, is_collection
from llamakv.core.errors import InvalidRequestError
from llamakv.core.results import Usage
from llamakv.worker.port import Port

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Texts = str | Iterable[int] | Iterable[str | Sequence[int]]


@dataclass(frozen=True, slots=True, eq=False)
class Embeddings:
    """What `Engine.embed` returns."""

    vectors: "NDArray[np.float32]"
    """One row for each text, in order."""
    usage: Usage
    """The tokens of all the texts, as `prompt_tokens`."""


async def embed(port: Port, texts: Texts, normalize: bool) -> Embeddings:
    scores_pairs = port.facts.scores_pairs
    import numpy as np  # Slow to import, but an open engine has done so.

    if not isinstance(normalize, bool):
        raise InvalidRequestError(f"normalize is {normalize!r:.40}. Pass True or False.")
    if scores_pairs:
        raise InvalidRequestError("This model scores pairs of texts. Choose an embedding model.")
    vectors, tokens = await port.embed(_as_list(texts))
    if normalize:
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(1e-12)[:, None]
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
