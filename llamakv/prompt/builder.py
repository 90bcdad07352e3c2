"""Whatever a caller passed, to a prompt that fits the context."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

from llamakv.cache.spans import whole
from llamakv.core.errors import ContextOverflowError, InvalidRequestError
from llamakv.core.options import Settings
from llamakv.core.reply_format import ReplyFormat, ToolSupport
from llamakv.core.vocabulary import Vocabulary
from llamakv.prompt.chat import ChatEncoder
from llamakv.prompt.length import WORTH_SAMPLING, announce, surely_tokens
from llamakv.prompt.markers import ESCAPE
from llamakv.prompt.media.items import Item, Reader, place
from llamakv.prompt.media.parts import PARTS
from llamakv.prompt.messages import Message, normalize
from llamakv.prompt.prompt import NO_DROPS, Ending, Memo, Prompt, ending_of
from llamakv.prompt.replies import RecentReplies
from llamakv.prompt.template.render import ChatTemplate
from llamakv.prompt.tokenizer import Tokenizer

_logger = logging.getLogger("llamakv")


_MOST_BEFORE_DROPPING = 1 << 20


class PromptBuilder:
    """One model's way from messages or text to a `Prompt`.

    `limit` is the most tokens that one request may hold. `advice` says how to raise it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: str | None,
        limit: int,
        advice: str,
        *,
        checkpoints: bool = False,
        reply_format: ReplyFormat | None = None,
        media: Reader | None = None,
    ) -> None:
        self._media = media
        self.tokenizer = Tokenizer(vocabulary)
        self.replies = RecentReplies()
        self.limit = limit
        self.needs_checkpoints = checkpoints
        self._advice = advice
        self._chat: ChatEncoder | None = None
        self._no_chat = (
            "This model has no chat template. Pass one as Jinja source with "
            "Engine(..., chat_template=...) or --chat-template, or use complete()."
        )
        if template:
            try:
                self._chat = ChatEncoder(
                    self.tokenizer, ChatTemplate(template), self.replies, reply_format
                )
            except InvalidRequestError as error:  # The model is still good for complete().
                self._no_chat = str(error)
                _logger.warning("%s", error)
        capabilities = self._chat and self._chat.capabilities
        self.reply_format = capabilities.format if capabilities else ReplyFormat()
        self.tool_support: ToolSupport = (
            capabilities.tool_support if capabilities else "unsupported"
        )

    def chat(self, prompt: str | Sequence[Message], settings: Settings) -> Prompt:
        messages = normalize(prompt, settings.system)
        ending = ending_of(messages, settings)
        return self.checked(self.unchecked(messages, settings, ending), settings)

    def unchecked(
        self,
        messages: list[dict[str, Any]],
        settings: Settings,
        ending: Ending,
        known: Mapping[int, list[int]] | None = None,
        memo: Memo | None = None,
    ) -> Prompt:
        """A chat prompt that may be too long. A conversation passes its replies' `known` ids."""
        if self._chat is None:
            raise InvalidRequestError(self._no_chat)
        # Templates drop old reasoning, so an assistant's text may be far longer than its share.
        slack = 1 if known is None else 16  # And a conversation may have dropped tokens.
        most, advice = self._bound(settings)
        if len(messages) > slack * most:  # Some templates take time in the square of this.
            raise ContextOverflowError(f"The prompt has {len(messages):,} messages but {advice}")
        asked = [m["content"] for m in messages if m["role"] != "assistant"]
        self.check_characters(sum(map(len, asked)), settings, slack)
        self.check_characters(sum(len(m["content"]) for m in messages), settings, 16)
        self._check_samples(asked, settings, slack)
        if items := self._read_media(messages, settings):
            messages = [{key: m[key] for key in m if key != PARTS} for m in messages]
        rendered = self._chat.render(messages, settings, ending, known)
        self.check_characters(len(rendered.text) - 8 * rendered.text.count(ESCAPE), settings, slack)
        if ending == "reply":
            self._chat.log_losses(messages, settings)
        memo = {} if memo is None else memo
        media = {name: item.layout.tokens for name, item in items.items()}
        tokens, marks = self._chat.encode(rendered, memo, media)
        spans, ends = place(tokens, items.values()) if items else ([], [])
        checkpoints: tuple[int, ...] | None = None
        if self.needs_checkpoints:
            partings = self._chat.partings(messages, settings, ending, known, tokens, memo, media)
            checkpoints = (*partings, *ends)
        first = next((start for role, start in marks if role == "user"), -1)
        head = hashlib.sha256(repr(tokens[:first]).encode()).hexdigest() if first >= 0 else ""
        return Prompt(
            tokens,
            rendered.remember,
            checkpoints,
            marks,
            None,
            rendered.continued,
            head,
            rendered.section,
            spans,
        )

    def text(
        self, prompt: str | Iterable[int], settings: Settings, *, add_bos: bool, parse_special: bool
    ) -> Prompt:
        if not isinstance(prompt, str):
            announce(len(prompt) if isinstance(prompt, Sized) else 0)
            tokens = self.tokenizer.check(prompt)
        else:
            self.check_characters(len(prompt), settings)
            self._check_samples([prompt], settings)
            tokens = self.tokenizer.encode(prompt, parse_special=parse_special, add_bos=add_bos)
        # Text that is continued may end in another token, and a repeat needs the last one's logits.
        checkpoints = (len(tokens) - 1,) if settings.max_tokens != 0 else ()
        built = Prompt(
            tokens if prompt else [], checkpoints=checkpoints if self.needs_checkpoints else None
        )
        return self.checked(built, settings)

    def context(self, settings: Settings) -> int:
        """The most tokens that this request may hold at once."""
        if (settings.max_context or 0) > self.limit:
            raise InvalidRequestError(
                f"max_context is {settings.max_context:,}, but one request can hold "
                f"{self.limit:,} tokens. Lower it, or raise n_ctx if the model allows it."
            )
        return settings.max_context or self.limit

    def checked(self, prompt: Prompt, settings: Settings) -> Prompt:
        count, (most, advice) = len(prompt.tokens), self._bound(settings)
        if prompt.spans:
            prompt = replace(prompt, tokens=prompt.tokens[: whole(prompt.tokens, count)])
            if settings.overflow is not None:
                most = self.context(settings)
                advice = f"only {most:,} fit. {NO_DROPS}: shorten it, or raise the context."
            if prompt.spans[-1].end == count and settings.max_tokens != 0:
                raise InvalidRequestError("The prompt ends in media. Put some text after them.")
        if not count:
            raise InvalidRequestError("The prompt is empty. Pass some text, or at least one token.")
        if count > most:
            raise ContextOverflowError(f"The prompt has {count:,} tokens but {advice}")
        if count == most and settings.max_tokens != 0:
            raise ContextOverflowError(
                f"The prompt's {count:,} tokens leave no room for a reply: {advice}"
            )
        return prompt

    def _read_media(self, messages: list[dict[str, Any]], settings: Settings) -> dict[str, Item]:
        if not (parts := {k: v for m in messages for k, v in m.get(PARTS, {}).items()}):
            return {}
        if self._media is None:
            raise next(iter(parts.values())).error("cannot be used here. Send only text")
        return self._media.read(parts, settings, self.context(settings))

    def _bound(self, settings: Settings) -> tuple[int, str]:
        context = self.context(settings)
        if settings.overflow is not None:
            return _MOST_BEFORE_DROPPING, f"a policy takes {_MOST_BEFORE_DROPPING:,}. Shorten it."
        if settings.max_context is not None:
            return (
                context,
                f"max_context is {context:,}. Raise it, or in Python pass overflow=DropOldTurns().",
            )
        return context, self._advice

    def check_characters(self, count: int, settings: Settings, slack: int = 1) -> None:
        """Refuse at once what cannot fit however it is tokenized, and announce the rest."""
        fewest, (most, advice) = (
            count // self.tokenizer.vocabulary.longest_piece,
            self._bound(settings),
        )
        if fewest > (1 if settings.overflow else slack) * most:
            raise ContextOverflowError(
                f"The prompt has {count:,} characters, so at least {fewest:,} tokens, but {advice}"
            )
        announce(count)

    def _check_samples(self, texts: list[str], settings: Settings, slack: int = 1) -> None:
        """Refuse a long prompt that is far over the limit, without tokenizing all of it."""
        count = sum(map(len, texts))
        most, advice = self._bound(settings)
        most *= 1 if settings.overflow else slack
        if count < max(WORTH_SAMPLING, most):
            return
        if (fewest := surely_tokens(self.tokenizer, "".join(texts))) > most:
            raise ContextOverflowError(
                f"The prompt has {count:,} characters, and over {fewest:,} tokens, but {advice}"
            )
