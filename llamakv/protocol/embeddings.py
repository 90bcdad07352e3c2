"""OpenAI's embeddings."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.core.embedding import InputType
from llamakv.core.results import Usage
from llamakv.protocol.fields import Fields
from llamakv.protocol.job import Json

MAX_INPUTS = 2048

# As Voyage, NVIDIA and Cohere spell them.
_INPUT_TYPES: dict[str, InputType | None] = {
    "query": "query",
    "search_query": "query",
    "document": "document",
    "passage": "document",
    "search_document": "document",
    "classification": None,
    "clustering": None,
}


class EmbeddingRequest:
    """The body of an embeddings request, and the shape of its answer."""

    def __init__(self, body: Fields) -> None:
        given = body.need("input", (str, list))
        several = isinstance(given, list) and not (given and type(given[0]) is int)
        self.inputs: list[Any] = given if several else [given]
        if not 1 <= len(self.inputs) <= MAX_INPUTS:
            raise body.error("input", f"has {len(self.inputs):,} texts. Send 1 to {MAX_INPUTS:,}.")
        self._packed = body.choice("encoding_format", ("float", "base64"), "float") == "base64"
        self.dimensions: int | None = body.take("dimensions", int)
        self.input_type = _INPUT_TYPES.get(body.choice("input_type", _INPUT_TYPES, ""))
        self.truncate = read_truncate(body)
        self._own_ids = body.take("own_token_ids", bool, False)
        self.several = several
        self._body = body
        body.ignore("user")

    def unclaimed_ids(self) -> dict[int, list[int]]:
        """By place, the inputs that are token ids, unless the request says whose they are."""
        return {
            number: ids
            for number, ids in enumerate(() if self._own_ids else self.inputs)
            if isinstance(ids, list) and ids and all(type(n) is int for n in ids)
        }

    def foreign_ids(self, number: int) -> Exception:
        return self._body.error(
            f"input[{number}]" if self.several else "input",
            "is token ids, which may be OpenAI's and would mean nothing to this model. "
            "Send text: give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False."
            ' If the ids are this model\'s, add "own_token_ids": true.',
        )

    def answer(self, vectors: NDArray[np.float32], report: Json, model: str) -> Json:
        rows = (
            base64.b64encode(row.astype("<f4").tobytes()).decode() if self._packed else row.tolist()
            for row in vectors
        )
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": n, "embedding": row} for n, row in enumerate(rows)
            ],
            "model": model,
            **report,
        }


def report_of(usage: Usage, truncated: Sequence[int]) -> Json:
    """An answer's usage, and the indices of any texts that were cut."""
    counts: Json = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
    if usage.cached_tokens:
        counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    return {"usage": counts, "truncated": list(truncated)} if truncated else {"usage": counts}


def read_truncate(body: Fields, *counts: str) -> bool | int | None:
    """`truncate`, or what Voyage and vLLM call it. `counts` are other names for a number."""
    given: bool | int | str | None = body.take("truncation", bool)
    given = body.take("truncate", (bool, int, str), given)
    for name in ("truncate_prompt_tokens", *counts):
        if (count := body.take(name, int)) is not None:
            given = True if count == -1 else count
    if not isinstance(given, str):
        return given
    if given.upper() not in ("NONE", "END"):
        raise body.error("truncate", f"{given!r:.60} is not supported. Use true, END or NONE.")
    return given.upper() == "END"
