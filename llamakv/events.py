"""What `Reply.events()` yields."""

from dataclasses import dataclass

from llamakv.results import Logprob, Result


@dataclass(frozen=True, slots=True)
class Text:
    """Whole characters, with the tokens sampled since the last event.

    `text` is empty only in a last event, for tokens that show nothing.
    """

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[Logprob, ...] | None = None


@dataclass(frozen=True, slots=True)
class Done:
    """The last event of a reply that did not fail."""

    result: Result


@dataclass(frozen=True, slots=True)
class Sentence:
    """`result.text[start:end]`, without the whitespace around it."""

    text: str
    start: int
    end: int

    def __str__(self) -> str:
        return self.text


Event = Text | Done
