"""The routes that show and manage the server."""

import asyncio
import base64
import contextlib
import functools
import hashlib
import re
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import HTMLResponse, Response

from llamakv.api.engine import port_of
from llamakv.core.audience import reworded
from llamakv.core.progress import Progress
from llamakv.protocol.failures import WireError
from llamakv.protocol.job import Json, data
from llamakv.server.exchange import Exchange
from llamakv.server.long_chats import LongChats
from llamakv.server.metrics import Metrics
from llamakv.server.picture import picture
from llamakv.server.pool import ModelPool, Served


@dataclass(frozen=True, slots=True)
class Operations:
    """The handlers of the routes that show and manage the server."""

    pool: ModelPool
    metrics: Metrics
    long_chats: LongChats
    any_name: bool
    started: int = field(default_factory=lambda: int(time.time()))

    async def page(self, exchange: Exchange) -> None:
        html, policy = _page()
        await exchange.respond(HTMLResponse(html, headers={"content-security-policy": policy}))

    async def health(self, exchange: Exchange) -> None:
        for name, engine in self.pool.engines().items():
            if not (health := engine.health()):
                cause = repr(health.error) if health.error else f"The engine is {health.state}."
                cause = reworded(cause, "http")
                await exchange.json({"status": health.state, "model": name, "error": cause}, 503)
                return
        await exchange.json({"status": "ok"})

    async def version(self, exchange: Exchange) -> None:
        await exchange.json({"version": version("llamakv")})

    async def prometheus(self, exchange: Exchange) -> None:
        await exchange.respond(Response(self.metrics.render(), media_type=CONTENT_TYPE_LATEST))

    async def models(self, exchange: Exchange) -> None:
        models = [self._describe(served) for served in self.pool.served.values()]
        ends = {"first_id": models[0]["id"], "last_id": models[-1]["id"], "has_more": False}
        await exchange.json({"object": "list", "data": models, **ends})

    async def model(self, exchange: Exchange) -> None:
        name = None if self.any_name else exchange.request.path_params["name"]
        await exchange.json(self._describe(self.pool.find(name)))

    async def cache(self, exchange: Exchange) -> None:
        """Looking neither loads a model nor keeps one loaded."""
        served = self.pool.find(exchange.request.query_params.get("model"))
        if served.engine is None:
            raise WireError(409, f"{served.name} is not loaded. Its first request will load it.")
        await exchange.json(await picture(served.engine, exchange.caller.salt()))

    async def reset(self, exchange: Exchange) -> None:
        """With a key, it can reach only that key's cache."""
        name = exchange.body.take("model", str)
        requested = exchange.body.take("cache_salt", str)
        salts = [exchange.caller.salt(requested), *(() if requested else exchange.caller.salts)]
        exchange.refuse_unknown()
        models = list(self.pool.served.values())
        loaded = [served for served in models if served.engine is not None]
        if not loaded and salts != [None]:  # Any engine erases a salt from all models' stores.
            loaded = models[:1]
        for served in [self.pool.find(name)] if name or self.pool.pinned else loaded:
            async with self.pool.use(served) as engine:
                for salt in salts:
                    self.long_chats.forget(engine, ... if salt is None else salt)
                    await engine.reset(cache_salt=... if salt is None else salt)
        await exchange.json({"status": "ok"})

    async def load_model(self, exchange: Exchange) -> None:
        served = self.pool.find(exchange.body.take("model", str))
        exchange.refuse_unknown()
        await exchange.stream(
            self._loading_events(served),
            lambda error: data({"status": "error", "model": served.name, "message": str(error)}),
        )

    async def _loading_events(self, served: Served) -> AsyncGenerator[str, None]:
        head = {"model": served.name}
        cached = served.engine is not None
        loop = asyncio.get_running_loop()
        changed = asyncio.Event()
        latest: dict[str, Progress] = {}  # A slow reader skips reports, but no stage.

        def listen(progress: Progress) -> None:
            latest[progress.stage] = progress
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(changed.set)

        async def load() -> None:
            async with self.pool.use(served):
                pass

        served.listeners.append(listen)
        loading = asyncio.create_task(load())
        loading.add_done_callback(lambda _: changed.set())
        try:
            while latest or not loading.done():
                await changed.wait()
                changed.clear()
                for stage in list(latest):
                    progress = latest.pop(stage)
                    counts = {"current": progress.current, "total": progress.total}
                    event = {"status": "loading", **head, "stage": stage, "progress": counts}
                    yield data(event)
            loading.result()
        finally:
            served.listeners.remove(listen)
            loading.cancel()
        yield data({"status": "ready", **head, "cached": cached})

    async def unload_model(self, exchange: Exchange) -> None:
        served = self.pool.find(exchange.body.take("model", str))
        exchange.refuse_unknown()
        if served is self.pool.pinned:
            raise WireError(409, f"{served.name} is this server's only model, so it stays loaded.")
        if not await self.pool.unload(served):
            raise WireError(409, f"{served.name} is answering a request. Try again later.")
        await exchange.json({"status": "unloaded", "model": served.name})

    def _describe(self, served: Served) -> Json:
        """OpenAI's fields, then Anthropic's, then others'. Only a loaded model has a context."""
        context = (
            port_of(served.engine).facts.limit if served.engine and served.engine.health() else None
        )
        return {
            "id": served.name,
            "object": "model",
            "created": self.started,
            "owned_by": "llamakv",
            "type": "model",
            "display_name": served.name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.started)),
            "lifecycle": "active",
            "max_input_tokens": context,
            "context_length": context,  # As OpenRouter names it,
            "max_model_len": context,  # and vLLM.
            "loaded": served.engine is not None,
        }


@functools.cache
def _page() -> tuple[str, str]:
    """The page, with a policy under which only its own script and style can run."""
    html = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; "
    for tag in ("script", "style"):
        blocks = re.findall(rf"<{tag}[^>]*>(.*?)</{tag}>", html, re.DOTALL)
        digests = (base64.b64encode(hashlib.sha256(b.encode()).digest()).decode() for b in blocks)
        policy += f"{tag}-src " + " ".join(f"'sha256-{digest}'" for digest in digests) + "; "
    policy += "form-action 'none'; frame-ancestors 'none'"
    return html, policy
