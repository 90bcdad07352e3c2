"""Find out which parts of this build crash on this CPU, on a tiny stand-in for the model."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from llamakv.core.progress import LoadMonitor
from llamakv.host.notes import Note
from llamakv.models.trial.crash import Crash
from llamakv.models.trial.machine import machine_identity, rehearse
from llamakv.models.trial.stand_in import StandIn
from llamakv.native.code_path import CodePath

_found: dict[str, Any] = {}
"""Every engine asks, so a process keeps the answers whatever becomes of the notes."""


def probe(
    stand_in: StandIn, code_paths: Sequence[CodePath], monitor: LoadMonitor
) -> list[Crash] | None:
    """The crashes among `code_paths`, or None if no child process could tell."""
    note = Note("probed", machine_identity(), stand_in, code_paths)
    found = _found.get(note.name, note.read())
    if found is None:
        try:
            crashes = _run(stand_in, code_paths, monitor)
        except OSError:
            return None
        if crashes is None:
            return None
        note.write(found := [crash.to_json() for crash in crashes])
    _found[note.name] = found
    return [Crash.from_json(fields) for fields in found]


def _run(
    stand_in: StandIn, untried: Sequence[CodePath], monitor: LoadMonitor
) -> list[Crash] | None:
    """One child tries them all. After a crash, another takes the rest."""
    crashes = []
    with stand_in.written() as path:
        while untried:
            arguments = {
                "model": str(path),
                "code_paths": [astuple(code_path) for code_path in untried],
                "options": {"n_threads": 2},
            }
            ending = rehearse("run_model", arguments, monitor)
            if ending.finished:
                break
            if ending.crash is None:
                return None
            index, stage = (ending.reports or [[0, "starting"]])[-1]
            crashes.append(Crash(untried[index], stage, ending.crash))
            untried = untried[index + 1 :]
    return crashes
