"""Text to tokens and back, with markers under our control and not llama.cpp's."""

import functools
import operator
from collections.abc import Iterable

from llamakv.core.errors import InvalidRequestError
from llamakv.core.vocabulary import Vocabulary
from llamakv.prompt.markers import Markers, unescape

_WHITESPACE = " \t\n\v\f\r"


class Tokenizer:
    """A vocabulary, with our own handling of special tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.markers = Markers(vocabulary)

    def encode(self, text: str, *, parse_special: bool, add_bos: bool) -> list[int]:
        if parse_special:
            tokens = self.encode_marked(text, escaped=False, first=True)
        else:
            tokens = self.encode_plain(text, leading_space=True)
        return self.with_one_bos(tokens) if add_bos else tokens

    def encode_marked(self, text: str, *, escaped: bool, first: bool) -> list[int]:
        """Tokenize text in which markers count. `first` says that it starts the prompt."""
        parts = self.markers.pattern.split(text)
        specials = [self.markers.tokens[marker] for marker in parts[1::2]]
        encode = functools.cache(self.encode_plain)  # A template repeats what parts its messages.
        tokens: list[int] = []
        for before, plain, after in zip(
            [None, *specials], parts[::2], [*specials, None], strict=True
        ):
            if before is not None and before.strips_right:
                plain = plain.lstrip(_WHITESPACE)
            if after is not None and after.strips_left:
                plain = plain.rstrip(_WHITESPACE)
            space = first if before is None else self.vocabulary.space_after_special
            tokens += encode(unescape(plain) if escaped else plain, leading_space=space)
            if after is not None:
                tokens.append(after.id)
        return tokens

    def encode_plain(self, text: str, *, leading_space: bool) -> list[int]:
        """Tokenize text in which a marker is only text."""
        # llama.cpp matches user-defined tokens whatever it is told, so it never sees one whole.
        tokens: list[int] = []
        start = 0
        while start < len(text):
            marker = self.markers.pattern.search(text, start)
            end = marker.start() + 1 if marker else len(text)
            space = leading_space and not start
            tokens += self.vocabulary.encode(text[start:end], leading_space=space)
            start = end
        return tokens

    def with_one_bos(self, tokens: list[int]) -> list[int]:
        """One BOS if the text or the tokenizer asks for it, and never two."""
        bos = self.vocabulary.bos
        written = next((n for n, token in enumerate(tokens) if token != bos), len(tokens))
        if bos is not None and (written or self.vocabulary.adds_bos):
            return [bos, *tokens[written:]]
        return tokens

    def decode(self, tokens: Iterable[int], *, skip_special_tokens: bool) -> str:
        vocabulary = self.vocabulary
        pieces = []
        added_space = vocabulary.space_at_start
        for token in self.check(tokens):
            piece = vocabulary.piece(token)
            if not (skip_special_tokens and token in vocabulary.control):
                pieces.append(piece.removeprefix(b" ") if added_space else piece)
            added_space = token in self.markers.ids and vocabulary.space_after_special
        return b"".join(pieces).decode(errors="replace")

    def check(self, tokens: Iterable[int]) -> list[int]:
        """The ids as plain integers, or an error for the first that the model does not have."""
        try:
            ids = [operator.index(token) for token in tokens]
        except TypeError as error:
            raise InvalidRequestError(f"Token ids must be integers: {error}.") from None
        for token in ids:
            if not 0 <= token < self.vocabulary.size:
                raise InvalidRequestError(
                    f"Token id {token} is outside the vocabulary of {self.vocabulary.size:,} "
                    f"tokens. Use ids from 0 to {self.vocabulary.size - 1:,}."
                )
        return ids
