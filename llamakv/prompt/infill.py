"""The prompt that asks a code model for the text between two others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import Settings
from llamakv.prompt.prompt import Prompt

if TYPE_CHECKING:
    from llamakv.prompt.builder import PromptBuilder

File = tuple[str, str]
"""A name and a text."""


@dataclass(frozen=True, slots=True)
class InfillInput:
    """What lies before and after a gap, and other files. All of it is plain text."""

    prefix: str | list[int]
    suffix: str
    files: Sequence[File]
    add_bos: bool

    @classmethod
    def of(
        cls, prefix: str | list[int], suffix: str | None, files: Sequence[File], add_bos: bool
    ) -> "InfillInput":
        if not isinstance(suffix, str):
            raise InvalidRequestError("Pass the text after the gap as suffix=, even if it is ''.")
        if not isinstance(files, list | tuple) or not all(map(_is_file, files)):
            raise InvalidRequestError("files must be a list of (name, text) pairs.")
        return cls(prefix, suffix, [(name, text) for name, text in files], add_bos)

    def build(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        tokenizer = builder.tokenizer
        vocabulary = tokenizer.vocabulary
        texts = (self.prefix, self.suffix, *(name + text for name, text in self.files))
        builder.check_characters(sum(map(len, texts)) + len(self.files), settings)

        def plain(text: str) -> list[int]:
            return tokenizer.encode_plain(text, leading_space=vocabulary.space_after_special)

        marks = vocabulary.infill
        if marks is None and self.suffix:
            raise InvalidRequestError(
                "This model has no tokens for filling in the middle. Leave suffix out, or use a "
                "code model such as Qwen2.5-Coder."
            )
        tokens = (
            [vocabulary.bos]
            if self.add_bos and vocabulary.adds_bos and vocabulary.bos is not None
            else []
        )
        separator = marks.file if marks else None
        if self.files and marks and marks.repository is not None:
            tokens += [marks.repository, *plain("project\n")]
        for name, text in self.files:
            tokens += (
                plain(f"{text}\n\n")
                if separator is None
                else [separator, *plain(f"{name}\n{text}")]
            )
        if self.files and separator is not None:
            tokens += [separator, *plain("file\n")]
        after_files = len(tokens)
        tokens += [marks.prefix] if marks else []
        tokens += (
            plain(self.prefix) if isinstance(self.prefix, str) else tokenizer.check(self.prefix)
        )
        typed = len(tokens) - 1  # The next keystroke may change the last token.
        tokens += [marks.suffix, *plain(self.suffix), marks.middle] if marks else []
        stops = tuple(sorted({stop for stop in (after_files, typed, len(tokens) - 1) if stop > 0}))
        prompt = Prompt(tokens, checkpoints=stops if builder.needs_checkpoints else None)
        return builder.checked(prompt, settings)


def _is_file(given: object) -> bool:
    pair = given if isinstance(given, list | tuple) else ()
    return len(pair) == 2 and all(isinstance(part, str) for part in pair)
