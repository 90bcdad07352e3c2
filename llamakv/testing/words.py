"""A fake's stand-ins for a tokenizer and an embedding model. Both go by words."""

import re
import threading
import zlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from llamakv.core.errors import InvalidRequestError
from llamakv.prompt.messages import normalize

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

DIMENSIONS = 384
_TOKEN = re.compile(r"\s?\S+|\s")


class Words:
    """A token is a word with the space before it. It gets its id when it is first seen."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = {}
        self._pieces: list[str] = []
        self._lock = threading.Lock()

    def encode(self, prompt: str | Sequence[Any]) -> list[int]:
        """Of text, of messages, or of ids, which stay as they are."""
        if not isinstance(prompt, str):
            items: list[Any] = list(prompt)
            if not items or isinstance(items[0], int):
                return items
            messages = normalize(items, None)
            prompt = "\n".join(f"{m['role']}: {m['content']}" for m in messages)
        pieces = _TOKEN.findall(prompt)
        with self._lock:
            for piece in pieces:
                if self._ids.setdefault(piece, len(self._pieces)) == len(self._pieces):
                    self._pieces.append(piece)
            return [self._ids[piece] for piece in pieces]

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(map(self._piece, ids))

    def _piece(self, token: int) -> str:
        if not 0 <= token < len(self._pieces):
            raise InvalidRequestError(f"The fake has given no token {token}. Use tokenize()'s ids.")
        return self._pieces[token]


def word_counts(texts: Sequence[str], dimensions: int) -> "NDArray[np.float32]":
    """Each counts its text's words by their hashes, so texts that share words are near."""
    import numpy as np  # Slow to import, and most tests never need it.

    vectors = np.zeros((len(texts), dimensions), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        for word in re.findall(r"\w+", text.casefold()) or [text]:
            vector[zlib.crc32(word.encode(errors="replace")) % dimensions] += 1
    return vectors
