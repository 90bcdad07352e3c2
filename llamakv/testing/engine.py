"""An engine whose answers come from a script."""

import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Unpack

from llamakv.api.embedding import (
    Embeddings,
    Ranking,
    Texts,
    check_dimensions,
    embedding_inputs,
    ranking_of,
    reranking_inputs,
    shaped,
)
from llamakv.api.requests import layered
from llamakv.api.scores import operation_of
from llamakv.api.stateless import (
    Prompt,
    StatelessConversation,
    StatelessEngine,
    plain_ids,
    tokenizing_input,
)
from llamakv.api.tool_loop.loop import Generation
from llamakv.api.tracing import Target
from llamakv.core.config import refuse_engine_options
from llamakv.core.embedding import InputType
from llamakv.core.errors import BusyError, EngineClosedError, InvalidRequestError
from llamakv.core.feed import Feed
from llamakv.core.model_info import ModelInfo
from llamakv.core.options import RequestOptions, Settings, check_options
from llamakv.core.results import Usage
from llamakv.core.stats import Health
from llamakv.prompt.messages import Message, snapshot
from llamakv.prompt.scored import ScoredInput
from llamakv.testing.playback import Playback
from llamakv.testing.scoring import scripted_scores
from llamakv.testing.script import Answer, Call, FakeRequest, Part, parts_of
from llamakv.testing.words import DIMENSIONS, Words, word_counts

_MODEL = ModelInfo(
    name="fake",
    context=4096,
    trained_context=4096,
    vocabulary_size=1 << 20,
    bos_id=None,
    eos_id=None,
    end_ids=frozenset(),
    special_ids={},
    metadata={},
)


@dataclass(frozen=True, slots=True)
class _FakeSettings(Settings):
    """Settings with the keywords that they came from, for a test to look at."""

    given: Mapping[str, Any] = field(default_factory=dict)


class FakeEngine(StatelessEngine):
    """An engine for an app's tests, which gives [scripted answers](apps.md#testing).

    Replies, conversations, tool loops, schemas and the checks of options are the real ones. A token
    is a word. A request that the script cannot answer raises `AssertionError`, which no handler of
    llamakv's errors will hide.

    Args:
        *answers: One for each round, in order. An answer is text, `Reasoning`, a `Call`, a `Value`,
            a `Delay` or an exception; a list of these; or a function from a `FakeRequest` to one.
        otherwise: The answer to every request after those.
        defaults: Request options for every request.

    Raises:
        InvalidRequestError: An option is not valid.
    """

    def __init__(
        self,
        *answers: Answer,
        otherwise: Answer | None = None,
        defaults: RequestOptions | None = None,
    ) -> None:
        self.answers: deque[Answer] = deque(answers)
        """Those that have not been given yet. A test may add to them."""
        self.requests: list[FakeRequest] = []
        """What has been asked so far, in order."""
        self.model: ModelInfo = _MODEL
        """A made-up model, which a test may replace."""
        self._otherwise = otherwise
        self._defaults = dict(defaults or {})
        self._target = Target(_MODEL.name)
        self._words = Words()
        self._playing = weakref.WeakSet[Playback]()
        self._closed = False
        self._settings({})

    async def aclose(self) -> None:
        """Fail unfinished replies with `EngineClosedError`."""
        self._closed = True
        for playback in list(self._playing):
            playback.cancel()

    def health(self) -> Health:
        """`ready` until it is closed."""
        return Health("closed" if self._closed else "ready")

    def conversation(
        self, messages: Sequence[Message] = (), **options: Unpack[RequestOptions]
    ) -> "FakeConversation":
        """A chat that keeps its own history.

        Args:
            messages: The history to start from.
            **options: Request options, for each of its turns.

        Raises:
            InvalidRequestError: A message or an option is not valid.
            EngineClosedError: The engine has closed.
        """
        entries, checked = self._opening(messages, options)
        return FakeConversation(self, entries, {k: v for k, v in options.items() if k in checked})

    async def embed(
        self,
        texts: Texts,
        *,
        normalize: bool = True,
        truncate: bool | int | None = None,
        dimensions: int | None = None,
        input_type: InputType | None = None,
        timeout: float | None = None,
    ) -> Embeddings:
        """Vectors that are near where texts share words. It takes no answer from the script.

        Args:
            texts: One text or list of token ids, or many.
            normalize: Whether each vector is scaled to length 1.
            truncate: Has no effect.
            dimensions: The length of each vector, up to 384.
            input_type: Has no effect.
            timeout: Has no effect.

        Raises:
            InvalidRequestError: An input is empty or of another type.
            EngineClosedError: The engine has closed.
        """
        inputs = embedding_inputs(texts, normalize, truncate, input_type)
        check_dimensions(dimensions, DIMENSIONS)
        options = {"truncate": truncate, "dimensions": dimensions, "input_type": input_type}
        self._record(
            "embed", inputs, _given({"normalize": normalize, "timeout": timeout, **options})
        )
        spelled = [t if isinstance(t, str) else self._words.decode(plain_ids(t)) for t in inputs]
        vectors = word_counts(spelled, dimensions or DIMENSIONS)
        return Embeddings(shaped(vectors, None, normalize), self._usage(spelled))

    async def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        truncate: bool | int | None = None,
        timeout: float | None = None,
    ) -> Ranking:
        """Scores from 0 to 1, by the words that are shared. It takes no answer from the script.

        Args:
            query: What is searched for.
            texts: The candidates.
            truncate: Has no effect.
            timeout: Has no effect.

        Raises:
            InvalidRequestError: An input is empty or not text.
            EngineClosedError: The engine has closed.
        """
        inputs = reranking_inputs(query, texts, truncate)
        self._record(
            "rerank", query, _given({"texts": inputs, "truncate": truncate, "timeout": timeout})
        )
        usage = self._usage(inputs)
        vectors = shaped(word_counts([query, *inputs], DIMENSIONS), None, True)
        return ranking_of((vectors[1:] @ vectors[0]).tolist(), usage)

    async def tokenize(
        self,
        text: str | Sequence[Message],
        *,
        add_bos: bool = True,
        parse_special: bool = True,
        **options: Unpack[RequestOptions],
    ) -> list[int]:
        """An id for each word.

        Args:
            text: Text, or OpenAI-shaped messages.
            add_bos: Has no effect.
            parse_special: Has no effect.
            **options: For messages, the request options that shape a prompt.

        Raises:
            InvalidRequestError: A message or an option is not valid.
            EngineClosedError: The engine has closed.
        """
        self._check()
        is_usual = add_bos and parse_special
        return self._words.encode(
            tokenizing_input(text, is_usual, options, self._settings(options))
        )

    async def detokenize(self, tokens: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text that this fake's ids spell.

        Args:
            tokens: The ids.
            skip_special_tokens: Has no effect.

        Raises:
            InvalidRequestError: An id is not from this fake.
            EngineClosedError: The engine has closed.
        """
        self._check()
        return self._words.decode(plain_ids(tokens))

    def _check(self) -> None:
        if self._closed:
            raise EngineClosedError("The engine is closed. Open a new one.")

    def _settings(
        self, options: Mapping[str, Any], owner: Mapping[str, Any] | None = None
    ) -> Settings:
        refuse_engine_options(options)
        own = None if owner is None else check_options(owner)
        settings = layered(check_options(self._defaults), own, check_options(options))
        layers = self._defaults, owner or {}, options
        given = {name: value for layer in layers for name, value in _given(layer).items()}
        values = {f.name: getattr(settings, f.name) for f in fields(Settings)}
        return _FakeSettings(**values, given=given)

    def _begin_chat(
        self, messages: list[dict[str, Any]], settings: Settings, feed: Feed
    ) -> Generation:
        assert isinstance(settings, _FakeSettings)
        request = self._record("chat", snapshot(messages), settings.given)
        return self._play(request, settings, feed, self._answer(request))

    def _begin_text(
        self, prompt: str | list[int], suffix: str | None, settings: Settings, feed: Feed
    ) -> Generation:
        assert isinstance(settings, _FakeSettings)
        options = settings.given if suffix is None else {**settings.given, "suffix": suffix}
        request = self._record("complete", prompt, options)
        return self._play(request, settings, feed, self._answer(request))

    def _begin_scoring(
        self, prompt: Prompt, scored: ScoredInput, settings: Settings, feed: Feed
    ) -> Generation:
        assert isinstance(settings, _FakeSettings)
        name = "labels" if scored.classifies else "continuations"
        options = {**settings.given, name: list(scored.continuations)}
        request = self._record(operation_of(scored), prompt, options)
        parts, parsed = scripted_scores(self._answer(request), scored, self._words)
        return self._play(request, replace(settings, max_tokens=None), feed, parts, parsed)

    def _record(self, method: str, prompt: Any, options: Mapping[str, Any]) -> FakeRequest:
        self._check()
        self.requests.append(request := FakeRequest(method=method, prompt=prompt, options=options))
        return request

    def _answer(self, request: FakeRequest) -> list[Part]:
        answer: Answer | None
        try:
            answer = self.answers.popleft()
        except IndexError:
            answer = self._otherwise
        if answer is None:
            raise AssertionError(
                f"The fake has no answer left for {request.method} {request.text!r:.80}. Give it "
                "one more, or pass otherwise=."
            )
        is_function = callable(answer) and not isinstance(answer, type)
        given: Any = answer
        return parts_of(given(request) if is_function else given)

    def _play(
        self,
        request: FakeRequest,
        settings: Settings,
        feed: Feed,
        parts: list[Part],
        parsed: Any = None,
    ) -> Playback:
        if parts and isinstance(parts[0], BusyError):  # A full queue refuses at the call.
            raise parts[0]
        _check_possible(parts, settings)
        playback = Playback(
            settings,
            feed,
            self._words,
            self._check,
            prompt_tokens=len(self._words.encode(request.prompt)),
            chat=request.method == "chat",
            parsed=parsed,
        )
        self._playing.add(playback)
        playback.play(parts)
        return playback

    def _usage(self, texts: Sequence[str]) -> Usage:
        for number, text in enumerate(texts):
            if not (text and isinstance(text, str)):
                raise InvalidRequestError(f"Input {number} is {text!r:.40}. Pass some text.")
        tokens = sum(len(self._words.encode(text)) for text in texts)
        return Usage(prompt_tokens=tokens, cached_tokens=0, completion_tokens=0)


class FakeConversation(StatelessConversation):
    """A chat with scripted answers, made by `FakeEngine.conversation`."""


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _check_possible(parts: Sequence[Part], settings: Settings) -> None:
    """A test must not pass on an answer that no engine would give."""
    offered = [tool.name for tool in settings.callable_tools]
    for part in parts:
        if isinstance(part, Call) and part.name not in offered:
            raise AssertionError(f"The script calls {part.name!r}, but the tools are {offered}.")
    texts = [part for part in parts if isinstance(part, str)]
    is_whole = texts and not any(isinstance(part, Exception | Call) for part in parts)
    if is_whole and settings.tool_choice not in ("auto", "none"):
        raise AssertionError(
            f"The script calls no tool, but tool_choice is {settings.tool_choice!r}."
        )
    if is_whole and settings.choices is not None and "".join(texts) not in settings.choices:
        raise AssertionError(
            f"The script says {''.join(texts)!r:.80}, but the choices are {list(settings.choices)}."
        )


if TYPE_CHECKING:
    from llamakv.api.protocols import ConversationProtocol, EngineProtocol

    _ENGINE: type[EngineProtocol] = FakeEngine
    _CONVERSATION: type[ConversationProtocol] = FakeConversation
