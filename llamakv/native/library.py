"""Load llama.cpp once, and send its log to `logging`."""

import contextlib
import ctypes
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

from llama_cpp import llama_cpp as lib

__all__ = ["collect_errors", "expect_failure", "lib", "quick"]

_logger = logging.getLogger("llamakv.llama_cpp")
# ggml's own numbering, which differs from the table in llama_cpp's logger.
_LEVELS = {1: logging.DEBUG, 2: logging.INFO, 3: logging.WARNING, 4: logging.ERROR}


class _Line(threading.local):
    """llama.cpp logs a line in parts, and only the first part carries the level."""

    level = logging.INFO
    text = b""
    errors: list[str] | None = None
    excuses: tuple[Callable[[], bool], ...] = ()


_line = _Line()


def _on_log(level: int, text: bytes, _: object) -> None:
    _line.level = _LEVELS.get(level, _line.level)
    _line.text += text
    if not _line.text.endswith(b"\n"):
        return
    message, _line.text = _line.text.decode(errors="replace").strip(), b""
    if _line.level == logging.ERROR and _line.errors is not None:
        _line.errors.append(message)
    if message:
        expected = any(excuse() for excuse in _line.excuses)
        _logger.log(logging.DEBUG if expected else _line.level, "%s", message)


@contextlib.contextmanager
def collect_errors(*, quietly: bool = False) -> Iterator[list[str]]:
    """Gather the errors that this thread logs: llama.cpp reports a failure's cause nowhere else."""
    excuses = _line.excuses
    _line.errors, _line.excuses = [], (*excuses, lambda: quietly)
    try:
        yield _line.errors
    finally:
        _line.errors, _line.excuses = None, excuses


def expect_failure(when: Callable[[], bool]) -> None:
    """Log this thread's lines at DEBUG while `when()`: llama.cpp calls an interruption an error."""
    _line.excuses += (when,)


def quick(name: str, result: type | None, *arguments: type) -> Any:
    """A llama.cpp function that keeps the GIL, for calls that are too short to give it up.

    Beside a busy Python thread, taking the GIL back costs a whole switch interval (5 ms).
    """
    return ctypes.PYFUNCTYPE(result, *arguments)((name, lib._lib))


_log_callback = lib.llama_log_callback(_on_log)
lib.llama_log_set(_log_callback, ctypes.c_void_p())
lib.llama_backend_init()
