"""Read text that is piped in: whole for `ask`, a line at a time for `chat`."""

import codecs
import sys
import threading
from collections.abc import Iterator

from llamakv.cli import streams
from llamakv.cli.decoding import decode
from llamakv.core.errors import InvalidRequestError

_SOURCE = "Standard input"
# More than any context holds. Without a limit, an endless producer would fill the memory.
_MOST_BYTES = 64 << 20
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_PATIENCE_SECONDS = 2
_WAITING = "Waiting for standard input. If nothing is coming, add < /dev/null to the command."


def read_all() -> str:
    """Everything up to the end of input.

    An idle pipe cannot be told from a slow producer. Giving up after a while would silently
    answer without the text, so this waits, and says so.
    """
    reminder = threading.Timer(_PATIENCE_SECONDS, streams.report, [_WAITING])
    reminder.daemon = True
    reminder.start()
    try:
        first = sys.stdin.buffer.read(1)
    finally:
        reminder.cancel()
    return _text(first + sys.stdin.buffer.read(_MOST_BYTES))


def read_lines() -> Iterator[str]:
    """Each line as soon as it arrives, so that a program can hold a conversation."""
    while line := sys.stdin.buffer.readline(_MOST_BYTES + 1):
        if line.startswith(_WIDE_MARKS):  # There a newline's byte can be half of a character.
            line += sys.stdin.buffer.read(_MOST_BYTES)
        yield from _text(line).removesuffix("\n").split("\n")


def _text(data: bytes) -> str:
    if len(data) > _MOST_BYTES:
        raise InvalidRequestError(
            f"{_SOURCE} is over {_MOST_BYTES >> 20} MiB, which fits no context. Send a part of it."
        )
    return decode(data, _SOURCE)
