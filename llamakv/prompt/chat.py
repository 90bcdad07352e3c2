"""Messages to tokens, through the chat template."""

import codecs
import re
from dataclasses import dataclass
from typing import Any

from llamakv.errors import InvalidRequestError
from llamakv.options import Settings
from llamakv.prompt.markers import ESCAPE
from llamakv.prompt.replies import RecentReplies, Remember, chain
from llamakv.prompt.template import ChatTemplate
from llamakv.prompt.tokenizer import Tokenizer

_REPLY_STARTS = re.compile(f"{ESCAPE}#([0-9]+);")
_RESERVED = {"messages", "bos_token", "eos_token"}


@dataclass(frozen=True, slots=True)
class _Sampled:
    """An earlier reply: the ids to use, and the text that they stand for."""

    ids: list[int]
    leading: str
    escaped: str


@dataclass(frozen=True, slots=True)
class Rendered:
    text: str
    sampled: dict[int, _Sampled]
    remember: Remember | None


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, replies: RecentReplies):
        self._tokenizer, self._template, self._replies = tokenizer, template, replies
        vocabulary = tokenizer.vocabulary
        self._constants = {
            name: "" if token is None else vocabulary.piece(token).decode(errors="replace")
            for name, token in (("bos_token", vocabulary.bos), ("eos_token", vocabulary.eos))
        }

    def render(
        self, messages: list[dict[str, Any]], settings: Settings, *, open_reply: bool
    ) -> Rendered:
        """The prompt's text, escaped, with a mark where each remembered reply starts."""
        escaped = [self._escape(message) for message in messages]
        variables = {"add_generation_prompt": open_reply, **self._variables(settings)}
        text = self._template.render({**variables, "messages": escaped})
        if not settings.cache:
            return Rendered(text, {}, None)

        history, sampled = b"", {}
        for n, message in enumerate(messages):
            history = chain(history, message["role"], message["content"])
            ids = self._replies.recall(settings.cache_salt, history)
            if ids and message["content"]:
                sampled[n] = self._align(ids, message["content"])
                escaped[n]["content"] = f"{ESCAPE}#{n};{escaped[n]['content']}"
        if sampled:
            marked = self._template.render({**variables, "messages": escaped})
            if _REPLY_STARTS.sub("", marked) == text:  # The marks must not sway the template.
                text = marked
        return Rendered(text, sampled, self._replies.expect(settings.cache_salt, history))

    def encode(self, rendered: Rendered) -> list[int]:
        tokenize = self._tokenizer.encode_marked
        text, *rest = _REPLY_STARTS.split(rendered.text)
        tokens: list[int] = []
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            reply = rendered.sampled[int(number)]
            if reply.escaped and following.startswith(reply.escaped):
                # Some templates write the space that the model itself starts a reply with.
                before = text.removesuffix(" ") if reply.leading.startswith(" ") else text
                tokens += tokenize(before, escaped=True, first=not tokens) + reply.ids
                text = following[len(reply.escaped) :]
            else:
                text += following
        tokens += tokenize(text, escaped=True, first=not tokens)
        return self._tokenizer.with_one_bos(tokens)

    def _escape(self, message: dict[str, Any]) -> dict[str, Any]:
        markers = self._tokenizer.markers
        escaped: dict[str, Any] = markers.escape(message)
        if message["role"] == "assistant":
            escaped["content"] = markers.escape(message["content"], control_only=True)
        elif message["role"] == "developer" and "developer" not in self._template.source:
            escaped["role"] = "system"
        return escaped

    def _variables(self, settings: Settings) -> dict[str, Any]:
        if reserved := sorted(_RESERVED & settings.chat_template_kwargs.keys()):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {reserved[0]!r}. Remove it."
            )
        variables: dict[str, Any] = dict(self._constants)
        if settings.thinking is not None:  # Qwen's name for the switch, and DeepSeek's.
            variables.update(enable_thinking=settings.thinking, thinking=settings.thinking)
        return {**variables, **self._tokenizer.markers.escape(dict(settings.chat_template_kwargs))}

    def _align(self, ids: list[int], content: str) -> _Sampled:
        """The longest start of `ids` that spells a start of `content`, outer whitespace aside."""
        vocabulary = self._tokenizer.vocabulary
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        leading, at, count, covered = "", 0, 0, 0
        for n, token in enumerate(ids, 1):
            if token in vocabulary.control or token in vocabulary.end_of_generation:
                break
            text = decoder.decode(vocabulary.piece(token))
            if not at:
                leading += text[: len(text) - len(text.lstrip())]
                text = text.lstrip()
            expected = content[at : at + len(text)]
            if not text.startswith(expected) or text[len(expected) :].strip():
                break
            at += len(expected)
            if not decoder.getstate()[0]:  # Never end inside a character.
                count, covered = n, at
        escaped = self._tokenizer.markers.escape(content[:covered], control_only=True)
        return _Sampled(ids[:count], leading, escaped)
