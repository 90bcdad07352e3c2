"""Turn bytes into the text that was meant, however an editor or a shell saved it."""

from llamakv.cli import streams
from llamakv.core.errors import InvalidRequestError

# Among all encodings, Western text is often taken for Central European, or for Chinese.
_OTHER_ENCODINGS = ["utf_16", "utf_32", "cp1252"]
# The share of odd characters that is still text. At the default, the line "5 €" is not.
_MOST_MESS = 1.0


def decode(data: bytes, source: str) -> str:
    """Text with plain newlines and no byte order mark. `source` names the input in messages."""
    try:  # No detector may see valid UTF-8: one text in a hundred would be taken for Windows-1252.
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = _detected(data, source)
    if "\0" in text:
        raise _not_text(source)
    text = text.rstrip("\x1a")  # DOS tools end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _detected(data: bytes, source: str) -> str:
    from charset_normalizer import from_bytes  # Slow to import, and seldom needed.

    match = from_bytes(data, threshold=_MOST_MESS, cp_isolation=_OTHER_ENCODINGS).best()
    if match is None:
        raise _not_text(source)
    if match.encoding == "cp1252":
        streams.report(f"{source} is not valid UTF-8. Reading it as Windows-1252.")
    return str(match)


def _not_text(source: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{source} is binary data, or text in an encoding that cannot be told. "
        "Save it as UTF-8 text first."
    )
