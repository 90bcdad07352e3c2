"""Close the connections of clients that have gone silent, or have stopped reading."""

import asyncio
import contextlib
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from llamakv.server import exchange

IDLE_SECONDS = 75
"""Longer than clients keep an idle connection, so that none reuses one just as it is closed."""
# Left alone, the system takes megabytes for a reader that has stopped, and says nothing.
_MOST_UNSENT_BYTES = 1 << 16
_LOOKS = 8


class Connection(HttpToolsProtocol):
    """uvicorn's connection, which of itself times out only between two whole requests."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if (option := getattr(socket, "TCP_NOTSENT_LOWAT", None)) is not None:
            with contextlib.suppress(OSError):
                own = transport.get_extra_info("socket")
                own.setsockopt(socket.IPPROTO_TCP, option, _MOST_UNSENT_BYTES)
        self._progress: object = None
        self._silent_seconds = 0.0
        self._look()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def abort(self) -> None:
        """Close without waiting for the client. Its request is cancelled."""
        self.transport.abort()

    def _look(self) -> None:
        period = exchange.STALL_SECONDS / _LOOKS
        self._next_look = self.loop.call_later(period, self._look)
        unsent = self.transport.get_write_buffer_size()
        answering = self.cycle is not None and not self.cycle.response_complete
        if (answering and not unsent) or (self.cycle, unsent) != self._progress:
            self._progress = self.cycle, unsent
            self._silent_seconds = 0
            return
        self._silent_seconds += period
        is_idle = self.cycle is not None and not unsent
        if self._silent_seconds >= exchange.STALL_SECONDS + IDLE_SECONDS * is_idle:
            self.abort()
