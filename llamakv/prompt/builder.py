"""Whatever a caller passed, to a prompt that fits the context."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llamakv.errors import ContextOverflowError, InvalidRequestError
from llamakv.options import Settings
from llamakv.prompt.chat import ChatEncoder
from llamakv.prompt.markers import ESCAPE
from llamakv.prompt.messages import Message, normalize
from llamakv.prompt.replies import RecentReplies, Remember
from llamakv.prompt.template import ChatTemplate
from llamakv.prompt.tokenizer import Tokenizer
from llamakv.vocabulary import Vocabulary

_logger = logging.getLogger("llamakv")


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    remember: Remember | None = None


class PromptBuilder:
    """`limit` is the most tokens that one request may hold. `advice` says how to raise it."""

    def __init__(
        self, vocabulary: Vocabulary, template: str | None, limit: int, advice: str
    ) -> None:
        self.tokenizer = Tokenizer(vocabulary)
        self.replies = RecentReplies()
        self._limit, self._advice = limit, advice
        self._chat: ChatEncoder | None = None
        self._no_chat = (
            "This model has no chat template. Pass one as Jinja source with "
            "Engine(..., chat_template=...) or --chat-template, or use complete()."
        )
        if template:
            try:
                self._chat = ChatEncoder(self.tokenizer, ChatTemplate(template), self.replies)
            except InvalidRequestError as error:  # The model is still good for complete().
                self._no_chat = str(error)
                _logger.warning("%s", error)

    def chat(self, prompt: str | Sequence[Message], settings: Settings) -> Prompt:
        if self._chat is None:
            raise InvalidRequestError(self._no_chat)
        messages = normalize(prompt, settings.system)
        self._check_characters(sum(len(m["content"]) for m in messages if m["role"] != "assistant"))
        # Templates drop old reasoning, so an assistant's text may be far longer than its share.
        self._check_characters(sum(len(m["content"]) for m in messages), slack=16)
        # A prefill of a system text, or of finished turns, goes on with a user's message.
        open_reply = settings.max_tokens != 0 or messages[-1]["role"] in ("user", "tool")
        rendered = self._chat.render(messages, settings, open_reply=open_reply)
        self._check_characters(len(rendered.text) - 8 * rendered.text.count(ESCAPE))
        return Prompt(self._checked(self._chat.encode(rendered), settings), rendered.remember)

    def text(
        self, prompt: str | Iterable[int], settings: Settings, *, add_bos: bool, parse_special: bool
    ) -> Prompt:
        if not isinstance(prompt, str):
            return Prompt(self._checked(self.tokenizer.check(prompt), settings))
        self._check_characters(len(prompt))
        tokens = self.tokenizer.encode(prompt, parse_special=parse_special, add_bos=add_bos)
        return Prompt(self._checked(tokens if prompt else [], settings))

    def _check_characters(self, count: int, slack: int = 1) -> None:
        """Refuse at once what cannot fit however it is tokenized."""
        fewest = count // self.tokenizer.vocabulary.longest_piece
        if fewest > slack * self._limit:
            raise ContextOverflowError(
                f"The prompt has {count:,} characters, so at least {fewest:,} tokens, "
                f"but {self._advice}"
            )

    def _checked(self, tokens: list[int], settings: Settings) -> list[int]:
        if not tokens:
            raise InvalidRequestError("The prompt is empty. Pass some text, or at least one token.")
        if len(tokens) > self._limit:
            raise ContextOverflowError(f"The prompt has {len(tokens):,} tokens but {self._advice}")
        if len(tokens) == self._limit and settings.max_tokens != 0:
            raise ContextOverflowError(
                f"The prompt's {len(tokens):,} tokens leave no room for a reply: {self._advice}"
            )
        return tokens
