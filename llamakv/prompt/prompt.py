"""A prompt that has been tokenized."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Self

from llamakv.cache.drops import Mark, TokenMap
from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import Settings
from llamakv.core.results import Source
from llamakv.prompt.messages import Message

if TYPE_CHECKING:
    from llamakv.output.parser import Section
    from llamakv.prompt.media.items import MediaSpan
    from llamakv.prompt.replies import Remember

Ending = Literal["reply", "closed", "unfinished"]
"""Whether a prompt opens a reply, ends after its last message, or ends inside it."""
Memo = dict[tuple[str, bool], list[int]]
"""The tokens of the pieces of a conversation's or a document set's last prompt."""

NO_DROPS = "Tokens cannot be dropped from a prompt that has images, audio or video"


@dataclass(frozen=True, slots=True)
class Prompt:
    """The tokens of a request, and what the worker must know about them."""

    tokens: list[int]
    remember: "Remember | None" = None
    """Called with the reply, so that its ids are known when it comes back as history."""
    checkpoints: tuple[int, ...] | None = None
    """Where later prompts are likely to part from it. None if the model needs no checkpoints."""
    marks: list[Mark] = field(default_factory=list)
    """Each message's role and logical position, where those are needed."""
    token_map: TokenMap | None = None
    """Set if `tokens` are what is left after drops."""
    continued: list[int] = field(default_factory=list)
    """Its last tokens, if they are the start of the reply."""
    head: str = ""
    """A digest of what comes before the first user's text, which options can change."""
    section: "Section" = "start"
    """Where the reply begins: a template may have opened its reasoning."""
    spans: "list[MediaSpan]" = field(default_factory=list)
    """Where its media lie."""
    messages: Sequence[Message] = ()
    """For a conversation, the messages as the template got them."""
    continuations: list[list[int]] = field(default_factory=list)
    """If there are any, they are scored in place of a reply."""
    labels: tuple[str, ...] = ()
    """What the continuations spell, if one of them is to be chosen."""
    sources: Sequence[Source] = ()
    """What it holds of a document set."""

    @property
    def private(self) -> bytes:
        return b"" if self.token_map is None else self.token_map.private

    def cut(self, count: int) -> Self:
        """The same prompt without its last `count` tokens."""
        if (token_map := self.token_map) is None:
            return replace(self, tokens=self.tokens[: len(self.tokens) - count])
        token_map = token_map.follow(token_map.logical[: len(token_map.logical) - count])
        return replace(self, tokens=list(token_map.tokens), token_map=token_map)

    def through(self, token_map: TokenMap) -> Self:
        """The same prompt with only the tokens that the map has left."""
        if self.spans:
            raise InvalidRequestError(
                f"{NO_DROPS}, and this conversation has lost some. Send media in a new one."
            )
        checkpoints = self.checkpoints and tuple(map(token_map.resident, self.checkpoints))
        return replace(
            self, tokens=list(token_map.tokens), checkpoints=checkpoints, token_map=token_map
        )


def ending_of(messages: Sequence[Message], settings: Settings) -> Ending:
    """How a prompt of these messages must end."""
    if settings.continue_final_message:
        if messages[-1]["role"] != "assistant" or len(messages) < 2:
            raise InvalidRequestError(
                "continue_final_message needs an assistant's message last, after another one."
            )
        return "unfinished"
    # A prefill of a system text, or of finished turns, goes on with a user's message.
    replies = settings.max_tokens != 0 or messages[-1]["role"] in ("user", "tool")
    return "reply" if replies else "closed"
