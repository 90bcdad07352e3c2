"""Write answers to stdout and everything else to stderr, safely for a terminal."""

import contextlib
import io
import os
import re
import sys
from pathlib import Path
from typing import TextIO

# Every escape sequence starts with one of these, so pieces can be made safe one at a time.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def prepare() -> None:
    """Make sure that all three streams exist, and that no character can fail to be written."""
    if sys.stdin is None:
        sys.stdin = Path(os.devnull).open()  # noqa: SIM115
    if sys.stdout is None:
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    if sys.stderr is None:
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        if sys.stdout.isatty():
            sys.stdout.reconfigure(errors="replace")
        else:  # The locale's encoding could lose characters that a file or a pipe can hold.
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, except for newlines and tabs."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


def write(text: str) -> None:
    """Send text to stdout now. A pipe or a file gets it unchanged."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def report(message: str) -> None:
    """One line on stderr, for an error or a warning."""
    from llamakv.core.audience import reworded  # It imports pydantic, which is slow.

    _say("llamakv: " + printable(" ".join(reworded(message, "terminal").splitlines())))


def note(line: str) -> None:
    """A line on stderr that is dim on a terminal."""
    dim = can_draw(sys.stderr) and not os.environ.get("NO_COLOR")
    if dim:
        from rich.console import Console
        from rich.text import Text

        Console(stderr=True).print(Text(printable(line), style="dim"), soft_wrap=True)
    else:
        _say(printable(line))


def can_draw(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def abandon_stdout() -> None:
    """Python flushes stdout at exit, and would print a second failure to write it."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _say(line: str) -> None:
    # Losing a remark is no reason to lose the answer.
    with contextlib.suppress(OSError):
        sys.stderr.write(line + "\n")
        sys.stderr.flush()
