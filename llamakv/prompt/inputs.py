"""What a prompt is to be made from, as frozen values that the intake's thread builds later."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from llamakv.core.options import Settings
from llamakv.prompt.messages import Entry, Message, normalize
from llamakv.prompt.prompt import Prompt

if TYPE_CHECKING:
    from llamakv.prompt.builder import PromptBuilder


class PromptInput(Protocol):
    """Anything that a prompt can be built from. `history.py` and `documents.py` have more."""

    def build(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        """Render and tokenize it. Raises `InvalidRequestError` if it is bad, or too long."""


@dataclass(frozen=True, slots=True)
class ChatInput:
    """A user's text or messages, and those that earlier rounds of the tool loop have added."""

    messages: str | Sequence[Message]
    added: Sequence[Entry] = ()

    def build(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        if not self.added:
            return builder.chat(self.messages, settings)
        added = [entry.message for entry in self.added]
        return builder.chat([*normalize(self.messages, None), *added], settings)


@dataclass(frozen=True, slots=True)
class TextInput:
    """Text or token ids to continue, with no template."""

    given: str | list[int]
    add_bos: bool
    parse_special: bool

    def build(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        return builder.text(
            self.given, settings, add_bos=self.add_bos, parse_special=self.parse_special
        )


@dataclass(frozen=True, slots=True)
class BuiltInput:
    """A prompt that has been built already, and need only fit."""

    prompt: Prompt

    def build(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        return builder.checked(self.prompt, settings)
