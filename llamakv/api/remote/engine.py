"""`chat`, `complete` and conversations, on a server."""

import operator
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

import httpx2

from llamakv.api.chat.history import History, check_one_system, opening
from llamakv.api.chat.turn import Turn
from llamakv.api.engine import check_completion
from llamakv.api.remote.bodies import RemoteSettings, chat_body, completion_body
from llamakv.api.remote.client import Client, Server
from llamakv.api.reply import Reply
from llamakv.api.requests import layered
from llamakv.api.tool_loop.loop import Generation, ToolLoop
from llamakv.core.errors import InvalidRequestError
from llamakv.core.feed import Feed
from llamakv.core.options import RequestOptions, Settings, check_options
from llamakv.core.results import Parsed
from llamakv.core.waiting import result_of
from llamakv.prompt.messages import Entry, Message, has_system, normalize, snapshot


class RemoteEngine:
    """An engine on any OpenAI-compatible server. It connects when it is first asked.

    Its replies raise `RemoteError` if the server cannot be reached, refuses, or breaks off.

    Args:
        base_url: The server's address. `/v1` is added unless the path has a version.
        model: The name that the server knows the model by.
        api_key: Sent as a bearer token.
        connect_timeout: The seconds to wait for a connection.
        stall_timeout: The longest silence that is waited out. Reading a long prompt is one.
        retries: How often a request that has had no output is sent again.
        defaults: Request options for every request.
        extra_body: More fields for every request's body.

    Raises:
        InvalidRequestError: An argument is not valid.
    """

    def __init__(
        self,
        base_url: str,
        model: str | None = None,
        api_key: str | None = None,
        *,
        connect_timeout: float = 10,
        stall_timeout: float = 900,
        retries: int = 2,
        defaults: RequestOptions | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        if not (
            connect_timeout > 0 and stall_timeout > 0 and isinstance(retries, int) and retries >= 0
        ):
            raise InvalidRequestError("The timeouts must be positive, and retries 0 or more.")
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InvalidRequestError(
                "api_key has a character that no header can hold. Copy it again."
            )
        self._defaults = check_options(defaults or {})
        self._extra = {**({"model": model} if model else {}), **snapshot(extra_body or {})}
        self._settings({})
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self._client = Client(
            Server(_api_root(base_url), headers, connect_timeout, stall_timeout, retries)
        )
        weakref.finalize(self, self._client.close)

    async def aclose(self) -> None:
        """Fail unfinished replies with `EngineClosedError`."""
        self._client.close()
        await result_of(self._client.ended, shield=True)

    async def __aenter__(self) -> Self:
        self._check()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def chat(
        self, messages: str | Sequence[Message], **options: Unpack[RequestOptions[Parsed]]
    ) -> Reply[Parsed]:
        """Start a reply through the server's chat template.

        Args:
            messages: A user's text, or OpenAI-shaped messages.
            **options: Request options.

        Raises:
            InvalidRequestError: A message is not valid, or the protocol cannot carry an option.
            EngineClosedError: The engine is not open.
        """
        settings = self._settings(options)
        given = snapshot(messages)
        normalize(given, None)
        check_one_system(given, options)
        given = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if settings.system is not None and not has_system(given):
            given.insert(0, {"role": "system", "content": settings.system})

        def begin(added: list[Entry], own: Settings, feed: Feed) -> Generation:
            return self._chat([*given, *(entry.message for entry in added)], own, feed)

        return Reply(ToolLoop(settings, begin, self._check))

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
            InvalidRequestError: The prompt is messages, or the protocol cannot carry an option.
            EngineClosedError: The engine is not open.
        """
        given = check_completion(prompt, options)
        try:
            given = given if isinstance(given, str) else list(map(operator.index, given))
        except TypeError as error:
            raise InvalidRequestError(f"Token ids must be integers: {error}.") from None

        def begin(_: list[Entry], own: Settings, feed: Feed) -> Generation:
            body = completion_body(given, suffix, own) | self._extra
            return self._client.begin("/completions", body, own, feed)

        return Reply(
            ToolLoop(
                replace(self._settings(options), tools=(), tool_sources=()), begin, self._check
            )
        )

    def conversation(
        self, messages: Sequence[Message] = (), **options: Unpack[RequestOptions]
    ) -> "RemoteConversation":
        """A chat that keeps its own history.

        Args:
            messages: The history to start from.
            **options: Request options, for each of its turns.

        Raises:
            InvalidRequestError: A message or an option is not valid.
        """
        return RemoteConversation(self, *opening(messages, options, self._settings(options).system))

    def _check(self) -> None:
        self._client.check()

    def _settings(
        self, options: Mapping[str, Any], owner: Mapping[str, Any] | None = None
    ) -> Settings:
        layers = self._defaults, owner or {}, check_options(options)
        return RemoteSettings.of(layered(self._defaults, owner, layers[2]), *layers)

    def _chat(self, messages: list[dict[str, Any]], settings: Settings, feed: Feed) -> Generation:
        body = chat_body(messages, settings) | self._extra
        return self._client.begin("/chat/completions", body, settings, feed)


class RemoteConversation(History):
    """A chat on a server, made by `RemoteEngine.conversation`. Its KV is the server's business."""

    def __init__(
        self, engine: RemoteEngine, entries: Sequence[Entry], options: Mapping[str, Any]
    ) -> None:
        super().__init__(entries)
        self._engine = engine
        self._options = options

    def warm(self, partial_text: str = "") -> None:
        """Does nothing: the protocol has no way to ask for it.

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

    def _begin(self, turn: Turn, added: list[Entry], settings: Settings, feed: Feed) -> Generation:
        messages = [entry.message for entry in (*turn.asked, *turn.joined(added))]
        own = replace(settings, continue_final_message=turn.begun is not None and not added)
        return self._engine._chat(messages, own, feed)


def _api_root(base_url: str) -> httpx2.URL:
    """With `/v1`, unless the path has a version already."""
    try:
        url = httpx2.URL(base_url)
    except (httpx2.InvalidURL, TypeError):
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidRequestError("base_url must be an address such as 'http://localhost:8000'.")
    path = url.path.rstrip("/")
    versioned = any(part[:1] == "v" and part[1:2].isdigit() for part in path.split("/"))
    return url.copy_with(path=path if versioned else f"{path}/v1")
