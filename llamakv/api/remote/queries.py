"""The requests whose answers come whole: vectors, scores and token ids."""

import base64
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from llamakv.api.embedding import (
    Embeddings,
    Ranking,
    Texts,
    check_dimensions,
    embedding_inputs,
    ranking_of,
    reranking_inputs,
    shaped,
)
from llamakv.api.remote.chunks import Counts, Details
from llamakv.api.remote.client import Client
from llamakv.api.remote.connection import Post
from llamakv.api.stateless import plain_ids
from llamakv.core.embedding import InputType
from llamakv.core.errors import InvalidRequestError, RemoteError
from llamakv.core.results import Usage

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Shape = TypeVar("Shape", bound=BaseModel)
Item = TypeVar("Item", bound="_Item")

# Well within the inputs and the bytes that servers take in one request.
_GROUP_INPUTS, _GROUP_LENGTH = 256, 1 << 20


class _Item(BaseModel):
    index: int


class _Vector(_Item):
    embedding: str | list[float]


class _Score(_Item):
    relevance_score: float


class _Group(BaseModel, Generic[Item]):
    """The answer for some of a call's inputs."""

    items: list[Item] = Field(validation_alias=AliasChoices("data", "results"))
    usage: Counts | None = None
    truncated: list[int] = []


class _Tokens(BaseModel):
    tokens: list[int]


class _Text(BaseModel):
    text: str


async def embed(
    client: Client,
    texts: Texts,
    normalize: bool,
    truncate: bool | int | None,
    dimensions: int | None,
    input_type: InputType | None,
) -> Embeddings:
    import numpy as np  # Slow to import, and most callers never need it.

    given = embedding_inputs(texts, normalize, truncate, input_type)
    inputs = [each if isinstance(each, str) else plain_ids(each) for each in given]
    own = _given(normalize=None if normalize else False, truncate=truncate, input_type=input_type)
    body = {"encoding_format": "base64", **own, **_given(dimensions=dimensions)}
    hints = {} if all(isinstance(each, str) for each in inputs) else {"own_token_ids": True}
    post = Post("/embeddings", body, tuple(own), hints)
    items, usage, truncated = await _in_groups(client, post, "input", inputs, _Group[_Vector])
    if not items:
        return Embeddings(np.empty((0, 0), np.float32), usage)
    try:
        vectors = np.stack([_unpacked(item.embedding) for item in items])
    except ValueError as error:
        raise RemoteError(f"The server's vectors cannot be read: {error}. Check its log.") from None
    check_dimensions(dimensions, vectors.shape[1])  # Not every server shortens or scales them.
    return Embeddings(shaped(vectors, dimensions, normalize), usage, truncated)


async def rerank(
    client: Client, query: str, texts: Iterable[str], truncate: bool | int | None
) -> Ranking:
    inputs = reranking_inputs(query, texts, truncate)
    if not all(isinstance(text, str) for text in inputs):
        raise InvalidRequestError("rerank() takes only texts. Pass a list of strings.")
    own = _given(truncate=truncate)
    post = Post("/rerank", {"query": query, **own}, tuple(own))
    items, usage, truncated = await _in_groups(client, post, "documents", inputs, _Group[_Score])
    return ranking_of([item.relevance_score for item in items], usage, truncated)


async def tokenize(client: Client, body: dict[str, Any]) -> list[int]:
    return (await _ask(client, Post("/tokenize", body, ("tokenize()",)), _Tokens)).tokens


async def detokenize(client: Client, tokens: list[int], skip_special_tokens: bool) -> str:
    body = {"tokens": tokens, "skip_special_tokens": skip_special_tokens}
    return (await _ask(client, Post("/detokenize", body, ("detokenize()",)), _Text)).text


async def _ask(client: Client, post: Post, shape: type[Shape]) -> Shape:
    body = await client.fetch(post)
    try:
        return shape.model_validate_json(body)
    except ValidationError:
        raise RemoteError(
            f"The server sent {body[:80]!r}, which is no answer to {post.path}. Check base_url."
        ) from None


async def _in_groups(
    client: Client, post: Post, field: str, inputs: list[Any], shape: type[_Group[Item]]
) -> tuple[list[Item], Usage, tuple[int, ...]]:
    """An item for each input in order, their usage, and the indices of those that were cut."""
    client.check()
    items: list[Item] = []
    truncated: list[int] = []
    tokens = cached = 0
    for group in _groups(inputs):
        try:
            answer = await _ask(client, replace(post, body={**post.body, field: group}), shape)
        except InvalidRequestError as error:
            if items:
                raise type(error)(f"{error} Its input 0 is your {len(items):,}.") from None
            raise
        found = sorted(answer.items, key=lambda item: item.index)
        if [item.index for item in found] != list(range(len(group))):
            raise RemoteError("The server has not answered each input once. Check its log.")
        truncated += (len(items) + index for index in answer.truncated)
        items += found
        counts = answer.usage or Counts()
        tokens += counts.prompt_tokens or 0
        cached += (counts.prompt_tokens_details or Details()).cached_tokens or 0
    usage = Usage(prompt_tokens=tokens, cached_tokens=cached, completion_tokens=0)
    return items, usage, tuple(truncated)


def _groups(inputs: list[Any]) -> Iterator[list[Any]]:
    group: list[Any] = []
    length = 0
    for given in inputs:
        if group and (len(group) == _GROUP_INPUTS or length + len(given) > _GROUP_LENGTH):
            yield group
            group, length = [], 0
        group.append(given)
        length += len(given)
    if group:
        yield group


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _unpacked(row: str | list[float]) -> "NDArray[np.float32]":
    """A server may ignore the wish for base64."""
    import numpy as np

    values = np.frombuffer(base64.b64decode(row), "<f4") if isinstance(row, str) else row
    return np.array(values, np.float32)
