"""Run native code in a child process, where a crash does no harm.

The child runs a generator, and writes each value that it yields as a line of JSON. So the last
value says how far it had come when it died.
"""

import contextlib
import importlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

_logger = logging.getLogger("llamakv.models")

POLL_SECONDS = 0.05
_IN_CHILD = "_LLAMAKV_ISOLATED"
_VARIABLES = {
    _IN_CHILD: "1",
    "GGML_NO_BACKTRACE": "1",  # Or ggml would start a debugger.
    "OMP_WAIT_POLICY": "PASSIVE",  # On a busy host, threads that spin take many times as long.
    "PYTHONFAULTHANDLER": "",
}
_BEGUN, _REPORT = "llamakv has begun", "llamakv reports "
_RAISED = 64
# SIGKILL, SIGTERM, SIGINT and SIGHUP come from outside, such as when memory runs out.
_NO_VERDICT = (_RAISED, -9, -15, -2, -1)
_WINDOWS_ILLEGAL_INSTRUCTION = 0xC000001D


@dataclass(frozen=True, slots=True)
class Ending:
    """With neither `finished` nor `crash`, the child did not start, raised, or was killed."""

    reports: list[Any] = field(default_factory=list)
    finished: bool = False
    crash: str | None = None
    """Its last words, or else the signal."""


def is_isolated() -> bool:
    """Whether this process is such a child."""
    return _IN_CHILD in os.environ


def start_module(
    module: str, *arguments: str, variables: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Run one of our modules as a program, with all its output on one pipe."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **(variables or {})},
        # What Ctrl-C means is for the program to decide.
        start_new_session=True,
    )


def run_isolated(
    generator: str, arguments: object, variables: Mapping[str, str], check: Callable[[], None]
) -> Ending:
    """Run `generator`, a `module:function`, on `arguments`. `check` may raise, to end the child."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return Ending()
    try:
        child = start_module(
            __name__, generator, json.dumps(arguments), variables={**_VARIABLES, **variables}
        )
    except OSError as error:
        _logger.info("Nothing is tried in another process: %s", error)
        return Ending()
    _, begun, output = _wait(child, check).partition(_BEGUN)
    reports, last_words = [], ""
    for line in output.splitlines():
        if line.startswith(_REPORT):
            reports.append(json.loads(line.removeprefix(_REPORT)))
            last_words = ""
        else:
            last_words += f" {line}"
    if not begun or child.returncode in _NO_VERDICT:
        _logger.debug("%s ended with status %d:%s", generator, child.returncode, last_words)
        return Ending(reports)
    if child.returncode == 0:
        return Ending(reports, finished=True)
    return Ending(reports, crash=_describe(child.returncode, last_words))


def _wait(child: subprocess.Popen[bytes], check: Callable[[], None]) -> str:
    with child:
        try:
            while True:
                check()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return child.communicate(timeout=POLL_SECONDS)[0].decode(errors="replace")
        finally:
            child.kill()


def _describe(status: int, last_words: str) -> str:
    if status in (-signal.SIGILL, _WINDOWS_ILLEGAL_INSTRUCTION):
        return "SIGILL"
    without_folders = re.sub(r"\S*[/\\](?=\S+:\d+)", "", last_words)
    if said := " ".join(without_folders.split())[:300]:
        return said
    with contextlib.suppress(ValueError):
        return signal.Signals(-status).name
    return f"status {status}"


def _main(generator: str, arguments: str) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    logging.getLogger().addHandler(logging.NullHandler())  # A warning is nobody's last words.
    print(_BEGUN, flush=True)  # Before the import, which may be what crashes.
    try:
        module, _, name = generator.partition(":")
        for report in getattr(importlib.import_module(module), name)(json.loads(arguments)):
            print(f"\n{_REPORT}{json.dumps(report)}", flush=True)
    except Exception as error:  # The parent will meet it too, and say more.
        print(ascii(error), flush=True)
        os._exit(_RAISED)
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
