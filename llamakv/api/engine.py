"""The async facade over one worker."""

import functools
import inspect
import os
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeVar, TypeVarTuple, Unpack

from llamakv.api import scores
from llamakv.api.chat.history import check_one_system, check_turn_options, opening
from llamakv.api.embedding import Embeddings, Ranking, Texts, embed, rerank, timed
from llamakv.api.reply import Reply
from llamakv.api.requests import settings_for, start_reply, target_of
from llamakv.api.rows import Rows
from llamakv.api.tool_loop import servers
from llamakv.api.tracing import traced
from llamakv.core.bounds import MOST_TO_TOKENIZE, at_most, is_collection
from llamakv.core.config import EngineConfig, EngineOptions, make_config
from llamakv.core.embedding import InputType
from llamakv.core.errors import InvalidRequestError
from llamakv.core.model_info import ModelInfo
from llamakv.core.options import CHAT_ONLY, RequestOptions, Scope, Settings, check_options
from llamakv.core.progress import LoadMonitor, Progress
from llamakv.core.reply_format import ReplyFormat, ToolSupport
from llamakv.core.results import Parsed
from llamakv.core.scores import Score, Verdict
from llamakv.core.stats import Health, Stats
from llamakv.prompt.infill import InfillInput
from llamakv.prompt.inputs import ChatInput, PromptInput, TextInput
from llamakv.prompt.messages import Message, snapshot
from llamakv.worker.port import Port

if TYPE_CHECKING:
    import httpx2

    from llamakv.api.blocking import BlockingEngine

    # These two are imported when first used, which most programs never do.
    from llamakv.api.chat.conversation import Conversation
    from llamakv.api.documents.document_set import Documents

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Engine:
    """One model, for any number of callers, that computes no token twice.

    It is loaded by `async with` or by `Engine.open`. Any thread or event loop may use it.

    Args:
        model: A GGUF file, a folder, or `repo[:quant][@revision]` on the Hugging Face Hub.
        config: Engine options, which the keywords override.
        on_progress: A plain function, called on the loading thread as each stage advances.
        **options: Engine options.

    Raises:
        InvalidRequestError: An option is unknown or out of range.
        ModelError: On entering, the model could not be found, converted or loaded.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        config: EngineConfig | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise InvalidRequestError(f"model is {model!r:.60}. Pass a path or a repository name.")
        if on_progress is not None:
            _check_plain_function("on_progress", on_progress)
        self.config = make_config(config, options)
        """The engine's options."""
        self._port = Port(model, self.config, LoadMonitor(os.fspath(model), on_progress))

    @classmethod
    async def open(
        cls,
        model: str | os.PathLike[str],
        *,
        config: EngineConfig | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        **options: Unpack[EngineOptions],
    ) -> Self:
        """A loaded engine, to be closed with `aclose`, from any task.

        Args:
            model: A GGUF file, a folder, or `repo[:quant][@revision]` on the Hugging Face Hub.
            config: Engine options, which the keywords override.
            on_progress: A plain function, called on the loading thread as each stage advances.
            **options: Engine options.

        Raises:
            InvalidRequestError: An option is unknown or out of range.
            ModelError: The model could not be found, converted or loaded.
        """
        return await cls(model, config=config, on_progress=on_progress, **options).__aenter__()

    async def aclose(self) -> None:
        """Fail unfinished replies with `EngineClosedError`, and free the model."""
        await self._port.close()

    async def __aenter__(self) -> Self:
        await self._port.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def chat(
        self, messages: str | Sequence[Message], **options: Unpack[RequestOptions[Parsed]]
    ) -> Reply[Parsed]:
        """Start a reply through the model's chat template.

        It returns at once. Errors in the prompt are raised by the reply.

        Args:
            messages: A user's text, or OpenAI-shaped messages.
            **options: Request options.

        Raises:
            InvalidRequestError: An option is not valid, or the model generates no text.
            BusyError: The queue is full.
            EngineClosedError: The engine is not open.
        """
        return self._chat(messages, options, settings_for(self._port, options))

    def complete(
        self,
        prompt: str | Iterable[int],
        *,
        suffix: str | None = None,
        files: Sequence[tuple[str, str]] = (),
        add_bos: bool = True,
        parse_special: bool = True,
        **options: Unpack[RequestOptions[Parsed]],
    ) -> Reply[Parsed]:
        """Start to continue a prompt, with no template.

        Args:
            prompt: Text, or token ids, which are used exactly as given.
            suffix: The text after the gap that a code model is to fill. With it, no text becomes a
                special token.
            files: With `suffix`, the names and texts of other files that the model may draw on.
            add_bos: Whether text gets the model's start token, if the model wants one.
            parse_special: Whether text that spells a special token becomes that token.
            **options: Request options, but none that needs the template.

        Raises:
            InvalidRequestError: An option is not valid, or the prompt is messages.
            BusyError: The queue is full.
            EngineClosedError: The engine is not open.
        """
        settings = settings_for(self._port, options)
        given = check_completion(prompt, options)
        if suffix is None and not files:
            return self._complete(TextInput(given, add_bos, parse_special), settings)
        return self._complete(InfillInput.of(given, suffix, files, add_bos), settings)

    def prefill(
        self,
        prompt: str | Sequence[int] | Sequence[Message],
        *,
        add_bos: bool = True,
        parse_special: bool = True,
        **options: Unpack[RequestOptions],
    ) -> Reply:
        """Compute a prompt into the cache. It goes on even if its reply is dropped.

        Args:
            prompt: Messages, as `chat` would read them, or text or ids, as `complete` would.
            add_bos: Whether text gets the model's start token, if the model wants one.
            parse_special: Whether text that spells a special token becomes that token.
            **options: Request options.

        Raises:
            InvalidRequestError: An option is not valid, `cache` is False, or `logprobs` is True.
            BusyError: The queue is full.
            EngineClosedError: The engine is not open.
        """
        settings = replace(settings_for(self._port, options), max_tokens=0)
        if not settings.cache:
            raise InvalidRequestError("A prefill with cache=False keeps nothing. Pass cache=True.")
        if options.get("logprobs") or options.get("top_logprobs"):
            raise InvalidRequestError(
                "A prefill samples nothing, so it has no logprobs. For those of a text, call "
                'score("", [text]).'
            )
        given: Any = prompt
        _check_any_prompt(prompt)
        if _is_messages(prompt):
            _check_for_messages(add_bos, parse_special)
            return self._chat(given, options, settings)
        text = TextInput(check_completion(given, options), add_bos, parse_special)
        return self._complete(text, settings)

    async def score(
        self,
        prompt: str | Sequence[int] | Sequence[Message],
        continuations: Iterable[str | Iterable[int]],
        *,
        add_bos: bool = True,
        parse_special: bool = True,
        **options: Unpack[RequestOptions],
    ) -> list[Score]:
        """How likely each continuation is after a prompt, which is computed once.

        Args:
            prompt: Messages, which a continuation answers, or text or ids, which it goes on from.
                An empty text is the start of a document.
            continuations: Texts, or lists of token ids.
            add_bos: Whether text gets the model's start token, if the model wants one.
            parse_special: Whether text that spells a special token becomes that token.
            **options: Request options, but none that is about sampling.

        Raises:
            InvalidRequestError: An option or a continuation is not valid.
            ContextOverflowError: The prompt and a continuation do not fit in the context.
            BusyError: The queue is full.
            EngineClosedError: The engine is not open.
        """
        reply = start_score(
            self, prompt, continuations, add_bos=add_bos, parse_special=parse_special, **options
        )
        return await scores.answer_of(reply)

    async def classify(
        self,
        prompt: str | Sequence[int] | Sequence[Message],
        labels: Iterable[str],
        **options: Unpack[RequestOptions],
    ) -> Verdict:
        """The label that the model is likeliest to answer with, and each label's probability.

        Args:
            prompt: A user's text or messages, as in `chat`, or token ids to go on from.
            labels: The answers to choose from.
            **options: Request options, but none that is about sampling.

        Raises:
            InvalidRequestError: An option is not valid, or a label is empty or given twice.
            ContextOverflowError: The prompt and a label do not fit in the context.
            BusyError: The queue is full.
            EngineClosedError: The engine is not open.
        """
        return await scores.answer_of(self._classifier(labels, options)(prompt))

    def map(
        self,
        inputs: Iterable[str | Sequence[Message]] | AsyncIterable[str | Sequence[Message]],
        *,
        ordered: bool = True,
        labels: Iterable[str] | None = None,
        **options: Unpack[RequestOptions[Parsed]],
    ) -> Rows[Parsed]:
        """Run `chat` for each input, a few at a time, at priority -1.

        An input that fails gives a row with an `error`, and the rest go on.

        Args:
            inputs: Texts or lists of messages, from a plain or an async iterable.
            ordered: Whether rows come in the inputs' order. Otherwise they come as they finish.
            labels: With these, each input is given to `classify`. A row's `result.text` is then its
                label, and `result.parsed` its `Verdict`.
            **options: Request options, for every input.

        Raises:
            InvalidRequestError: An option is not valid, or `inputs` is one prompt.
            EngineClosedError: The engine is not open.
        """
        own = {"priority": -1, **check_options(options)}
        settings = settings_for(self._port, own)
        # A second batch waits in the queue, and leaves room there for others.
        parallel = self._port.facts.parallel
        width = parallel + min(parallel, self.config.max_queue // 2)
        if labels is not None:
            return Rows(inputs, self._classifier(labels, own), width, ordered=ordered)
        return Rows(
            inputs, lambda given: self._chat(given, options, settings), width, ordered=ordered
        )

    def conversation(
        self, messages: Sequence[Message] = (), **options: Unpack[RequestOptions]
    ) -> "Conversation":
        """A chat that keeps its own history.

        Args:
            messages: The history to start from.
            **options: Request options, for each of its turns.

        Raises:
            InvalidRequestError: A message or an option is not valid.
            EngineClosedError: The engine is not open.
        """
        from llamakv.api.chat.conversation import Conversation

        entries, own = opening(messages, options, settings_for(self._port, options).system)
        return Conversation(self._port, own, entries=entries)

    async def load_conversation(
        self, path: str | os.PathLike[str], **options: Unpack[RequestOptions]
    ) -> "Conversation":
        """A saved conversation. With another model, its KV is computed again.

        Args:
            path: A file that `Conversation.save` wrote.
            **options: Request options, which override those that were saved.

        Raises:
            StorageError: The file cannot be read, or is no saved conversation.
            InvalidRequestError: An option is not valid.
        """
        from llamakv.api.chat.conversation import Conversation

        check_turn_options(options)
        return await Conversation._load(self._port, path, check_options(options))

    async def documents(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        create: bool = True,
        embedder: "Engine | BlockingEngine | None" = None,
        reranker: "Engine | BlockingEngine | None" = None,
        passages: int = 5,
        **options: Unpack[RequestOptions],
    ) -> "Documents":
        """A set of texts to ask questions about: the one saved at `path`, or a new one.

        Args:
            path: Where the set is saved, or will be.
            create: Whether a missing file gives an empty set.
            embedder: An open embedding model, so that a large set is searched by meaning too.
            reranker: An open reranker, which then picks among the best passages.
            passages: The most passages that a question to a large set gets.
            **options: Request options, for each question.

        Raises:
            StorageError: The file cannot be read, or is no saved set.
            InvalidRequestError: An argument or an option is not valid.
        """
        from llamakv.api.documents.document_set import Documents
        from llamakv.api.documents.models import SearchModels

        models = SearchModels.checked(embedder, reranker)
        own = check_options(options)
        return await Documents._open(self._port, path, create, own, models, passages)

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
        """A vector for each text.

        Args:
            texts: One text or list of token ids, or many.
            normalize: Whether each vector is scaled to length 1.
            truncate: Whether a text that is too long loses its end, or the tokens to cut each to.
                Default: the engine's `auto_truncate`.
            dimensions: How many of each vector's first numbers to keep, for a Matryoshka model.
            input_type: "query" or "document", to put the model's prompt for that before each text.
            timeout: The most seconds for the call. Default: the engine's, or no limit.

        Raises:
            InvalidRequestError: An input is empty or of another type, or the model is a reranker.
            ContextOverflowError: An input is too long.
            BusyError: Too many calls are waiting.
            ModelError: Embeddings crash this build of llama.cpp, or the model's file has changed.
            RequestTimeoutError: It did not end within its `timeout`.
            EngineClosedError: The engine has closed.
        """
        work = functools.partial(
            embed,
            self._port,
            texts,
            normalize=normalize,
            truncate=self.config.auto_truncate if truncate is None else truncate,
            dimensions=dimensions,
            input_type=input_type,
        )
        limited = timed(work, timeout, self.config.defaults)
        return await traced("embeddings", target_of(self._port), limited)

    async def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        truncate: bool | int | None = None,
        timeout: float | None = None,
    ) -> Ranking:
        """Score how well each text answers a query. The model must be a reranker.

        Args:
            query: What is searched for.
            texts: The candidates.
            truncate: Whether a pair that is too long is cut, or the tokens to cut each to.
                Default: the engine's `auto_truncate`.
            timeout: The most seconds for the call. Default: the engine's, or no limit.

        Raises:
            InvalidRequestError: An input is not text, or the model is no reranker.
            ContextOverflowError: A text is too long beside the query.
            BusyError: Too many calls are waiting.
            ModelError: Reranking crashes this build of llama.cpp, or the model's file has changed.
            RequestTimeoutError: It did not end within its `timeout`.
            EngineClosedError: The engine has closed.
        """
        cuts = self.config.auto_truncate if truncate is None else truncate
        work = functools.partial(rerank, self._port, query, texts, cuts)
        limited = timed(work, timeout, self.config.defaults)
        return await traced("rerank", target_of(self._port), limited)

    async def tokenize(
        self,
        text: str | Sequence[Message],
        *,
        suffix: str | None = None,
        files: Sequence[tuple[str, str]] = (),
        add_bos: bool = True,
        parse_special: bool = True,
        **options: Unpack[RequestOptions],
    ) -> list[int]:
        """The ids that `complete` would use for this text, or `chat` for these messages.

        Args:
            text: Text, or OpenAI-shaped messages.
            suffix: For text, as in `complete`.
            files: For text, as in `complete`.
            add_bos: Whether text gets the model's start token, if the model wants one.
            parse_special: Whether text that spells a special token becomes that token.
            **options: For messages, the request options that shape a prompt.

        Raises:
            InvalidRequestError: The text is too long, or a message or an option is not valid.
            EngineClosedError: The engine has closed.
        """
        fills = suffix is not None or bool(files)
        if _is_messages(text) and not fills:
            _check_for_messages(add_bos, parse_special)
            check_one_system(text, options)
            settings = await servers.with_tools(_unbounded(settings_for(self._port, options)))
            messages = snapshot(text)
            return await self._port.with_prompts(
                lambda builder: builder.chat(messages, settings).tokens
            )
        if not isinstance(text, str) or options:
            raise InvalidRequestError("tokenize takes a string alone, or messages and options.")
        if fills:
            gap = InfillInput.of(text, suffix, files, add_bos)
            return await self._port.with_prompts(
                lambda builder: gap.build(builder, _unbounded(Settings())).tokens
            )
        if len(text) > MOST_TO_TOKENIZE:
            raise InvalidRequestError(
                f"The text has {len(text):,} characters. Pass {MOST_TO_TOKENIZE:,} at a time."
            )
        return await self._port.encode(text, add_bos=add_bos, parse_special=parse_special)

    async def detokenize(self, tokens: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text that token ids spell.

        Args:
            tokens: The ids.
            skip_special_tokens: Whether control tokens are left out.

        Raises:
            InvalidRequestError: An id is outside the vocabulary.
            EngineClosedError: The engine has closed.
        """
        self._port.check()
        ids = _ids(tokens)
        return await self._port.decode(ids, skip_special_tokens=skip_special_tokens)

    async def reset(self, *, cache_salt: Scope = ...) -> None:
        """Clear the pool and RAM, or one salt from every tier.

        Earlier requests still finish, and keep nothing. Later ones find nothing that was cleared.

        Args:
            cache_salt: The salt to clear. None names the requests with no salt.

        Raises:
            StorageError: A tier could not be cleared.
        """
        if cache_salt is not ...:
            check_options({"cache_salt": cache_salt})
        await self._port.reset(cache_salt)

    async def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call a function on the worker thread. No token is generated while it runs.

        Args:
            function: A plain function, which must not wait for an engine. Its errors are raised
                here.
            *arguments: What it is called with.

        Raises:
            InvalidRequestError: It is an `async def`.
        """
        _check_plain_function("The function given to run()", function)
        return await self._port.call(functools.partial(function, *arguments))

    @property
    def model(self) -> ModelInfo:
        """The model's name, context, vocabulary size, special ids and metadata.

        Raises:
            EngineClosedError: The engine is not open.
        """
        return self._port.facts.model

    @property
    def reply_format(self) -> ReplyFormat:
        """How the model lays out reasoning and calls, as derived from its template or as given."""
        return self._port.facts.reply_format

    @property
    def tool_support(self) -> ToolSupport:
        """`generic` if the template knows no tools, and llamakv describes them to the model."""
        return self._port.facts.tool_support

    def http_client(self) -> "httpx2.AsyncClient":
        """For `openai.AsyncOpenAI(http_client=...)`: the server's protocols, with no socket.

        Raises:
            LlamaKVError: The `server` extra is not installed.
        """
        from llamakv.server.transport import async_client

        return async_client(self)

    def stats(self) -> Stats:
        """Totals, and the requests that are queued or running. Also works after closing.

        Raises:
            EngineClosedError: The engine has never been open.
        """
        return self._port.stats()

    @property
    def media(self) -> tuple[str, ...]:
        """Which of "image", "audio" and "video" the model takes."""
        return self._port.facts.media

    def health(self) -> Health:
        """Whether the engine takes requests, and if not, why. It never raises."""
        return self._port.health

    def _chat(
        self, prompt: str | Sequence[Message], options: RequestOptions, settings: Settings
    ) -> Reply:
        messages = snapshot(prompt)
        check_one_system(messages, options)
        return start_reply(self._port, settings, functools.partial(ChatInput, messages), chat=True)

    def _classifier(
        self, labels: Iterable[str], options: Mapping[str, Any]
    ) -> Callable[[Any], Reply[Verdict]]:
        start = scores.classifier(self._port, labels, options)
        return lambda prompt: start(
            ChatInput(prompt) if isinstance(prompt, str) else scored_prompt(prompt, options)
        )

    def _complete(self, prompt: PromptInput, settings: Settings) -> Reply:
        settings = replace(settings, tools=(), tool_sources=(), tool_choice="auto")
        return start_reply(self._port, settings, lambda _: prompt, chat=False)


def port_of(engine: Engine) -> Port:
    """For the server and the command line, which know more of an engine than its users do."""
    return engine._port


def check_completion(prompt: str | Iterable[int], options: Mapping[str, Any]) -> str | list[int]:
    if _is_messages(prompt):
        raise InvalidRequestError("complete() takes text or token ids. Give messages to chat().")
    for name in CHAT_ONLY:
        if options.get(name) is not None:
            raise InvalidRequestError(
                f"{name} needs the chat template, which text and token ids do not go through. "
                "Use chat(), or give prefill() a list of messages."
            )
    return prompt if isinstance(prompt, str) else _ids(prompt)


def start_score(
    engine: Engine,
    prompt: Any,
    continuations: Iterable[Any],
    *,
    add_bos: bool = True,
    parse_special: bool = True,
    **options: Any,
) -> Reply[list[Score]]:
    """`Engine.score` as a reply, for the server, which also tells of its usage."""
    given = scored_prompt(prompt, options, add_bos, parse_special)
    return scores.start_score(engine._port, given, continuations, options)


def start_classify(
    engine: Engine, prompt: Any, labels: Iterable[str], **options: Any
) -> Reply[Verdict]:
    """The same for `Engine.classify`."""
    return engine._classifier(labels, options)(prompt)


def scored_prompt(
    prompt: Any, options: Mapping[str, Any], add_bos: bool = True, parse_special: bool = True
) -> ChatInput | TextInput:
    _check_any_prompt(prompt)
    if not _is_messages(prompt):
        return TextInput(check_completion(prompt, options), add_bos, parse_special)
    _check_for_messages(add_bos, parse_special)
    check_one_system(messages := snapshot(prompt), options)
    return ChatInput(messages)


def _unbounded(settings: Settings) -> Settings:
    """With a policy, a prompt that is too long is still tokenized."""
    return replace(settings, overflow=lambda view: ())


def _is_messages(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _check_any_prompt(prompt: object) -> None:
    if not is_collection(prompt):
        raise InvalidRequestError(
            f"Got {type(prompt).__name__}. Pass text, a list of messages, or a list of token ids."
        )


def _check_for_messages(add_bos: bool, parse_special: bool) -> None:
    if not (add_bos and parse_special):
        raise InvalidRequestError(
            "add_bos and parse_special apply to text, and not to messages. Remove them."
        )


def _ids(tokens: Iterable[int]) -> list[int]:
    if not is_collection(tokens):
        raise InvalidRequestError(f"Got {type(tokens).__name__}. Pass text or a list of token ids.")
    return at_most(tokens, MOST_TO_TOKENIZE, "token ids")


def _check_plain_function(name: str, function: object) -> None:
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise InvalidRequestError(f"{name} runs on the worker thread. Pass a plain `def` function.")
