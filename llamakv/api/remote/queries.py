"""The requests whose answers come whole: vectors, scores and token ids."""

import base64
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from llamakv.api.embedding import Embeddings, Texts
from llamakv.api.remote.chunks import Counts
from llamakv.api.remote.client import Client
from llamakv.api.remote.connection import Post
from llamakv.api.stateless import checked_inputs, plain_ids
from llamakv.core.errors import RemoteError
from llamakv.core.results import Usage

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Shape = TypeVar("Shape", bound=BaseModel)

# Well within the inputs and the bytes that servers take in one request.
_GROUP_INPUTS, _GROUP_LENGTH = 256, 1 << 20


class _Vector(BaseModel):
    index: int
    embedding: str | list[float]


class _Vectors(BaseModel):
    data: list[_Vector]
    usage: Counts | None = None


class _Tokens(BaseModel):
    tokens: list[int]


class _Text(BaseModel):
    text: str


async def embed(client: Client, texts: Texts, normalize: bool) -> Embeddings:
    import numpy as np  # Slow to import, and most callers never need it.

    inputs = [t if isinstance(t, str) else plain_ids(t) for t in checked_inputs(texts, normalize)]
    client.check()
    own = {} if normalize else {"normalize": False}
    rows, tokens = [], 0
    for group in _groups(inputs):
        body = {"input": group, "encoding_format": "base64", **own}
        answer = await _ask(client, Post("/embeddings", body, tuple(own)), _Vectors)
        found = {item.index: item.embedding for item in answer.data}
        rows += _in_order(found, len(group))
        tokens += (answer.usage or Counts()).prompt_tokens or 0
    try:
        vectors = np.stack(list(map(_unpacked, rows))) if rows else np.empty((0, 0), np.float32)
    except ValueError as error:
        raise RemoteError(f"The server's vectors cannot be read: {error}. Check its log.") from None
    if normalize:  # Not every server does.
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    return Embeddings(vectors, Usage(prompt_tokens=tokens, cached_tokens=0, completion_tokens=0))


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


def _in_order(found: dict[int, Any], count: int) -> list[Any]:
    if found.keys() != set(range(count)):
        raise RemoteError(f"The server has not answered each of {count:,} inputs. Check its log.")
    return [found[index] for index in range(count)]


def _unpacked(row: str | list[float]) -> "NDArray[np.float32]":
    """A server may ignore the wish for base64."""
    import numpy as np

    values = np.frombuffer(base64.b64decode(row), "<f4") if isinstance(row, str) else row
    return np.array(values, np.float32)
