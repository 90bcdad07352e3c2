"""OpenAI's embeddings."""

import base64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.protocol.fields import Fields
from llamakv.protocol.job import Json

MAX_INPUTS = 2048


class EmbeddingRequest:
    """The body of an embeddings request, and the shape of its answer."""

    def __init__(self, body: Fields) -> None:
        given = body.need("input", (str, list))
        several = isinstance(given, list) and not (given and type(given[0]) is int)
        self.inputs: list[Any] = given if several else [given]
        if not 1 <= len(self.inputs) <= MAX_INPUTS:
            raise body.error("input", f"has {len(self.inputs):,} texts. Send 1 to {MAX_INPUTS:,}.")
        self._packed = body.choice("encoding_format", ("float", "base64"), "float") == "base64"
        self._dimensions = body.take("dimensions", int)
        self._body = body
        body.ignore("user")

    def answer(self, vectors: NDArray[np.float32], tokens: int, model: str) -> Json:
        if self._dimensions not in (None, size := vectors.shape[1]):
            # Only a model that was trained for it keeps its meaning in a vector's first part.
            raise self._body.error("dimensions", f"must be this model's {size}. Leave it out.")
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
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
