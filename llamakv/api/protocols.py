"""The types to give an app's code, so that it runs on a local, a remote or a fake engine."""

from collections.abc import AsyncIterable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, Unpack

from llamakv.api.embedding import Embeddings, Ranking, Texts
from llamakv.api.reply import Reply
from llamakv.api.rows import Rows
from llamakv.core.embedding import InputType
from llamakv.core.options import RequestOptions
from llamakv.core.results import Parsed
from llamakv.core.scores import Score, Verdict
from llamakv.prompt.messages import Message


class ConversationProtocol(Protocol):
    """What `Conversation`, `RemoteConversation` and `testing.FakeConversation` all have."""

    @property
    def messages(self) -> list[dict[str, Any]]: ...

    @messages.setter
    def messages(self, messages: Sequence[Message]) -> None: ...

    def send(
        self, message: str | Message | Sequence[Message], **options: Unpack[RequestOptions[Parsed]]
    ) -> Reply[Parsed]: ...

    def resume(self, **options: Unpack[RequestOptions]) -> Reply: ...

    def warm(self, partial_text: str = "") -> None: ...

    def fork(self) -> Self: ...

    def rewind(self, turns: int = 1) -> None: ...

    def reset(self) -> None: ...


class EngineProtocol(Protocol):
    """What `Engine`, `RemoteEngine` and `testing.FakeEngine` all have."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *_: object) -> None: ...

    async def aclose(self) -> None: ...

    def chat(
        self, messages: str | Sequence[Message], **options: Unpack[RequestOptions[Parsed]]
    ) -> Reply[Parsed]: ...

    def complete(
        self,
        prompt: str | Iterable[int],
        *,
        suffix: str | None = None,
        **options: Unpack[RequestOptions[Parsed]],
    ) -> Reply[Parsed]: ...

    async def score(
        self,
        prompt: str | Sequence[int] | Sequence[Message],
        continuations: Iterable[str | Iterable[int]],
        *,
        add_bos: bool = True,
        parse_special: bool = True,
        **options: Unpack[RequestOptions],
    ) -> list[Score]: ...

    async def classify(
        self,
        prompt: str | Sequence[int] | Sequence[Message],
        labels: Iterable[str],
        **options: Unpack[RequestOptions],
    ) -> Verdict: ...

    def map(
        self,
        inputs: Iterable[str | Sequence[Message]] | AsyncIterable[str | Sequence[Message]],
        *,
        ordered: bool = True,
        labels: Iterable[str] | None = None,
        **options: Unpack[RequestOptions[Parsed]],
    ) -> Rows[Parsed]: ...

    def conversation(
        self, messages: Sequence[Message] = (), **options: Unpack[RequestOptions]
    ) -> ConversationProtocol: ...

    async def embed(
        self,
        texts: Texts,
        *,
        normalize: bool = True,
        truncate: bool | int | None = None,
        dimensions: int | None = None,
        input_type: InputType | None = None,
        timeout: float | None = None,
    ) -> Embeddings: ...

    async def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        truncate: bool | int | None = None,
        timeout: float | None = None,
    ) -> Ranking: ...

    async def tokenize(
        self,
        text: str | Sequence[Message],
        *,
        add_bos: bool = True,
        parse_special: bool = True,
        **options: Unpack[RequestOptions],
    ) -> list[int]: ...

    async def detokenize(
        self, tokens: Iterable[int], *, skip_special_tokens: bool = False
    ) -> str: ...


if TYPE_CHECKING:
    from llamakv.api.chat.conversation import Conversation
    from llamakv.api.engine import Engine
    from llamakv.api.remote.engine import RemoteConversation, RemoteEngine

    # mypy fails here if a class falls behind.
    _ENGINES: tuple[type[EngineProtocol], ...] = (Engine, RemoteEngine)
    _CONVERSATIONS: tuple[type[ConversationProtocol], ...] = (Conversation, RemoteConversation)
