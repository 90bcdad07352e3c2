"""A thread that shares a CPU with a teammate moves, where it safely can."""

import os
import subprocess
from pathlib import Path

import pytest

from benchmarks.bare import KERNEL_SOURCE, compile_against_kernels
from tests.programs import require


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    require("c++")
    own, target = Path(__file__).with_name("seating.cpp"), tmp_path_factory.mktemp("seats") / "run"
    sources = [own, KERNEL_SOURCE / "seating.cpp", KERNEL_SOURCE / "team.cpp"]
    compile_against_kernels(sources, target, "-pthread")
    return target


@pytest.mark.parametrize("case", ["free", "pinned", "filtered"])
def test_it_moves_and_keeps_its_affinity(program, case):
    allowed = os.sched_getaffinity(0)
    pinning = ["taskset", "-c", str(min(allowed))] * (case == "pinned")
    output = subprocess.check_output([*pinning, program, *["filter"] * (case == "filtered")])
    moves, kept_affinity, has_filter = map(int, output.split())
    assert kept_affinity
    # The system itself may move a thread now and then.
    assert (moves > 10) == (case == "free" and len(allowed) > 1 and not has_filter)
