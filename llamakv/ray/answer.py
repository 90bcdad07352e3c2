"""A response on its way from the gateway to the client, which can end in an error at any point."""

import json
import re

from starlette.requests import Request
from starlette.types import Message, Send

from llamakv.protocol.failures import WireError
from llamakv.server.exchange import json_response

_EVENT_NUMBER = re.compile(rb'"sequence_number": ?(\d+)')


class Answer:
    """Relays a replica's ASGI messages, and knows how far they have come."""

    def __init__(self, route: str, request: Request, send: Send) -> None:
        self.route = route
        self._request = request
        self._send = send
        self.started = False
        self._last_body = b""

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.started = True
            # Ray's proxy adds the same one.
            headers = [pair for pair in message["headers"] if pair[0].lower() != b"x-request-id"]
            message = {**message, "headers": headers}
        self._last_body = message.get("body") or self._last_body
        await self._send(message)

    async def fail(self, error: WireError) -> None:
        """End with an error in the route's protocol: as an event, if a stream has begun."""
        body = error.body(self.route, self._request.headers)
        if not self.started:
            response = json_response(body, error.status)
            await response(self._request.scope, self._request.receive, self.send)
            return
        if self.route == "/responses":
            number = max(map(int, _EVENT_NUMBER.findall(self._last_body)), default=-1) + 1
            body |= {**body["error"], "type": "error", "sequence_number": number}
        text = ("event: error\n" if "type" in body else "") + f"data: {json.dumps(body)}\n\n"
        await self.send({"type": "http.response.body", "body": text.encode()})
