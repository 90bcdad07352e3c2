"""The tokens that spell the texts in a grammar."""

import functools
from collections.abc import Callable

from llamakv.core.vocabulary import Vocabulary

_INSIDE_A_CHARACTER = bytes(range(0x80, 0xC0))
_REMEMBERED_VALUES = 32768
_LONGEST_REMEMBERED = 128

Encode = Callable[[str], list[int]]


def remembering(encode: Encode, texts: int) -> Encode:
    """Every reply spells the same keys and values, and llama.cpp compiles a regex for each text."""
    remembered = functools.lru_cache(maxsize=texts)(encode)
    return lambda text: [*remembered(text)] if len(text) <= _LONGEST_REMEMBERED else encode(text)


class Spelling:
    """For bytes that go on from other text, perhaps from inside a character."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._piece = vocabulary.piece
        encode = functools.partial(vocabulary.encode, leading_space=False)
        self._encode = remembering(encode, _REMEMBERED_VALUES)
        hidden = vocabulary.control | vocabulary.end_of_generation
        pieces = enumerate(map(vocabulary.piece, range(vocabulary.size)))
        self.byte_tokens = {p[0]: n for n, p in pieces if len(p) == 1 and n not in hidden}

    def remember(self, texts: list[bytes]) -> None:
        for text in texts[:_REMEMBERED_VALUES]:
            if len(text) <= _LONGEST_REMEMBERED:
                self._encode(text.decode())

    def tokens(self, text: bytes) -> list[int]:
        """The tokenizer's own. Empty if it cannot spell exactly this."""
        whole = text.lstrip(_INSIDE_A_CHARACTER)
        lead = [self.byte_tokens.get(byte, 0) for byte in text[: len(text) - len(whole)]]
        tokens = lead + self._encode(whole.decode(errors="replace"))
        return tokens if b"".join(map(self._piece, tokens)) == text else []
