"""Ask a request's MCP servers for their tools, before its first round."""

import concurrent.futures
import time
from collections.abc import Callable

from llamakv.api.tool_loop.caller import Caller
from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import Settings, with_listed_tools
from llamakv.core.waiting import in_thread

_POLL_SECONDS = 0.02


def check_loop(caller: Caller) -> None:
    if not caller.has_loop:
        raise InvalidRequestError(
            "An MCP session works only on the event loop that opened it. Call the async Engine "
            "from that loop."
        )


def listed(settings: Settings, caller: Caller, wanted: Callable[[], bool]) -> Settings:
    """With the tools that the servers have now, unless it is no longer `wanted`. It blocks."""
    deadline = time.monotonic() + settings.tool_timeout
    listings = [caller.start(server.refresh) for server in settings.mcp_servers]
    try:
        while concurrent.futures.wait(listings, _POLL_SECONDS).not_done:
            if not wanted():
                return settings
            if time.monotonic() > deadline or any(listing.cancelled() for listing in listings):
                raise _unlisted(f"no answer in {settings.tool_timeout:g} seconds")
        for listing in listings:
            if (error := listing.exception()) is not None:
                raise _unlisted(f"{type(error).__name__}: {error!s:.300}") from error
    finally:
        for listing in listings:
            listing.cancel()
    return with_listed_tools(settings)


async def with_tools(settings: Settings) -> Settings:
    """`listed`, for a coroutine."""
    if not settings.mcp_servers:
        return settings
    check_loop(caller := Caller())
    return await in_thread(lambda: listed(settings, caller, lambda: True))


def _unlisted(cause: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"An MCP server did not list its tools ({cause}). Check that it runs, and that its session "
        "is open and initialized."
    )
