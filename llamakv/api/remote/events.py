"""The events of a server's response, read by httpx2."""

from collections.abc import AsyncGenerator

import httpx2

from llamakv.core.errors import RemoteError

MOST_BYTES = 64 << 20
"""In one event, or in a body that is not streamed."""


async def read_events(response: httpx2.Response) -> AsyncGenerator[bytes, None]:
    """The data of each event. A body that has no event, such as plain JSON, is given whole."""
    start = bytearray()
    has_events = False

    async def body() -> AsyncGenerator[bytes, None]:
        async for data in response.aiter_bytes():
            if not has_events:
                start.extend(data)
                if len(start) > MOST_BYTES:
                    raise _too_large()
            yield data
        yield b"\n\n"  # Not every server ends its last event.

    # Nor does every server label its stream, which httpx2 insists on.
    content = body()
    headers = {"content-type": "text/event-stream; charset=utf-8-sig"}
    labelled = httpx2.Response(200, headers=headers, content=content, request=response.request)
    try:
        async for event in httpx2.EventSource(labelled, MOST_BYTES):
            if data := event.data.strip():
                has_events = True
                yield data.encode()
    except httpx2.SSEError as error:
        raise _too_large() from error
    finally:
        await content.aclose()
    if not has_events and (whole := _without_comments(start)):
        # Older llama-servers refuse a request with a field of their own.
        refusal = whole.removeprefix(b"error:")
        yield whole if refusal == whole else b'{"error": %s}' % refusal


def _without_comments(body: bytearray) -> bytes:
    return b"".join(line for line in body.splitlines() if not line.startswith(b":")).strip()


def _too_large() -> RemoteError:
    return RemoteError(f"The server sent an event of over {MOST_BYTES >> 20} MiB. Check its log.")
