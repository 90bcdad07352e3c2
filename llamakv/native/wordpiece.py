"""BERT's tokenizer, as the `tokenizers` library has it.

llama.cpp's differs. It drops the vowel signs of Indic scripts along with accents, keeps only the
first part of a character's decomposition, and spells out words that BERT gives up on.
"""

import functools
import re
import unicodedata
from collections.abc import Mapping

_WORD_START = "▁"
_LONGEST_WORD = 100
_REMEMBERED = 1 << 15
_IDEOGRAPH = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f"
    "\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)


class WordPiece:
    """`pieces` are spelt as in a GGUF file. `added` tokens are found whole in any text."""

    def __init__(
        self,
        pieces: Mapping[str, int],
        added: Mapping[str, int],
        unknown: int,
        *,
        lowercase: bool,
        strip_accents: bool,
    ) -> None:
        self._characters = _Characters(lowercase, strip_accents)
        self._added = {text.removeprefix(_WORD_START): token for text, token in added.items()}
        longest_first = sorted(filter(None, self._added), key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        starts = {text[1:]: token for text, token in pieces.items() if _starts_word(text)}
        rests = {text: token for text, token in pieces.items() if not _starts_word(text)}
        spell = functools.partial(_spell, starts, rests, unknown)
        self._spell = functools.lru_cache(_REMEMBERED)(spell)

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(self._added_pattern.split(text)):
            if index % 2:
                tokens.append(self._added[part])
                continue
            for word in part.translate(self._characters).split():
                tokens += self._spell(word[: _LONGEST_WORD + 1])
        return tokens


class _Characters(dict[int, str]):
    """What each character becomes, with spaces around one that is a word by itself."""

    def __init__(self, lowercase: bool, strip_accents: bool) -> None:
        self._lowercase = lowercase
        self._strip_accents = strip_accents

    def __missing__(self, code: int) -> str:
        normal = self._normalize(chr(code))
        if len(self) < _REMEMBERED:
            self[code] = normal
        return normal

    def _normalize(self, character: str) -> str:
        if character in "\t\n\r":
            return " "
        if character == "\ufffd" or unicodedata.category(character) in ("Cc", "Cf", "Co"):
            return ""
        text = f" {character} " if _IDEOGRAPH.match(character) else character
        if self._strip_accents:
            parts = unicodedata.normalize("NFD", text)
            text = "".join(part for part in parts if unicodedata.category(part) != "Mn")
        if self._lowercase:
            text = text.lower()
        return "".join(f" {part} " if _is_punctuation(part) else part for part in text)


def _starts_word(piece: str) -> bool:
    return piece.startswith(_WORD_START) and piece != _WORD_START


def _is_punctuation(character: str) -> bool:
    kind = unicodedata.category(character)[0]
    return kind == "P" or (kind == "S" and character.isascii())


def _spell(
    starts: Mapping[str, int], rests: Mapping[str, int], unknown: int, word: str
) -> tuple[int, ...]:
    """The longest piece first. A word with any part that has no piece is unknown as a whole."""
    if len(word) > _LONGEST_WORD:
        return (unknown,)
    tokens: list[int] = []
    while word:
        pieces = rests if tokens else starts
        end = next((end for end in range(len(word), 0, -1) if word[:end] in pieces), 0)
        if not end:
            return (unknown,)
        tokens.append(pieces[word[:end]])
        word = word[end:]
    return tuple(tokens)
