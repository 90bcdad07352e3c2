"""Run a download or a conversion in a child process, and relay its progress.

In this process neither could be stopped: hf-xet, a stalled socket, a file lock and
`llama_model_quantize` all block without asking. A child also keeps the hub's warnings off our
stderr, and its parsing and its memory away from the program that is loading the model.

The child (`prepare.py`) writes an empty line once it has started, then one JSON list a line:
`progress`, then `done` or `error`. It cleans up and exits when its stdin has data or closes, so it
does not outlive this process.
"""

import contextlib
import json
import logging
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

from llamakv.core.errors import ModelError, Stage
from llamakv.core.progress import LoadMonitor
from llamakv.host.isolation import POLL_SECONDS, start_module

_logger = logging.getLogger("llamakv.models")
_CLEANUP_SECONDS = 2


def run_in_child(monitor: LoadMonitor, *job: str | bool | None) -> Path:
    """Do `job`, and return the checked GGUF that it produced."""
    try:
        child = start_module("llamakv.models.prepare", json.dumps(job))
    except OSError as error:
        raise ModelError(
            f"Cannot start {sys.executable!r} to fetch {monitor.model}: {error}. "
            "Fetch it with `llamakv pull`, or name a .gguf file.",
            "resolve",
        ) from error

    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    started = threading.Event()
    reader = threading.Thread(
        target=_read, args=(child.stdout, lines, started), name="llamakv-prepare", daemon=True
    )
    with child:
        reader.start()
        try:
            return _relay(child, lines, monitor)
        finally:
            _stop(child, gently=started.is_set())
            reader.join()


def _read(
    output: Iterable[bytes], lines: queue.SimpleQueue[bytes], started: threading.Event
) -> None:
    for line in output:
        started.set()
        lines.put(line)
    lines.put(b"")


def _relay(
    child: subprocess.Popen[bytes], lines: queue.SimpleQueue[bytes], monitor: LoadMonitor
) -> Path:
    stage: Stage = "resolve"
    last_words = "no output"
    while line := _next_line(lines, monitor):
        try:
            message = json.loads(line)
        except ValueError:
            message = None
        match message:
            case ["progress", reported, current, total]:
                stage = reported
                monitor.report(stage, current, total)
            case ["done", path]:
                return Path(path)
            case ["error", failed, text]:
                raise ModelError(text, failed)
            case _ if line.strip():
                last_words = line.decode(errors="replace").strip()
                _logger.debug("%s", last_words)
    raise ModelError(
        f"The process preparing {monitor.model} ended with status {child.wait()} ({last_words}). "
        "The `llamakv.models` logger has its output at DEBUG level.",
        stage,
    )


def _next_line(lines: queue.SimpleQueue[bytes], monitor: LoadMonitor) -> bytes:
    while True:
        monitor.check()
        with contextlib.suppress(queue.Empty):
            return lines.get(timeout=POLL_SECONDS)


def _stop(child: subprocess.Popen[bytes], *, gently: bool) -> None:
    """A child that is still importing is not listening yet, and has nothing to clean up."""
    assert child.stdin is not None
    try:
        if gently and child.poll() is None:
            # Closing is not enough when a fork of this process holds the pipe too.
            os.write(child.stdin.fileno(), b"\n")
            child.wait(_CLEANUP_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        pass
    finally:
        child.kill()
