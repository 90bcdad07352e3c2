"""Load llama.cpp once, and send its log to `logging`."""

import contextlib
import ctypes
import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from llamakv.host.cores import keeping_affinity

# Under OMP_PROC_BIND or OMP_PLACES, OpenMP binds the thread that loads it to one core. That thread
# would then count one core, and so would every thread and child process that it starts.
with keeping_affinity():
    from llama_cpp import __version__ as bindings_version
    from llama_cpp import llama_cpp as lib

__all__ = ["bindings_version", "lib"]

_logger = logging.getLogger("llamakv.llama_cpp")
# ggml's own numbering, which differs from the table in llama_cpp's logger.
_LEVELS = {1: logging.DEBUG, 2: logging.INFO, 3: logging.WARNING, 4: logging.ERROR}
_INTENDED = "model default pooling_type is"
"""llama.cpp warns of this whenever llamakv does the pooling itself."""


class _Line(threading.local):
    """llama.cpp logs a line in parts, and only the first part carries the level."""

    level = logging.INFO
    text = b""
    errors: list[str] | None = None
    lines: list[str] | None = None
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
    if _line.lines is not None:
        _line.lines.append(message)
    if message:
        expected = _INTENDED in message or any(excuse() for excuse in _line.excuses)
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


@contextlib.contextmanager
def collect_lines() -> Iterator[list[str]]:
    """Gather all that this thread logs, for what llama.cpp decides and has no function to tell."""
    _line.lines = []
    try:
        yield _line.lines
    finally:
        _line.lines = None


def expect_failure(when: Callable[[], bool]) -> None:
    """Log this thread's lines at DEBUG while `when()`: llama.cpp calls an interruption an error."""
    _line.excuses += (when,)


def quick(name: str, result: type | None, *arguments: type) -> Any:
    """A llama.cpp function that keeps the GIL, for calls that are too short to give it up.

    Beside a busy Python thread, taking the GIL back costs a whole switch interval (5 ms).
    """
    return ctypes.PYFUNCTYPE(result, *arguments)((name, _owner(name)))


def ggml_function(name: str, result: Any, *arguments: Any) -> Any:
    """Declare a ggml function without touching llama_cpp's own declarations."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, _owner(name)))


def extension(names: Sequence[str], result: Any, *arguments: Any) -> Any | None:
    """A function of llama-ext.h. That is C++, so its name depends on the compiler."""
    name = next((name for name in names if hasattr(lib._lib, name)), None)
    return None if name is None else ctypes.CFUNCTYPE(result, *arguments)((name, lib._lib))


def ggml_address(name: bytes) -> int | None:
    """The address of a function in the ggml that llama_cpp loaded, or None if it has none."""
    function = getattr(_owner(name.decode()), name.decode(), None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


def build_folder() -> Path:
    return Path(lib._base_path)


def _owner(name: str) -> ctypes.CDLL:
    return next((library for library in _libraries() if hasattr(library, name)), lib._lib)


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    """Windows finds a function only in the library that defines it, not in those that use it."""
    if sys.platform != "win32":
        return [lib._lib]
    names = [f"{lead}ggml{end}.dll" for lead in ("", "lib") for end in ("", "-base", "-cpu")]
    paths = (build_folder() / name for name in names)
    return [lib._lib, *(ctypes.CDLL(str(path)) for path in paths if path.exists())]


_log_callback = lib.llama_log_callback(_on_log)
lib.llama_log_set(_log_callback, ctypes.c_void_p())
with keeping_affinity():  # A portable build loads its CPU backend here.
    lib.llama_backend_init()
