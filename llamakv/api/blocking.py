"""The same engine for code with no event loop, and for notebooks."""

import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, TypeVarTuple, Unpack

from llamakv.api.engine import Engine
from llamakv.api.reply import Reply
from llamakv.api.waiting import block
from llamakv.config import EngineConfig, EngineOptions
from llamakv.events import Event
from llamakv.progress import Progress
from llamakv.results import Result
from llamakv.stats import Health, Stats

P = ParamSpec("P")
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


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

    def result(self) -> Result:
        return block(self._reply.result())

    def events(self) -> Iterator[Event]:
        return _Iterator(self._reply.events())

    def __iter__(self) -> Iterator[str]:
        return _Iterator(aiter(self._reply))

    def __enter__(self) -> Self:
        block(self._reply.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __repr__(self) -> str:
        return f"<BlockingReply {self.id}: call result(), or iterate it for text>"


class _Iterator(Generic[T]):
    def __init__(self, view: AsyncIterator[T]) -> None:
        self._view: Any = view

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            item: T = block(self._view.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None
        return item


def _like(original: Callable[..., Any], method: T) -> T:
    """Give a method the name, documentation and signature of `Engine`'s."""
    for name in ("__name__", "__doc__"):
        setattr(method, name, getattr(original, name))
    setattr(method, "__wrapped__", original)  # noqa: B010
    return method


def _replying(
    original: Callable[Concatenate[Engine, P], Reply],
) -> Callable[Concatenate["BlockingEngine", P], BlockingReply]:
    def method(self: "BlockingEngine", /, *args: P.args, **kwargs: P.kwargs) -> BlockingReply:
        return BlockingReply(original(self._engine, *args, **kwargs))

    return _like(original, method)


def _waiting(
    original: Callable[Concatenate[Engine, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["BlockingEngine", P], T]:
    def method(self: "BlockingEngine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return block(original(self._engine, *args, **kwargs))

    return _like(original, method)


class BlockingEngine:
    """An `Engine` whose methods block. It loads the model at once, and threads may share it."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        config: EngineConfig | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        self._engine = block(Engine.open(model, config=config, on_progress=on_progress, **options))
        self.config = self._engine.config

    chat = _replying(Engine.chat)
    complete = _replying(Engine.complete)
    prefill = _replying(Engine.prefill)
    tokenize = _waiting(Engine.tokenize)
    detokenize = _waiting(Engine.detokenize)
    reset = _waiting(Engine.reset)

    def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return block(self._engine.run(function, *arguments))

    def stats(self) -> Stats:
        return self._engine.stats()

    def health(self) -> Health:
        return self._engine.health()

    def close(self) -> None:
        block(self._engine.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
