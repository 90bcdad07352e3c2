"""What `prompt/` and `output/` need from a tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class SpecialToken:
    """A token that the tokenizer matches by its text, before it applies any merge."""

    id: int
    control: bool
    """True for tokens such as `<|im_end|>`. False for user-defined ones such as `<think>`."""
    strips_left: bool = False
    strips_right: bool = False


@dataclass(frozen=True, slots=True)
class InfillTokens:
    """The tokens that begin each part of a prompt for filling in the middle."""

    prefix: int
    suffix: int
    middle: int
    repository: int | None
    file: int | None


class Vocabulary(Protocol):
    """A model's tokens. Every member may be used from any thread while the model is loaded."""

    size: int
    bos: int | None
    eos: int | None
    adds_bos: bool
    specials: Mapping[str, SpecialToken]
    control: frozenset[int]
    end_of_generation: frozenset[int]
    suppressed: frozenset[int]
    """Tokens that the model's file says must never be sampled."""
    longest_piece: int
    """An upper bound on the bytes that one token stands for."""
    space_at_start: bool
    """Whether the tokenizer puts a space before the first word, as SentencePiece does."""
    space_after_special: bool
    infill: InfillTokens | None

    def encode(self, text: str, *, leading_space: bool) -> list[int]:
        """Tokenize plain text. Without `leading_space`, it goes on from other text."""

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Control tokens give their name."""
