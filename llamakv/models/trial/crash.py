"""A crash of one code path, and what to tell the user about it."""

import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, Literal

from llamakv.native import advice, devices
from llamakv.native.code_path import CodePath

Stage = Literal["starting", "loading", "steps", "embeddings"]
"""What a child was doing. While it starts, it has not touched the model."""


@dataclass(frozen=True, slots=True)
class Crash:
    code_path: CodePath
    stage: Stage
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
    """What the user can do about crashes that are not the file's fault."""
    all_ran_ours = all(crash.code_path.isa is not None for crash in crashes)
    all_repacked = all(crash.code_path.repacks for crash in crashes)
    if all_ran_ours and not all_repacked:
        return "Reinstall llamakv, and report this if it stays."
    tiles = "AMX_INT8" in devices.cpu_features() and all(
        crash.code_path.repacks and crash.cause == "SIGILL" for crash in crashes
    )
    return ("GCC 12 miscompiles llama.cpp's AMX code. " if tiles else "") + rebuild_advice()


def rebuild_advice() -> str:
    command = advice.build_command(advice.preset_of(devices.backends()))
    start = (
        "Unset LLAMA_CPP_LIB_PATH, or build" if os.environ.get("LLAMA_CPP_LIB_PATH") else "Build"
    )
    return f"{start} llama.cpp again on this machine, with: {command}"
