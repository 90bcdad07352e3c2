"""The ASGI app: its routes, and what happens around every request."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from llamakv.api.engine import Engine
from llamakv.core.errors import InvalidRequestError
from llamakv.core.salts import calling_key
from llamakv.protocol.failures import WireError
from llamakv.protocol.fields import MAX_BYTES
from llamakv.server.access import Access
from llamakv.server.exchange import Exchange
from llamakv.server.ignoring import HEADER, Ignoring
from llamakv.server.inference import Inference
from llamakv.server.long_chats import LongChats
from llamakv.server.metrics import Metrics
from llamakv.server.operations import Operations
from llamakv.server.paths import spellings
from llamakv.server.pool import ModelPool

Handler = Callable[[Exchange], Awaitable[None]]

_logger = logging.getLogger("llamakv")
_PUBLIC = ("/", "/health", "/version")
_MANAGING = ("/load_model", "/unload_model", "/reset")
_ELSEWHERE = "/{other:path}"
_CLIENT_LEFT = 499


def create_app(
    engine_or_pool: Engine | ModelPool,
    *,
    api_keys: Iterable[str] = (),
    lenient: bool = False,
    cors_origins: Iterable[str] = (),
    allowed_hosts: Iterable[str] = (),
    max_body_size: int = MAX_BYTES,
    max_stored_size: int = 64 << 20,
    strict: bool = False,
) -> Starlette:
    """An ASGI app for asyncio, to run or to mount.

    Args:
        engine_or_pool: What answers. The caller opens and closes it.
        api_keys: Keys that clients must send. Each has a cache of its own.
        lenient: Has no effect, since it is the default.
        cors_origins: The origins whose pages may call it.
        allowed_hosts: The public host names that a server with no keys answers to.
        max_body_size: The most bytes in a request's body.
        max_stored_size: The most bytes of stored responses, over all keys.
        strict: Whether to refuse unknown fields, hints, hosted tools and other models' names.

    Raises:
        InvalidRequestError: An argument is not valid.
    """
    if not isinstance(engine_or_pool, Engine | ModelPool):
        raise InvalidRequestError(
            f"create_app takes an Engine or a ModelPool, not a {type(engine_or_pool).__name__}."
        )
    pool = ModelPool.of(engine_or_pool) if isinstance(engine_or_pool, Engine) else engine_or_pool
    access = Access(api_keys, allowed_hosts, cors_origins, max_stored_size)
    ignoring = Ignoring(strict)
    any_name = pool.pinned is not None and not strict
    metrics = Metrics(pool)
    long_chats = LongChats()
    inference = Inference(pool, metrics, long_chats)
    operations = Operations(pool, metrics, long_chats, any_name=any_name)
    table: dict[str, tuple[str, Handler]] = {
        "/v1/chat/completions": ("POST", inference.chat),
        "/v1/completions": ("POST", inference.completion),
        "/infill": ("POST", inference.infill),
        "/v1/responses": ("POST", inference.response),
        "/v1/responses/input_tokens": ("POST", inference.input_tokens),
        "/v1/responses/{id}": ("GET, DELETE", inference.stored_response),
        "/v1/messages": ("POST", inference.message),
        "/v1/messages/count_tokens": ("POST", inference.count_tokens),
        "/v1/embeddings": ("POST", inference.embeddings),
        "/v1/rerank": ("POST", inference.rerank),
        "/v1/reranking": ("POST", inference.rerank),
        "/v2/rerank": ("POST", inference.rerank),
        "/score": ("POST", inference.score),
        "/classify": ("POST", inference.classify),
        "/tokenize": ("POST", inference.tokenize),
        "/detokenize": ("POST", inference.detokenize),
        "/v1/models": ("GET", operations.models),
        "/v1/models/{name:path}": ("GET", operations.model),
        "/load_model": ("POST", operations.load_model),
        "/unload_model": ("POST", operations.unload_model),
        "/reset": ("POST", operations.reset),
        "/cache": ("GET", operations.cache),
        "/metrics": ("GET", operations.prometheus),
        "/health": ("GET, HEAD", operations.health),
        "/version": ("GET", operations.version),
        "/": ("GET, HEAD", operations.page),
    }

    async def not_found(exchange: Exchange) -> None:
        path = exchange.request.scope["path"]
        raise WireError(404, f"There is no route {path!r:.100}. There are: {', '.join(table)}")

    endpoint = partial(
        _Endpoint,
        access=access,
        metrics=metrics,
        ignoring=ignoring,
        any_name=any_name,
        max_body_size=max_body_size,
    )
    routes = [
        Route(spelling, endpoint(path, methods, handler))
        for path, (methods, handler) in table.items()
        for spelling in spellings(path)
    ]
    routes.append(Route(_ELSEWHERE, endpoint(_ELSEWHERE, "", not_found)))
    cors = Middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after", HEADER],
    )
    return Starlette(routes=routes, middleware=[cors] if access.origins else [])


@dataclass(frozen=True, slots=True)
class _Endpoint:
    """One route as an ASGI app: access, the body, the handler, errors and metrics."""

    route: str
    methods: str
    handler: Handler
    access: Access
    metrics: Metrics
    ignoring: Ignoring
    any_name: bool
    """Whether the one model answers, whichever is asked for."""
    max_body_size: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        exchange = Exchange(request, send, self.ignoring)
        status = _CLIENT_LEFT
        try:
            if self.methods and request.method not in self.methods.split(", "):
                raise WireError(405, f"{self.route} takes {self.methods}.")
            if self.route not in _PUBLIC:
                exchange.caller = self.access.caller(request.headers)
                calling_key.set(exchange.caller.key_salt)
            await exchange.read(self.max_body_size)
            if self.any_name and self.route not in _MANAGING:
                exchange.body.take("model", str)
            with exchange.until_disconnect():
                await self.handler(exchange)
                status = exchange.status or status
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = WireError.of(error)
            if (status := failure.status) == 500:
                _logger.warning("%s failed: %r", self.route, error, exc_info=error)
            await exchange.fail(failure, **({"allow": self.methods} if status == 405 else {}))
        finally:
            self.metrics.requests.labels(self.route, status).inc()
            _logger.info("%s %s %d", exchange.id, self.route, status)
