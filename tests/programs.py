"""Find the programs that the tests run, on PATH or where `install_programs.py` has put them."""

import os
import shutil

import pytest

from benchmarks.sdist import CACHE

BIN = CACHE / "bin"


def find(program: str) -> str | None:
    """It also extends PATH, since CMake looks for the compiler and for make by itself."""
    folders = os.environ.get("PATH", os.defpath).split(os.pathsep)
    if str(BIN) not in folders:
        os.environ["PATH"] = os.pathsep.join([*folders, str(BIN)])
    return shutil.which(program)


def require(*programs: str) -> None:
    if missing := [program for program in programs if not find(program)]:
        pytest.fail(f"These tests need {', '.join(missing)}. Run them with scripts/test.")
