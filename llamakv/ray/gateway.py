"""The ASGI app in front of the replicas. It reads each body, so that the router can see prompts."""

import json
import re
from typing import Any

from cachetools import LRUCache
from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from llamakv.protocol.failures import WireError
from llamakv.protocol.fields import MAX_BYTES
from llamakv.protocol.responses_input import is_reference
from llamakv.protocol.stored import response_of
from llamakv.ray.answer import Answer
from llamakv.ray.broadcast import BROADCAST, ask_all
from llamakv.ray.call import REPLICA_HEADER, Forwarded
from llamakv.ray.prefixes import prefix_keys
from llamakv.server.access import Access
from llamakv.server.exchange import read_body
from llamakv.server.paths import unversioned

_MOST_REMEMBERED = 100_000
_GENERATING = ("/chat/completions", "/completions", "/infill", "/responses", "/messages")
_WITH_PROMPT = (*_GENERATING, "/responses/input_tokens")
_SCOPE = ("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "root_path",
          "query_string", "headers", "client", "server")  # fmt: skip
_RESPONSE_ID = re.compile(rb'"id": ?"(resp_\w+)"')


class Gateway:
    """The ASGI app that forwards each request to a replica."""

    def __init__(self, replicas: DeploymentHandle[Any], access: Access) -> None:
        self._replicas = replicas
        self._access = access
        self._stream: Any = replicas.options(method_name="stream", stream=True)
        self._homes = LRUCache[str | bytes, str](_MOST_REMEMBERED)
        """Which replica stores each response, and which last answered each API key."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        route = unversioned(scope["path"].removeprefix(scope.get("root_path", "")))
        answer = Answer(route, request, send)
        try:
            caller = str(self._access.caller(request.headers).key_salt).encode()
            known = True
        except WireError:  # A replica refuses it. Its prompt must not crowd the router's memory.
            caller, known = b"", False
        try:
            call = self._call(
                scope, route, caller, await read_body(request, MAX_BYTES) if known else b""
            )
            if route in BROADCAST:
                for message in await ask_all(self._replicas, call, route):
                    await answer.send(message)
            else:
                await self._relay(call, caller, answer)
        except WireError as error:
            await answer.fail(error)
        except ClientDisconnect:
            return

    def _call(self, scope: Scope, route: str, caller: bytes, body: bytes) -> Forwarded:
        keys: list[bytes] = []
        home: str | bytes = route.removeprefix("/responses/").partition("/")[0]
        if route == "/cache":
            home = caller
        elif route in _WITH_PROMPT:
            try:
                fields = json.loads(body.decode(errors="replace"))
                home = _stored_response(fields)
                keys = [] if home else prefix_keys(fields, caller)
            except (ValueError, AttributeError, RecursionError):
                pass  # Any replica can say what is wrong with it.
        plain = {name: scope[name] for name in _SCOPE if name in scope}
        return Forwarded(plain, body, keys, self._homes.get(home))

    async def _relay(self, call: Forwarded, caller: bytes, answer: Answer) -> None:
        """Ray's proxy cancels this when the client leaves."""
        # Only once more, in case it is this request that kills replicas.
        for _ in range(2):
            stream = self._stream.remote(call)
            replica = None
            try:
                async for messages in stream:
                    for message in messages:
                        if message.get("status") == 200 and answer.route in _GENERATING:
                            replica = dict(message["headers"])[REPLICA_HEADER].decode()
                            self._homes[caller] = replica
                        elif replica and (found := _RESPONSE_ID.search(message.get("body", b""))):
                            self._homes[found[1].decode()] = replica
                            replica = None
                        await answer.send(message)
                return
            except RayActorError:
                if answer.started:
                    break
            except BaseException:
                stream.cancel()
                raise
        raise WireError(503, "The replica died while it was answering. Send the request again.")


def _stored_response(fields: dict[str, Any]) -> str:
    """The id of a response that the request needs, and that only one replica has."""
    items = fields.get("input")
    named = (
        item.get("id") for item in (items if isinstance(items, list) else ()) if is_reference(item)
    )
    referred = next((response_of(str(name)) for name in named), "")
    return str(fields.get("previous_response_id") or referred)
