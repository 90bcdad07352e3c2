"""The pieces of a server's tool calls, as deltas and whole calls. There is no I/O here."""

import json
from dataclasses import dataclass, field
from typing import Any

from llamakv.api.remote.chunks import CallDelta, Function
from llamakv.core.errors import RemoteError
from llamakv.core.events import ToolCall, ToolCallDelta
from llamakv.core.feed import Feed
from llamakv.output.calls import new_call_id
from llamakv.output.values import read_literal

_MOST_CALLS = 4096


@dataclass(slots=True)
class _Call:
    first: CallDelta
    """The piece that began it, with the server's own index and id."""
    id: str
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    sent: int | None = None
    """How many of the pieces the feed has. None until it has had a delta."""
    held: bool = False
    """Whether something came before it was whole. Then only the end of the stream ends it."""

    def arguments(self, *, if_blank: str = "") -> dict[str, Any] | None:
        """None unless the call is whole."""
        try:
            value = read_literal("".join(self.pieces) or if_blank)
        except ValueError:
            return None
        return value if self.name and isinstance(value, dict) else None


class Calls:
    """Adds one call at a time to a feed: its deltas, and then the call itself.

    A server may interleave its calls. Those behind an unfinished one wait for it.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._calls: list[_Call] = []
        self._ids: set[str] = set()
        self._current = 0

    def add(self, piece: CallDelta) -> None:
        """Some servers give no index, or 0 to every call, so a new id also begins a call."""
        function = piece.function or Function()
        alike = (c for c in reversed(self._calls) if piece.index in (None, c.first.index))
        call = next(alike, None)
        if call is None or (piece.id and piece.id != call.first.id and function.name):
            self.interrupt()
            call = self._begin(piece)
        call.name = call.name or function.name or ""
        given = function.arguments
        if text := json.dumps(given) if isinstance(given, dict) else given:
            call.pieces.append(text)
        self._send_delta()

    def interrupt(self) -> None:
        """Something else has begun, so the current call has ended if it is whole."""
        if self._current == len(self._calls):
            return
        call = self._calls[self._current]
        if call.held:
            return
        if (arguments := call.arguments()) is None:
            call.held = True
        else:
            self._send_call(arguments)

    def finish(self, *, cut: bool) -> list[str]:
        """Add the calls that are left. Returns the malformed ones as text, unless `cut`."""
        malformed = []
        while self._current < len(self._calls):
            call = self._calls[self._current]
            if (arguments := call.arguments(if_blank="" if cut else "{}")) is None:
                malformed.append(f"{call.name}({''.join(call.pieces)})")
                self._current += 1
            else:
                call.pieces = call.pieces or ["{}"]
                self._send_call(arguments)
        return [] if cut else malformed

    def _begin(self, piece: CallDelta) -> _Call:
        if len(self._calls) == _MOST_CALLS:
            raise RemoteError(f"The server has sent over {_MOST_CALLS:,} calls. Set max_tokens.")
        own = piece.id if piece.id and piece.id not in self._ids else new_call_id()
        self._ids.add(own)
        self._calls.append(_Call(piece, own))
        return self._calls[-1]

    def _send_delta(self) -> None:
        if self._current == len(self._calls):
            return
        call = self._calls[self._current]
        if call.name and call.sent != len(call.pieces):
            text = "".join(call.pieces[call.sent :])
            self._feed.add(ToolCallDelta(call.id, call.name, text, self._current))
            call.sent = len(call.pieces)

    def _send_call(self, arguments: dict[str, Any]) -> None:
        self._send_delta()
        call = self._calls[self._current]
        self._feed.add(ToolCall(call.id, call.name, arguments, self._current))
        self._current += 1
