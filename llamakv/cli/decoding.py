"""Decode the command line's input, with any warning on stderr."""

from llamakv.cli import streams
from llamakv.core.decoding import decode_text


def decode(data: bytes, source: str) -> str:
    """Text with plain newlines and no byte order mark. `source` names the input in messages."""
    return decode_text(data, source, streams.report)
