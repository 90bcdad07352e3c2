"""The async facade over one worker."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar, TypeVarTuple, Unpack

from llamakv.api.conversation import Conversation, checked_entries
from llamakv.api.documents import Documents
from llamakv.api.handle import Handle
from llamakv.api.reply import Reply
from llamakv.api.waiting import result_of
from llamakv.config import EngineConfig, EngineOptions, make_config
from llamakv.errors import InvalidRequestError
from llamakv.options import CHAT_ONLY, RequestOptions, Scope, Settings, check_options
from llamakv.progress import LoadMonitor, Progress
from llamakv.prompt.messages import Message, has_system, snapshot
from llamakv.stats import Health, Stats
from llamakv.worker.commands import Reset
from llamakv.worker.request import Request
from llamakv.worker.worker import Worker

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Engine:
    """Runs one model for any number of callers, and computes no token twice.

    `model` is a GGUF file, a folder, or `repo[:quant][@revision]` on the Hugging Face Hub. It is
    loaded by `async with` or by `Engine.open`. Keywords override `config`. `on_progress` is called
    on the loading thread.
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
        self._worker = Worker(model, self.config, LoadMonitor(os.fspath(model), on_progress))
        self._handle = Handle(self._worker)

    @classmethod
    async def open(
        cls,
        model: str | os.PathLike[str],
        *,
        config: EngineConfig | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        **options: Unpack[EngineOptions],
    ) -> Self:
        """A loaded engine, to be closed with `aclose`, from any task."""
        return await cls(model, config=config, on_progress=on_progress, **options).__aenter__()

    async def aclose(self) -> None:
        """Fail unfinished replies with `EngineClosedError`, and free the model."""
        self._worker.stop()
        await result_of(self._worker.ended, shield=True)

    async def __aenter__(self) -> Self:
        if self._worker.health.state == "new":
            self._worker.start()
        elif self._worker.health.state not in ("loading", "ready"):
            raise self._worker.refusal()
        try:
            await result_of(self._worker.ready)
        except BaseException:
            self._worker.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def chat(self, messages: str | Sequence[Message], **options: Unpack[RequestOptions]) -> Reply:
        """Answer a user's text, or OpenAI-shaped messages, through the model's chat template."""
        return self._chat(messages, options, self._handle.settings(options))

    def complete(
        self,
        prompt: str | Iterable[int],
        *,
        add_bos: bool = True,
        parse_special: bool = True,
        **options: Unpack[RequestOptions],
    ) -> Reply:
        """Continue text or token ids, with no template. Ids are used exactly as given."""
        if _is_messages(prompt):
            raise InvalidRequestError(
                "complete() takes text or token ids. Give messages to chat()."
            )
        return self._complete(
            prompt, options, self._handle.settings(options), add_bos, parse_special
        )

    def prefill(
        self,
        prompt: str | Sequence[int] | Sequence[Message],
        *,
        add_bos: bool = True,
        parse_special: bool = True,
        **options: Unpack[RequestOptions],
    ) -> Reply:
        """Compute a prompt into the cache: messages as `chat` would, text or ids as `complete`."""
        settings = replace(self._handle.settings(options), max_tokens=0)
        if not settings.cache:
            raise InvalidRequestError("A prefill with cache=False keeps nothing. Pass cache=True.")
        given: Any = prompt
        if _is_messages(prompt):
            if not (add_bos and parse_special):
                raise InvalidRequestError(
                    "add_bos and parse_special apply to text, and not to messages. Remove them."
                )
            return self._chat(given, options, settings)
        return self._complete(given, options, settings, add_bos, parse_special)

    def conversation(
        self, messages: Sequence[Message] = (), **options: Unpack[RequestOptions]
    ) -> Conversation:
        """A chat that keeps its own history. The options apply to each of its turns."""
        if isinstance(messages, str):
            raise InvalidRequestError("conversation() takes messages. Pass text as system=.")
        system, entries = self._handle.settings(options).system, checked_entries(messages)
        if has_system([entry.message for entry in entries[:1]]):
            _check_one_system(options)
        elif system is not None:
            entries[:0] = checked_entries([{"role": "system", "content": system}])
        own = {name: value for name, value in check_options(options).items() if name != "system"}
        return Conversation(self._handle, own, entries=entries)

    async def load_conversation(
        self, path: str | os.PathLike[str], **options: Unpack[RequestOptions]
    ) -> Conversation:
        """A saved conversation, with any model. The options override those that were saved."""
        if options.get("system") is not None:
            raise InvalidRequestError("A conversation keeps its system text. Edit chat.messages.")
        return await Conversation._load(self._handle, path, check_options(options))

    async def documents(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        create: bool = True,
        **options: Unpack[RequestOptions],
    ) -> Documents:
        """The set of texts saved at `path`, or a new one. The options apply to each question."""
        return await Documents._open(self._handle, path, create, check_options(options))

    async def tokenize(
        self, text: str, *, add_bos: bool = True, parse_special: bool = True
    ) -> list[int]:
        """The ids that `complete` would use for this text."""
        if not isinstance(text, str):
            raise InvalidRequestError(f"tokenize takes a string, not {type(text).__name__}.")
        encode = self._handle.session.prompts.tokenizer.encode
        job = functools.partial(encode, text, add_bos=add_bos, parse_special=parse_special)
        return await self._handle.aside(job)

    async def detokenize(self, tokens: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        decode = self._handle.session.prompts.tokenizer.decode
        job = functools.partial(decode, _ids(tokens), skip_special_tokens=skip_special_tokens)
        return await self._handle.aside(job)

    async def reset(self, *, cache_salt: Scope = ...) -> None:
        """Clear the pool and RAM, or one salt from every tier. None names requests with no salt.

        Earlier requests still finish, and keep nothing. Later ones find nothing that was cleared.
        """
        if cache_salt is not ...:
            check_options({"cache_salt": cache_salt})
        command = Reset(cache_salt)
        self._handle.intake.control(command)
        await result_of(command.done)

    async def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call a function on the worker thread. No token is generated while it runs."""
        _check_plain_function("The function given to run()", function)
        return await self._handle.on_worker(lambda: function(*arguments))

    def stats(self) -> Stats:
        """Totals, and the requests that are queued or running. Also works after closing."""
        if not self._worker.ready.done() or self._worker.ready.exception() is not None:
            raise self._worker.refusal()
        return self._worker.session.stats(self._worker.intake.requests())

    def health(self) -> Health:
        return self._worker.health

    def _chat(
        self, prompt: str | Sequence[Message], options: RequestOptions, settings: Settings
    ) -> Reply:
        messages = snapshot(prompt)
        if has_system(messages):
            _check_one_system(options)
        build = functools.partial(self._worker.session.prompts.chat, messages, settings)
        return self._handle.submit(Request(settings, chat=True), build)

    def _complete(
        self,
        prompt: str | Iterable[int],
        options: RequestOptions,
        settings: Settings,
        add_bos: bool,
        parse_special: bool,
    ) -> Reply:
        for name in CHAT_ONLY:
            if options.get(name) is not None:
                raise InvalidRequestError(
                    f"{name} needs the chat template, which text and token ids do not go through. "
                    "Use chat(), or give prefill() a list of messages."
                )
        build = functools.partial(
            self._worker.session.prompts.text,
            prompt if isinstance(prompt, str) else _ids(prompt),
            settings,
            add_bos=add_bos,
            parse_special=parse_special,
        )
        return self._handle.submit(Request(settings, chat=False), build)


def _check_one_system(options: RequestOptions) -> None:
    if options.get("system") is not None:
        raise InvalidRequestError(
            "The messages start with a system message, and system= gives another. Pass one."
        )


def _is_messages(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _ids(tokens: Iterable[int]) -> list[int]:
    if isinstance(tokens, bytes | bytearray | Mapping) or not isinstance(tokens, Iterable):
        raise InvalidRequestError(f"Got {type(tokens).__name__}. Pass text or a list of token ids.")
    return list(tokens)


def _check_plain_function(name: str, function: object) -> None:
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise InvalidRequestError(f"{name} runs on the worker thread. Pass a plain `def` function.")
