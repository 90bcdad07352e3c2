"""llama.cpp's tokenizer."""

import ctypes
import re
from collections.abc import Callable, Mapping
from ctypes import c_bool, c_char_p, c_int32, c_void_p
from typing import Any

from llamakv.core.errors import InvalidRequestError
from llamakv.core.vocabulary import InfillTokens, SpecialToken
from llamakv.native.library import lib, quick
from llamakv.native.wordpiece import WordPiece

_attributes = quick("llama_vocab_get_attr", c_int32, c_void_p, c_int32)
_ends_generation = quick("llama_vocab_is_eog", c_bool, c_void_p, c_int32)
_text = quick("llama_vocab_get_text", c_char_p, c_void_p, c_int32)
_suppressed = quick("llama_vocab_get_suppress_tokens", c_void_p, c_void_p, c_void_p)
_to_piece = quick(
    "llama_token_to_piece", c_int32, c_void_p, c_int32, c_char_p, c_int32, c_int32, c_bool
)
_tokenize_short = quick(
    "llama_tokenize", c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool
)

_SHORT_BYTES = 512
_BERT_UNKNOWN = 100
_CONTROL = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
# Tokenizers built on std::regex recurse once per character of a match and overflow the stack, so
# a run that one match could cover is tokenized in parts of about this length.
_LONGEST_RUN = 2048
_PUNCTUATION = r"!-&(-/:-@\[-^`{-~"
_RUNS = [
    re.compile(f"{kind}{{1,{_LONGEST_RUN}}}")
    # BLOOM's match anything but spaces, and EXAONE's any number of words.
    for kind in (r"[^ \n]", rf"[^\n{_PUNCTUATION}]", r"[\W_]")
]
# Nearly every tokenizer ends a token here, so a cut changes nothing.
_LAST_WORD_END = re.compile(rf"(?s:.*)[^\W\d_](?=[ {_PUNCTUATION}\u3001\u3002\uff0c])")


class NativeVocabulary:
    """Implements `llamakv.core.vocabulary.Vocabulary`. Valid until its model is freed."""

    def __init__(
        self, pointer: Any, metadata: Callable[[str], str | None] = lambda _: None
    ) -> None:
        self._pointer = pointer
        self._pieces: dict[int, bytes] = {}
        self.size: int = lib.llama_vocab_n_tokens(pointer)
        self.bos = self._if_valid(lib.llama_vocab_bos(pointer))
        self.eos = self._if_valid(lib.llama_vocab_eos(pointer))
        self.adds_bos: bool = self.bos is not None and lib.llama_vocab_get_add_bos(pointer)
        tokens = range(self.size)
        self.specials: Mapping[str, SpecialToken] = self._read_specials()
        self.control = frozenset(s.id for s in self.specials.values() if s.control)
        self.end_of_generation = frozenset(t for t in tokens if _ends_generation(pointer, t))
        self.suppressed = self._read_suppressed()
        self.infill = self._read_infill()
        self.longest_piece = max(len(_text(pointer, t)) for t in tokens)
        self._wordpiece = self._read_wordpiece(metadata)
        self.space_at_start = b"".join(map(self.piece, self._tokenize("a"))).startswith(b" ")
        self.space_after_special: bool = (
            self.space_at_start and lib.llama_vocab_type(pointer) != lib.LLAMA_VOCAB_TYPE_BPE
        )

    def encode(self, text: str, *, leading_space: bool) -> list[int]:
        if self._wordpiece is not None:
            _utf8(text)
            return self._wordpiece.encode(text)
        tokens: list[int] = []
        start = 0
        for end in (*_long_run_ends(text), len(text)):
            part = text[start:end]
            tokens += self._tokenize(part) if leading_space and not start else self._go_on(part)
            start = end
        return tokens

    def piece(self, token: int) -> bytes:
        if (piece := self._pieces.get(token)) is None:
            if not 0 <= token < self.size:
                raise IndexError(f"Token {token} is outside the vocabulary of {self.size}.")
            buffer = ctypes.create_string_buffer(self.longest_piece)
            length = _to_piece(self._pointer, token, buffer, len(buffer), 0, True)
            if length < 0:
                buffer = ctypes.create_string_buffer(-length)
                length = _to_piece(self._pointer, token, buffer, len(buffer), 0, True)
            piece = self._pieces[token] = buffer.raw[:length]
        return piece

    def _go_on(self, text: str) -> list[int]:
        """Tokenize without the leading space, by spending it on a character that never merges."""
        if not self.space_at_start or not text:
            return self._tokenize(text)
        return self._tokenize("\U0010fffd" + text)[len(self._tokenize("\U0010fffd")) :]

    def _tokenize(self, text: str) -> list[int]:
        data = _utf8(text)
        tokenize = _tokenize_short if len(data) <= _SHORT_BYTES else lib.llama_tokenize
        count = -(len(data) + 8)
        while count < 0:  # A negative count is the room that is needed.
            out = (lib.llama_token * -count)()
            count = tokenize(self._pointer, data, len(data), out, len(out), False, False)
        return list(out[:count])

    def _if_valid(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None

    def _read_specials(self) -> dict[str, SpecialToken]:
        specials = {}
        for token in range(self.size):
            attributes = _attributes(self._pointer, token)
            if attributes & (_CONTROL | lib.LLAMA_TOKEN_ATTR_USER_DEFINED):
                specials[_text(self._pointer, token).decode(errors="replace")] = SpecialToken(
                    token,
                    control=bool(attributes & _CONTROL),
                    strips_left=bool(attributes & lib.LLAMA_TOKEN_ATTR_LSTRIP),
                    strips_right=bool(attributes & lib.LLAMA_TOKEN_ATTR_RSTRIP),
                )
        return specials

    def _read_wordpiece(self, metadata: Callable[[str], str | None]) -> WordPiece | None:
        if lib.llama_vocab_type(self._pointer) != lib.LLAMA_VOCAB_TYPE_WPM:
            return None
        lowercase = metadata("tokenizer.ggml.normalizer.lowercase") or "true"
        strip_accents = metadata("tokenizer.ggml.normalizer.strip_accents") or lowercase
        return WordPiece(
            {_text(self._pointer, t).decode(errors="replace"): t for t in range(self.size)},
            {text: special.id for text, special in self.specials.items() if not special.control},
            int(metadata("tokenizer.ggml.unknown_token_id") or _BERT_UNKNOWN),
            lowercase=lowercase == "true",
            strip_accents=strip_accents == "true",
        )

    def _read_infill(self) -> InfillTokens | None:
        prefix, suffix, middle, repository, file = (
            self._if_valid(getattr(lib, f"llama_vocab_fim_{part}")(self._pointer))
            for part in ("pre", "suf", "mid", "rep", "sep")
        )
        if prefix is None or suffix is None or middle is None:
            return None
        return InfillTokens(prefix, suffix, middle, repository, file)

    def _read_suppressed(self) -> frozenset[int]:
        count = c_int32()
        address = _suppressed(self._pointer, ctypes.byref(count))
        tokens = (c_int32 * count.value).from_address(address) if count.value else ()
        return frozenset(token for token in tokens if 0 <= token < self.size)


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"The text holds a lone surrogate, {text[error.start]!a}, which is not a "
            "character. Decode its source as UTF-8, or with errors='replace'."
        ) from None


def _long_run_ends(text: str) -> list[int]:
    if len(text) <= _LONGEST_RUN:
        return []
    runs = (run.span() for pattern in _RUNS for run in pattern.finditer(text))
    cuts = set()
    for start, end in runs:
        if end - start == _LONGEST_RUN:
            word = _LAST_WORD_END.match(text, end - _LONGEST_RUN // 4, end)
            cuts.add(word.end() if word else end)
    return sorted(cuts)
