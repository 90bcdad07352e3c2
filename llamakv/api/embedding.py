"""Texts to vectors, and to a reranker's scores."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from llamakv.core.bounds import MOST_TO_EMBED, at_most, is_collection
from llamakv.core.embedding import InputType, Reading
from llamakv.core.errors import InvalidRequestError, RequestTimeoutError
from llamakv.core.options import check_options
from llamakv.core.results import Usage
from llamakv.core.waiting import within
from llamakv.worker.port import Port

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")
Texts = str | Iterable[int] | Iterable[str | Sequence[int]]


@dataclass(frozen=True, slots=True, eq=False)
class Embeddings:
    """What `Engine.embed` returns."""

    vectors: "NDArray[np.float32]"
    """One row for each text, in order."""
    usage: Usage
    """The tokens of all the texts, as `prompt_tokens`."""
    truncated: tuple[int, ...] = ()
    """The indices of the texts that were cut."""


@dataclass(frozen=True, slots=True)
class Ranking:
    """What `Engine.rerank` returns."""

    scores: list[float]
    """One for each text, in the order given. Higher is better, on the model's own scale."""
    order: list[int]
    """The texts' indices, best first. Equal ones keep their order."""
    usage: Usage
    """The tokens of all the pairs. Those of a query that was computed once are `cached_tokens`."""
    truncated: tuple[int, ...] = ()
    """The indices of the texts that were cut."""


async def embed(
    port: Port,
    texts: Texts,
    *,
    normalize: bool,
    truncate: bool | int,
    dimensions: int | None,
    input_type: InputType | None,
) -> Embeddings:
    if port.facts.scores_pairs:
        raise InvalidRequestError(
            "This model scores pairs of texts. Call rerank(), or choose an embedding model."
        )
    inputs = embedding_inputs(texts, normalize, truncate, input_type)
    check_dimensions(dimensions, port.facts.width)
    reading = Reading(truncate=truncate, input_type=input_type)
    vectors, usage, truncated = await port.embed(inputs, reading)
    return Embeddings(shaped(vectors, dimensions, normalize), usage, truncated)


async def rerank(port: Port, query: str, texts: Iterable[str], truncate: bool | int) -> Ranking:
    if not port.facts.scores_pairs:
        raise InvalidRequestError(
            "This model is not a reranker: its file has no head that scores a pair of texts. "
            "Choose one, such as cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    inputs = reranking_inputs(query, texts, truncate)
    rows, usage, truncated = await port.embed(inputs, Reading(truncate=truncate, query=query))
    return ranking_of(rows[:, 0].tolist(), usage, truncated)


def timed(
    work: Callable[[], Awaitable[T]], timeout: float | None, defaults: Mapping[str, Any]
) -> Callable[[], Awaitable[T]]:
    """The work, limited by the call's timeout or else by the engine's."""
    if (
        seconds := check_options({"timeout": timeout}).get("timeout", defaults.get("timeout"))
    ) is None:
        return work
    late = RequestTimeoutError(
        f"The call did not end within its timeout of {seconds:g} seconds. "
        "Raise the timeout, or pass fewer texts."
    )
    return lambda: within(seconds, work, late)


def embedding_inputs(
    texts: Texts, normalize: bool, truncate: bool | int | None, input_type: InputType | None
) -> list[Any]:
    """The texts as a list, after the checks that need no model."""
    if not isinstance(normalize, bool):
        raise InvalidRequestError(f"normalize is {normalize!r:.40}. Pass True or False.")
    if input_type is not None and input_type not in get_args(InputType):
        raise InvalidRequestError(f"input_type is {input_type!r:.40}. Pass 'query' or 'document'.")
    _check_truncate(truncate)
    return _as_list(texts)


def reranking_inputs(query: str, texts: Iterable[str], truncate: bool | int | None) -> list[str]:
    """The same for `rerank`."""
    if not isinstance(query, str):
        raise InvalidRequestError(f"The query is {type(query).__name__}. Pass text.")
    if isinstance(texts, str) or not is_collection(texts):
        raise InvalidRequestError(f"rerank() got {type(texts).__name__}. Pass a list of texts.")
    _check_truncate(truncate)
    return at_most(texts, MOST_TO_EMBED, "texts")


def check_dimensions(dimensions: int | None, width: int) -> None:
    if dimensions is not None and not (_is_count(dimensions) and dimensions <= width):
        raise InvalidRequestError(
            f"dimensions is {dimensions!r:.40}. Pass from 1 to this model's {width:,}."
        )


def shaped(
    vectors: "NDArray[np.float32]", dimensions: int | None, normalize: bool
) -> "NDArray[np.float32]":
    import numpy as np  # Slow to import, but whoever has vectors has done so.

    vectors = np.ascontiguousarray(vectors[:, :dimensions])
    if normalize:
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(1e-12)[:, None]
    return vectors


def ranking_of(scores: list[float], usage: Usage, truncated: tuple[int, ...] = ()) -> Ranking:
    order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    return Ranking(scores, order, usage, truncated)


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _check_truncate(truncate: bool | int | None) -> None:
    if not (isinstance(truncate, bool | None) or _is_count(truncate)):
        raise InvalidRequestError(
            f"truncate is {truncate!r:.40}. Pass True, False or a number of tokens."
        )


def _as_list(texts: Any) -> list[Any]:
    if isinstance(texts, str):
        return [texts]
    if not is_collection(texts):
        raise InvalidRequestError(
            f"embed() got {type(texts).__name__}. Pass a text, or a list of texts or of token ids."
        )
    inputs = at_most(texts, MOST_TO_EMBED, "texts")
    return [inputs] if inputs and isinstance(inputs[0], Integral) else inputs
