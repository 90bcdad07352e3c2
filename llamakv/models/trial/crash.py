"""A crash of one code path, and what to tell the user about it."""

import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

from llamakv.native import advice, devices
from llamakv.native.code_path import CodePath


@dataclass(frozen=True, slots=True)
class Crash:
    code_path: CodePath
    stage: str
    """As `rehearsal.py` names it."""
    cause: str

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Crash":
        return cls(CodePath(*fields[0]), *fields[1:])

    def to_json(self) -> tuple[Any, ...]:
        return astuple(self)

    def __str__(self) -> str:
        where = " in embeddings" if self.stage == "embeddings" else ""
        return f"{self.code_path} crashed{where} ({self.cause})"


def remedy(crashes: Sequence[Crash]) -> str:
    """For crashes that are not the file's fault."""
    theirs = [crash for crash in crashes if crash.code_path.isa is None]
    if not theirs and not all(crash.code_path.repacks for crash in crashes):
        return "Reinstall llamakv, and report this if it stays."
    tiles = "AMX_INT8" in devices.cpu_features() and all(
        crash.code_path.repacks and crash.cause == "SIGILL" for crash in crashes
    )
    return ("GCC 12 miscompiles llama.cpp's AMX code. " if tiles else "") + rebuild_advice()


def rebuild_advice() -> str:
    command = advice.build_command(advice.preset_of(devices.backends()))
    unset = "Unset LLAMA_CPP_LIB_PATH, or b" if os.environ.get("LLAMA_CPP_LIB_PATH") else "B"
    return f"{unset}uild llama.cpp again on this machine, with: {command}"
