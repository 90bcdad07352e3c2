"""An engine's methods, on a server."""

import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import httpx2

from llamakv.api.embedding import Embeddings, Ranking, Texts, timed
from llamakv.api.remote import bodies, queries
from llamakv.api.remote.answer import Answer, ScoredAnswer
from llamakv.api.remote.bodies import RemoteSettings
from llamakv.api.remote.client import Client
from llamakv.api.remote.connection import Server
from llamakv.api.requests import layered
from llamakv.api.stateless import (
    Prompt,
    StatelessConversation,
    StatelessEngine,
    plain_ids,
    tokenizing_input,
)
from llamakv.api.tool_loop import servers
from llamakv.api.tool_loop.loop import Generation
from llamakv.api.tracing import Target, traced
from llamakv.core.embedding import InputType
from llamakv.core.errors import InvalidRequestError
from llamakv.core.feed import Feed
from llamakv.core.options import RequestOptions, Settings, check_options
from llamakv.core.waiting import result_of
from llamakv.prompt.messages import Message, snapshot
from llamakv.prompt.scored import ScoredInput


class RemoteEngine(StatelessEngine):
    """An engine on any OpenAI-compatible server. It connects when it is first asked.

    It raises `RemoteError` if the server cannot be reached, refuses, or breaks off. Some methods
    and options [need `llamakv serve`](remote.md#on-llamakv-serve).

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
        self._settings({})
        extra = {**({"model": model} if model else {}), **snapshot(extra_body or {})}
        headers = {"authorization": f"Bearer {key}"} if key else {}
        url = _api_root(base_url)
        self._target = Target(model, (url.host, url.port or {"http": 80, "https": 443}[url.scheme]))
        self._client = Client(Server(url, headers, connect_timeout, stall_timeout, retries), extra)
        weakref.finalize(self, self._client.close)

    async def aclose(self) -> None:
        """Fail unfinished replies with `EngineClosedError`."""
        self._client.close()
        await result_of(self._client.ended, shield=True)

    def conversation(
        self, messages: Sequence[Message] = (), **options: Unpack[RequestOptions]
    ) -> "RemoteConversation":
        """A chat that keeps its own history.

        Args:
            messages: The history to start from.
            **options: Request options, for each of its turns.

        Raises:
            InvalidRequestError: A message or an option is not valid.
            EngineClosedError: The engine has closed.
        """
        return RemoteConversation(self, *self._opening(messages, options))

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
            normalize: Whether each vector is scaled to length 1. False needs `llamakv serve`.
            truncate: As in `Engine.embed`, on `llamakv serve`. Default: the server's.
            dimensions: How many of each vector's first numbers to keep, for a Matryoshka model.
            input_type: As in `Engine.embed`, on `llamakv serve`.
            timeout: The most seconds for the call. Default: the engine's, or no limit.

        Raises:
            InvalidRequestError: An input or an argument is not valid here.
            ContextOverflowError: An input is too long.
            RequestTimeoutError: It did not end within its `timeout`.
            EngineClosedError: The engine has closed.
        """
        work = functools.partial(
            queries.embed, self._client, texts, normalize, truncate, dimensions, input_type
        )
        return await traced("embeddings", self._target, timed(work, timeout, self._defaults))

    async def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        truncate: bool | int | None = None,
        timeout: float | None = None,
    ) -> Ranking:
        """Score how well each text answers a query. The server's model must be a reranker.

        Args:
            query: What is searched for.
            texts: The candidates.
            truncate: As in `Engine.rerank`, on `llamakv serve`. Default: the server's.
            timeout: The most seconds for the call. Default: the engine's, or no limit.

        Raises:
            InvalidRequestError: An input is not text, or the model is no reranker.
            ContextOverflowError: A text is too long beside the query.
            RequestTimeoutError: It did not end within its `timeout`.
            EngineClosedError: The engine has closed.
        """
        work = functools.partial(queries.rerank, self._client, query, texts, truncate)
        return await traced("rerank", self._target, timed(work, timeout, self._defaults))

    async def tokenize(
        self,
        text: str | Sequence[Message],
        *,
        add_bos: bool = True,
        parse_special: bool = True,
        **options: Unpack[RequestOptions],
    ) -> list[int]:
        """The ids that `llamakv serve` would use for this text, or for these messages.

        Args:
            text: Text, or OpenAI-shaped messages.
            add_bos: Whether text gets the model's start token, if the model wants one.
            parse_special: Whether text that spells a special token becomes that token.
            **options: For messages, the request options that shape a prompt.

        Raises:
            InvalidRequestError: A message or an option is not valid, or the server is another.
            EngineClosedError: The engine has closed.
        """
        settings = self._settings(options)
        given = tokenizing_input(text, add_bos and parse_special, options, settings)
        if isinstance(given, str):
            body = {"text": given, "add_bos": add_bos, "parse_special": parse_special}
        else:
            body = dict(bodies.chat_post(given, await servers.with_tools(settings)).body)
        return await queries.tokenize(self._client, body)

    async def detokenize(self, tokens: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text that token ids spell, on `llamakv serve`.

        Args:
            tokens: The ids.
            skip_special_tokens: Whether control tokens are left out.

        Raises:
            InvalidRequestError: An id is outside the vocabulary, or the server is another.
            EngineClosedError: The engine has closed.
        """
        return await queries.detokenize(self._client, plain_ids(tokens), skip_special_tokens)

    def _check(self) -> None:
        self._client.check()

    def _settings(
        self, options: Mapping[str, Any], owner: Mapping[str, Any] | None = None
    ) -> Settings:
        layers = self._defaults, owner or {}, check_options(options)
        return RemoteSettings.of(layered(self._defaults, owner, layers[2]), *layers)

    def _for_rows(self, settings: Settings) -> Settings:
        assert isinstance(settings, RemoteSettings)
        return replace(settings, is_row=True)

    def _begin_chat(
        self, messages: list[dict[str, Any]], settings: Settings, feed: Feed
    ) -> Generation:
        post = bodies.chat_post(messages, settings)
        return self._client.begin(post, Answer(feed, settings, chat=True), settings, feed)

    def _begin_text(
        self, prompt: str | list[int], suffix: str | None, settings: Settings, feed: Feed
    ) -> Generation:
        post = bodies.completion_post(prompt, suffix, settings)
        return self._client.begin(post, Answer(feed, settings, chat=False), settings, feed)

    def _begin_scoring(
        self, prompt: Prompt, scored: ScoredInput, settings: Settings, feed: Feed
    ) -> Generation:
        post = bodies.scoring_post(prompt, scored, settings)
        answer = ScoredAnswer(feed, settings, classifies=scored.classifies)
        return self._client.begin(post, answer, settings, feed)


class RemoteConversation(StatelessConversation):
    """A chat on a server, made by `RemoteEngine.conversation`. Its KV is the server's business."""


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
