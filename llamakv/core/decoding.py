"""Turn bytes into the text that was meant, however an editor or a shell saved it."""

import math
from collections.abc import Callable

from llamakv.core.errors import InvalidRequestError

# Among all encodings, Western text is often taken for Central European, or for Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def decode_text(data: bytes, source: str, warn: Callable[[str], object]) -> str:
    """Text with plain newlines and no byte order mark. `source` names the input in messages."""
    from charset_normalizer import from_bytes  # Slow to import.

    # A sample of one byte turns off its judging of looks, by which "5 €" is not UTF-8.
    match = from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise InvalidRequestError(
            f"{source} is binary data, or text in an encoding that cannot be told, such as UTF-16 "
            "with no byte order mark. Save it as UTF-8 text first."
        )
    if match.encoding == "cp1252":
        warn(f"{source} is not valid UTF-8. Reading it as Windows-1252.")
    text = text.rstrip("\x1a")  # DOS tools end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n")
