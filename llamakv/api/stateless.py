"""What `RemoteEngine` and the fake share: each request gets all its messages, and keeps no KV."""

import abc
import operator
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

from llamakv.api import scores
from llamakv.api.chat.history import History, check_one_system, opening
from llamakv.api.chat.turn import Turn
from llamakv.api.engine import check_completion, scored_prompt
from llamakv.api.reply import Reply
from llamakv.api.rows import Rows
from llamakv.api.tool_loop.loop import Generation, ToolLoop
from llamakv.api.tracing import Target
from llamakv.core.bounds import MOST_TO_TOKENIZE, at_most, is_collection
from llamakv.core.errors import InvalidRequestError
from llamakv.core.feed import Feed
from llamakv.core.options import RequestOptions, Settings
from llamakv.core.results import Parsed
from llamakv.core.scores import Score, Verdict
from llamakv.prompt.inputs import ChatInput, TextInput
from llamakv.prompt.messages import Entry, Message, has_system, normalize, snapshot
from llamakv.prompt.scored import ScoredInput

Prompt = str | list[int] | list[dict[str, Any]]
"""Text, token ids or messages."""


class StatelessEngine(abc.ABC):
    """Turns calls into rounds, which a subclass answers."""

    _target: Target

    @abc.abstractmethod
    async def aclose(self) -> None: ...

    async def __aenter__(self) -> Self:
        self._check()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def chat(
        self, messages: str | Sequence[Message], **options: Unpack[RequestOptions[Parsed]]
    ) -> Reply[Parsed]:
        """Start a reply, as `Engine.chat` does.

        Args:
            messages: A user's text, or OpenAI-shaped messages.
            **options: Request options.

        Raises:
            InvalidRequestError: A message or an option is not valid here.
            EngineClosedError: The engine is not open.
        """
        return self._reply(messages, options, self._settings(options))

    def complete(
        self,
        prompt: str | Iterable[int],
        *,
        suffix: str | None = None,
        **options: Unpack[RequestOptions[Parsed]],
    ) -> Reply[Parsed]:
        """Start to continue a prompt, with no template.

        Args:
            prompt: Text, or token ids.
            suffix: The text after the gap, for a model that fills in the middle.
            **options: Request options.

        Raises:
            InvalidRequestError: The prompt is messages, or an option is not valid here.
            EngineClosedError: The engine is not open.
        """
        checked = check_completion(prompt, options)
        given = checked if isinstance(checked, str) else plain_ids(checked)

        def begin(_: list[Entry], own: Settings, feed: Feed) -> Generation:
            return self._begin_text(given, suffix, own, feed)

        settings = replace(self._settings(options), tools=(), tool_sources=(), tool_choice="auto")
        return Reply(ToolLoop(settings, begin, self._check, self._target, "text_completion"))

    async def score(
        self,
        prompt: str | Sequence[int] | Sequence[Message],
        continuations: Iterable[str | Iterable[int]],
        *,
        add_bos: bool = True,
        parse_special: bool = True,
        **options: Unpack[RequestOptions],
    ) -> list[Score]:
        """How likely each continuation is after a prompt, as in `Engine.score`.

        Args:
            prompt: Messages, which a continuation answers, or text or ids, which it goes on from.
            continuations: Texts, or lists of token ids.
            add_bos: Whether text gets the model's start token, if the model wants one.
            parse_special: Whether text that spells a special token becomes that token.
            **options: Request options, but none that is about sampling.

        Raises:
            InvalidRequestError: An option or a continuation is not valid here.
            EngineClosedError: The engine is not open.
        """
        settings = scores.for_scoring(self._settings(options), options)
        given = scored_prompt(prompt, options, add_bos, parse_special)
        checked = scores.check_continuations(continuations)
        plain = tuple(each if isinstance(each, str) else plain_ids(each) for each in checked)
        reply: Reply[list[Score]] = self._scoring(ScoredInput(given, plain, False), settings)
        return await scores.answer_of(reply)

    async def classify(
        self,
        prompt: str | Sequence[int] | Sequence[Message],
        labels: Iterable[str],
        **options: Unpack[RequestOptions],
    ) -> Verdict:
        """The likeliest label and each label's probability, as in `Engine.classify`.

        Args:
            prompt: A user's text or messages, as in `chat`, or token ids to go on from.
            labels: The answers to choose from.
            **options: Request options, but none that is about sampling.

        Raises:
            InvalidRequestError: An option is not valid here, or a label is empty or given twice.
            EngineClosedError: The engine is not open.
        """
        return await scores.answer_of(
            self._classifier(labels, options, self._settings(options))(prompt)
        )

    def map(
        self,
        inputs: Iterable[str | Sequence[Message]] | AsyncIterable[str | Sequence[Message]],
        *,
        ordered: bool = True,
        labels: Iterable[str] | None = None,
        parallel: int = 16,
        **options: Unpack[RequestOptions[Parsed]],
    ) -> Rows[Parsed]:
        """Run `chat` for each input, as `Engine.map` does.

        Args:
            inputs: Texts or lists of messages, from a plain or an async iterable.
            ordered: Whether rows come in the inputs' order. Otherwise they come as they finish.
            labels: With these, each input is given to `classify`.
            parallel: How many requests are under way at once.
            **options: Request options, for every input.

        Raises:
            InvalidRequestError: An option is not valid, or `inputs` is one prompt.
            EngineClosedError: The engine is not open.
        """
        if type(parallel) is not int or parallel < 1:
            raise InvalidRequestError(f"parallel is {parallel!r:.40}. Pass a count, from 1 up.")
        self._check()
        settings = self._for_rows(self._settings(options))
        if labels is not None:
            classify: Any = self._classifier(labels, options, settings)
            return Rows(inputs, classify, parallel, ordered=ordered)
        return Rows(
            inputs, lambda given: self._reply(given, options, settings), parallel, ordered=ordered
        )

    @abc.abstractmethod
    def _check(self) -> None:
        """Raise if the engine has closed."""

    @abc.abstractmethod
    def _settings(
        self, options: Mapping[str, Any], owner: Mapping[str, Any] | None = None
    ) -> Settings:
        """A request's options, over any conversation's, over the engine's."""

    @abc.abstractmethod
    def _begin_chat(
        self, messages: list[dict[str, Any]], settings: Settings, feed: Feed
    ) -> Generation: ...

    @abc.abstractmethod
    def _begin_text(
        self, prompt: str | list[int], suffix: str | None, settings: Settings, feed: Feed
    ) -> Generation: ...

    @abc.abstractmethod
    def _begin_scoring(
        self, prompt: Prompt, scored: ScoredInput, settings: Settings, feed: Feed
    ) -> Generation:
        """Its result's `parsed` has the scores or the verdict. `prompt` is that of `scored`."""

    def _for_rows(self, settings: Settings) -> Settings:
        return settings

    def _opening(
        self, messages: Sequence[Message], options: Mapping[str, Any]
    ) -> tuple[list[Entry], dict[str, Any]]:
        """A new conversation's history and options."""
        self._check()
        return opening(messages, options, self._settings(options).system)

    def _reply(
        self, messages: str | Sequence[Message], options: Mapping[str, Any], settings: Settings
    ) -> Reply[Any]:
        given = whole_messages(messages, options, settings)

        def begin(added: list[Entry], own: Settings, feed: Feed) -> Generation:
            return self._begin_chat([*given, *(entry.message for entry in added)], own, feed)

        return Reply(ToolLoop(settings, begin, self._check, self._target))

    def _classifier(
        self, labels: Iterable[str], options: Mapping[str, Any], settings: Settings
    ) -> Callable[[Any], Reply[Verdict]]:
        own, checked = scores.for_scoring(settings, options), scores.check_labels(labels)

        def start(prompt: Any) -> Reply[Verdict]:
            given = ChatInput(prompt) if isinstance(prompt, str) else scored_prompt(prompt, options)
            return self._scoring(ScoredInput(given, checked, True), own)

        return start

    def _scoring(self, scored: ScoredInput, settings: Settings) -> Reply[Any]:
        prompt: Prompt
        if isinstance(given := scored.prompt, TextInput):
            prompt = given.given if isinstance(given.given, str) else plain_ids(given.given)
        else:
            prompt = whole_messages(given.messages, {}, settings)

        def begin(_: list[Entry], own: Settings, feed: Feed) -> Generation:
            return self._begin_scoring(prompt, scored, own, feed)

        operation = scores.operation_of(scored)
        return Reply(ToolLoop(settings, begin, self._check, self._target, operation))


class StatelessConversation(History):
    """A chat that gives its engine the whole history with each turn."""

    def __init__(
        self, engine: StatelessEngine, entries: Sequence[Entry], options: Mapping[str, Any]
    ) -> None:
        super().__init__(entries)
        self._engine = engine
        self._options = options

    def warm(self, partial_text: str = "") -> None:
        """Does nothing: only a local engine can be asked for it.

        Args:
            partial_text: Ignored.
        """

    def fork(self) -> Self:
        """An independent copy, without any turn that is still running."""
        with self._lock:
            return type(self)(self._engine, self._state()[0], self._options)

    def _layered(self, options: Mapping[str, Any]) -> Settings:
        return self._engine._settings(options, self._options)

    def _check(self) -> None:
        self._engine._check()

    def _target(self) -> Target:
        return self._engine._target

    def _begin(self, turn: Turn, added: list[Entry], settings: Settings, feed: Feed) -> Generation:
        messages = [entry.message for entry in (*turn.asked, *turn.joined(added))]
        own = replace(settings, continue_final_message=turn.begun is not None and not added)
        return self._engine._begin_chat(messages, own, feed)


def whole_messages(
    messages: str | Sequence[Message], options: Mapping[str, Any], settings: Settings
) -> list[dict[str, Any]]:
    """A checked copy, led by the system text that applies."""
    given = snapshot(messages)
    normalize(given, None)
    check_one_system(given, options)
    whole = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if settings.system is not None and not has_system(whole):
        whole.insert(0, {"role": "system", "content": settings.system})
    return whole


def plain_ids(tokens: Iterable[int]) -> list[int]:
    """As Python's own integers, which numpy's are not."""
    if isinstance(tokens, str) or not is_collection(tokens):
        raise InvalidRequestError(f"Got {type(tokens).__name__}. Pass a list of token ids.")
    try:
        return list(map(operator.index, at_most(tokens, MOST_TO_TOKENIZE, "token ids")))
    except TypeError as error:
        raise InvalidRequestError(f"Token ids must be integers: {error}.") from None


def tokenizing_input(
    text: str | Sequence[Message], is_usual: bool, options: Mapping[str, Any], settings: Settings
) -> str | list[dict[str, Any]]:
    """What `tokenize` was given. `is_usual` says that `add_bos` and `parse_special` are both on."""
    if isinstance(text, str) and not options:
        return text
    if isinstance(text, str) or not is_usual:
        raise InvalidRequestError(
            "tokenize takes a string with add_bos and parse_special, or messages and options."
        )
    return whole_messages(text, options, settings)
