"""Run an app on uvicorn until a signal, and then drain it."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Iterator
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from llamakv.server.connections import IDLE_SECONDS, Connection
from llamakv.server.pool import ModelPool

_LAST_WORDS_SECONDS = 2
_POLL_SECONDS = 0.05


def bind(host: str, port: int) -> socket.socket:
    """A socket that does not listen yet, so that a port in use shows before a long load."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    # asyncio turns Nagle's delay off only if the socket names its protocol.
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    bound = socket.socket(family, kind, protocol)
    try:
        if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):  # On Windows this would share the port.
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError:
        bound.close()
        raise
    return bound


class Server(uvicorn.Server):
    """A uvicorn server that drains.

    After a signal, requests have `drain_seconds` to finish. The rest get an error. A
    second Ctrl-C cuts that short.
    """

    def __init__(
        self, app: ASGIApp, pool: ModelPool, drain_seconds: float, on_ready: Callable[[], None]
    ) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=Connection,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_keep_alive=IDLE_SECONDS,
            )
        )
        self._pool = pool
        self._drain_seconds = drain_seconds
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        state = self.server_state
        draining = asyncio.create_task(super().shutdown(sockets))
        await _until(lambda: draining.done() or self.force_exit, self._drain_seconds)
        await self._pool.aclose()
        await _until(lambda: not state.connections, _LAST_WORDS_SECONDS)
        # uvicorn would cancel what is left, and log a traceback for each.
        for connection in list(state.connections):
            cast(Connection, connection).abort()
        await _until(lambda: not state.tasks, _LAST_WORDS_SECONDS)
        self.force_exit = True
        await draining

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn raises the signal again at the end, which would make a clean stop a failure."""
        before = {n: signal.signal(n, self.handle_exit) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(_POLL_SECONDS)
