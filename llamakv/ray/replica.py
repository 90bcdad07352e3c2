"""One engine and its server, answering the gateway's calls."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from ray import serve
from starlette.types import Message

from llamakv.api.engine import Engine
from llamakv.core.config import EngineConfig
from llamakv.ray.call import REPLICA_HEADER, Forwarded
from llamakv.ray.cluster import stay_on_loopback
from llamakv.server import create_app


class Replica:
    """A Ray actor with one engine and its server."""

    async def __init__(  # type: ignore[misc]  # Ray awaits it.
        self, model: str, config: EngineConfig, server: dict[str, Any]
    ) -> None:
        stay_on_loopback()
        self._name = serve.get_replica_context().replica_id.unique_id.encode()
        self._engine = await Engine.open(model, config=config)
        self._app = create_app(self._engine, **server)

    async def stream(self, call: Forwarded) -> AsyncIterator[list[Message]]:
        """The app's ASGI messages. Those that are ready go together, since each trip costs."""
        incoming = asyncio.Queue[Message]()
        outgoing = asyncio.Queue[Message | None]()
        incoming.put_nowait({"type": "http.request", "body": call.body})

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (REPLICA_HEADER, self._name)]
            outgoing.put_nowait(message)

        task = asyncio.ensure_future(self._app(call.scope, incoming.get, send))
        task.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while not (task.done() and outgoing.empty()):
                ready = [await outgoing.get()]
                ready += [outgoing.get_nowait() for _ in range(outgoing.qsize())]
                yield [message for message in ready if message is not None]
            task.result()
        finally:
            task.cancel()

    async def answer(self, call: Forwarded) -> list[Message]:
        return [message async for messages in self.stream(call) for message in messages]

    async def record_routing_stats(self) -> dict[str, int]:
        """Ray hands these to the router."""
        return {"parallel": self._engine.stats().parallel}

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if not (health := self._engine.health()):
            raise RuntimeError(f"The engine is {health.state}: {health.error}")

    async def __del__(self) -> None:
        """Ray awaits this once the replica has drained. Closing flushes the cache."""
        if engine := getattr(self, "_engine", None):
            await engine.aclose()
