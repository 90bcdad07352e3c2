"""Read bytes as a remote engine reads a server's response."""

import asyncio

import httpx2

from llamakv.api.remote.events import read_events


def events_in(data, size):
    """The events of a body that arrives `size` bytes at a time."""

    async def pieces():
        for at in range(0, len(data), size):
            yield data[at : at + size]

    async def read():
        request = httpx2.Request("POST", "http://127.0.0.1/")
        response = httpx2.Response(200, content=pieces(), request=request)
        return [event async for event in read_events(response)]

    return asyncio.run(read())
