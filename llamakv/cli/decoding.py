"""Turn bytes into the text that was meant, however an editor or a shell saved it."""

import codecs
import re

from llamakv.cli import streams
from llamakv.core.errors import InvalidRequestError

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Bells, backspaces and escapes are left out: logs and manual pages are full of them.
_NOT_TEXT = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_STRAY_BYTE = re.compile(r"[\udc80-\udcff]")
_NON_ASCII = re.compile(r"[^\x00-\x7f]")
_SAMPLE = 4096


def decode(data: bytes, source: str) -> str:
    """Text with plain newlines and no byte order mark. `source` names the input in messages."""
    if encoding := wide_encoding(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            raise _binary(source) from None
    else:
        text = data.decode("utf-8", "surrogateescape")
    text = text.lstrip("\ufeff").rstrip("\x1a")  # DOS tools end a file with Ctrl-Z.
    sample = text[:_SAMPLE]
    if "\0" in text or len(_NOT_TEXT.findall(sample)) > 1 + len(sample) // 50:
        raise _binary(source)
    if _STRAY_BYTE.search(text):
        streams.report(f"{source} is not valid UTF-8. Reading it as Windows-1252.")
        text = _as_windows_1252(text)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32, known by its mark, or by the zero in every other byte of Latin text."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:_SAMPLE:2], data[1:_SAMPLE:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 20:
            return encoding
    return None


def _as_windows_1252(text: str) -> str:
    """Mostly valid UTF-8, such as files joined together or cut short, keeps its valid part."""
    if 2 * len(_STRAY_BYTE.findall(text)) > len(_NON_ASCII.findall(text)):
        return _reread(text)
    return _STRAY_BYTE.sub(lambda found: _reread(found[0]), text)


def _reread(text: str) -> str:
    return text.encode("utf-8", "surrogateescape").decode("cp1252", "replace")


def _binary(source: str) -> InvalidRequestError:
    return InvalidRequestError(f"{source} is binary data, not text. Convert it to text first.")
