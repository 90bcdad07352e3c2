"""The same engine for code with no event loop, and for notebooks."""

import functools
import os
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
)
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Self,
    TypeVar,
    TypeVarTuple,
    Unpack,
    overload,
)

from llamakv.api.chat.conversation import Conversation
from llamakv.api.documents.document_set import Documents
from llamakv.api.engine import Engine
from llamakv.api.reply import Reply
from llamakv.api.rows import Row, Rows
from llamakv.core.config import EngineConfig, EngineOptions
from llamakv.core.events import Event, Sentence, ToolCallDelta
from llamakv.core.interrupts import shielded, unshielded
from llamakv.core.model_info import ModelInfo
from llamakv.core.progress import Progress
from llamakv.core.reply_format import ReplyFormat, ToolSupport
from llamakv.core.results import Result
from llamakv.core.stats import Health, Stats
from llamakv.core.waiting import as_blocking, block, block_here
from llamakv.prompt.messages import Message

if TYPE_CHECKING:
    import httpx2

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
Arguments = TypeVarTuple("Arguments")


def _documented_as(original: type) -> Callable[[type[T]], type[T]]:
    """Give each method and property that has no docstring that of its async twin."""

    def copy(twin: type[T]) -> type[T]:
        for name, member in vars(twin).items():
            if not name.startswith("_") and member.__doc__ is None:
                member.__doc__ = getattr(original, name).__doc__
        return twin

    return copy


@_documented_as(Reply)
class BlockingReply:
    """A `Reply` to iterate with `for`, or to wait for with `result()`. Ctrl-C cancels it."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply

    @property
    def id(self) -> str:
        return self._reply.id

    @property
    def token_ids(self) -> list[int]:
        return self._reply.token_ids

    @property
    def token_count(self) -> int:
        return self._reply.token_count

    def cancel(self) -> None:
        self._reply.cancel()

    def truncate(self, characters: int) -> None:
        shielded(functools.partial(self._reply.truncate, characters))

    def sentences(self, *, first_clause: bool = False, language: str = "en") -> Iterator[Sentence]:
        return self._read(
            lambda reply: reply.sentences(first_clause=first_clause, language=language)
        )

    def partials(self) -> Iterator[Any]:
        return self._read(Reply.partials)

    def result(self) -> Result:
        return block(self._reply.result())

    @overload
    def events(
        self, *, partials: bool = True, deltas: Literal[False] = False
    ) -> Iterator[Event]: ...

    @overload
    def events(self, *, partials: bool = True, deltas: bool) -> Iterator[Event | ToolCallDelta]: ...

    def events(
        self, *, partials: bool = True, deltas: bool = False
    ) -> Iterator[Event | ToolCallDelta]:
        return self._read(lambda reply: reply.events(partials=partials, deltas=deltas))

    def __iter__(self) -> Iterator[str]:
        return self._read(aiter)

    def __enter__(self) -> Self:
        block(self._reply.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __repr__(self) -> str:
        return f"<BlockingReply {self.id}: call result(), or iterate it for text>"

    def _read(self, view: Callable[[Reply], AsyncIterator[T]]) -> Iterator[T]:
        return _Iterator(shielded(functools.partial(view, self._reply)), self.cancel)


class _Iterator(Generic[T]):
    """A plain iterator over one of the async API's.

    It runs on the caller's thread, because a second thread would be woken for every token.
    """

    def __init__(self, view: AsyncIterator[T], cancel: Callable[[], None]) -> None:
        self._view: Any = view
        self._cancel = cancel

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        step = None
        try:
            step = self._view.__anext__()
            item: T = block_here(step)
        except StopAsyncIteration:
            raise StopIteration from None
        except KeyboardInterrupt:
            self._cancel()
            if step is not None:
                step.close()  # It may not have begun, and Python would warn of that.
            raise
        return item


@_documented_as(Rows)
class BlockingRows(_Iterator[Row]):
    """`Rows` to iterate with `for`."""

    def __init__(self, view: Rows) -> None:
        super().__init__(view, view.cancel)

    def cancel(self) -> None:
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class _Blocking:
    """Wraps an object of the async API."""

    _inner: Any

    def __repr__(self) -> str:
        return repr(self._inner)


def _like(original: Callable[..., Any], method: T) -> T:
    """Give a method the name, documentation and signature of the async one."""
    for name in ("__name__", "__doc__"):
        setattr(method, name, getattr(original, name))
    setattr(method, "__wrapped__", original)  # noqa: B010
    return method


def _calling(
    original: Callable[Concatenate[Any, P], T], wrap: Callable[[T], U]
) -> Callable[Concatenate[Any, P], U]:
    def method(self: _Blocking, /, *args: P.args, **kwargs: P.kwargs) -> U:
        def call() -> U:
            return wrap(original(self._inner, *args, **kwargs))

        run = unshielded if any(map(_is_lazy, (*args, *kwargs.values()))) else shielded
        return run(functools.partial(as_blocking, call))

    return _like(original, method)


def _is_lazy(value: object) -> bool:
    """Whether reading it runs the caller's code, which may need its own thread, as SQLite does."""
    return isinstance(value, Iterable) and not isinstance(value, Sequence | Mapping | Set)


def _plain(original: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    return _calling(original, lambda result: result)


def _waiting(
    original: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    return _calling(original, block)


@_documented_as(Conversation)
class BlockingConversation(_Blocking):
    """A `Conversation` whose methods block."""

    def __init__(self, conversation: Conversation) -> None:
        self._inner: Conversation = conversation

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self._inner.messages

    @messages.setter
    def messages(self, messages: Sequence[Message]) -> None:
        shielded(functools.partial(setattr, self._inner, "messages", messages))

    @property
    def token_count(self) -> int:
        return self._inner.token_count

    def fork(self) -> Self:
        return type(self)(shielded(self._inner.fork))

    send = _calling(Conversation.send, BlockingReply)
    resume = _calling(Conversation.resume, BlockingReply)
    warm = _plain(Conversation.warm)
    rewind = _plain(Conversation.rewind)
    reset = _plain(Conversation.reset)
    compact = _waiting(Conversation.compact)
    save = _waiting(Conversation.save)


@_documented_as(Documents)
class BlockingDocuments(_Blocking):
    """`Documents` whose methods block."""

    def __init__(self, documents: Documents) -> None:
        self._inner: Documents = documents
        self.path = documents.path
        self.rebuilt = documents.rebuilt

    @property
    def names(self) -> list[str]:
        return self._inner.names

    @property
    def texts(self) -> dict[str, str]:
        return self._inner.texts

    @property
    def token_count(self) -> int:
        return self._inner.token_count

    @property
    def searched(self) -> bool:
        return self._inner.searched

    __contains__ = _plain(Documents.__contains__)
    add = _waiting(Documents.add)
    remove = _waiting(Documents.remove)
    sync = _waiting(Documents.sync)
    sync_folder = _waiting(Documents.sync_folder)
    save = _waiting(Documents.save)
    ask = _calling(Documents.ask, BlockingReply)
    conversation = _calling(Documents.conversation, BlockingConversation)


@_documented_as(Engine)
class BlockingEngine(_Blocking):
    """An `Engine` whose methods block. It loads the model at once, and threads may share it.

    Args:
        model: A GGUF file, a folder, or `repo[:quant][@revision]` on the Hugging Face Hub.
        config: Engine options, which the keywords override.
        on_progress: A plain function, called on the loading thread as each stage advances.
        **options: Engine options.

    Raises:
        InvalidRequestError: An option is unknown or out of range.
        ModelError: The model could not be found, converted or loaded.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        config: EngineConfig | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        self._inner: Engine = block(
            Engine.open(model, config=config, on_progress=on_progress, **options)
        )
        self.config = self._inner.config

    chat = _calling(Engine.chat, BlockingReply)
    complete = _calling(Engine.complete, BlockingReply)
    prefill = _calling(Engine.prefill, BlockingReply)
    conversation = _calling(Engine.conversation, BlockingConversation)
    load_conversation = _calling(
        Engine.load_conversation, lambda work: BlockingConversation(block(work))
    )
    documents = _calling(Engine.documents, lambda work: BlockingDocuments(block(work)))
    map = _calling(Engine.map, BlockingRows)
    score = _waiting(Engine.score)
    classify = _waiting(Engine.classify)
    embed = _waiting(Engine.embed)
    rerank = _waiting(Engine.rerank)
    tokenize = _waiting(Engine.tokenize)
    detokenize = _waiting(Engine.detokenize)
    reset = _waiting(Engine.reset)

    def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return block(self._inner.run(function, *arguments))

    @property
    def model(self) -> ModelInfo:
        return self._inner.model

    @property
    def reply_format(self) -> ReplyFormat:
        return self._inner.reply_format

    @property
    def tool_support(self) -> ToolSupport:
        return self._inner.tool_support

    def http_client(self) -> "httpx2.Client":
        """For `openai.OpenAI(http_client=...)`: the server's protocols, with no socket."""
        from llamakv.server.transport import blocking_client

        return blocking_client(self._inner)

    def stats(self) -> Stats:
        return self._inner.stats()

    @property
    def media(self) -> tuple[str, ...]:
        return self._inner.media

    def health(self) -> Health:
        return self._inner.health()

    def close(self) -> None:
        """Fail unfinished replies with `EngineClosedError`, and free the model."""
        block(self._inner.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
