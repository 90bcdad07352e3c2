import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llamakv.native.library import bindings_version, build_folder

SHOW = """
import os, sys
sys.prefix, before = sys.argv[1], dict(os.environ)
try:
    import llamakv.native.context
except Exception as error:
    sys.exit(f"{type(error).__name__}: {error}")
from llama_cpp import llama_cpp, mtmd_cpp
print(llama_cpp._lib._name, mtmd_cpp._libmtmd._name, dict(os.environ) == before, sep="\\n")
"""


def loads(prefix, **variables):
    others = {k: v for k, v in os.environ.items() if not k.startswith(("LLAMA_CPP", "MTMD"))}
    command = [sys.executable, "-c", SHOW, prefix]
    done = subprocess.run(command, env=others | variables, capture_output=True, text=True)
    return done.stderr or done.stdout.splitlines()


@pytest.fixture
def preset(tmp_path):
    folder = tmp_path / f"share/llamakv/llama.cpp-{bindings_version}"
    return shutil.copytree(build_folder(), folder)


def test_a_presets_build_is_loaded_and_the_environment_is_left_alone(tmp_path, preset):
    llama, mtmd, unchanged = loads(tmp_path)
    assert Path(llama).parent == Path(mtmd).parent == preset
    assert unchanged == "True"


def test_the_variable_wins_over_a_preset(tmp_path, preset):
    llama, mtmd, _ = loads(tmp_path, LLAMA_CPP_LIB_PATH=str(build_folder()))
    assert llama.startswith(str(build_folder()))
    assert mtmd.startswith(str(build_folder()))


def test_a_build_that_does_not_load_says_why_and_how_to_go_back(tmp_path, preset):
    for library in preset.glob("*llama.*"):
        library.write_bytes(b"broken")
    error = loads(tmp_path)
    assert error.startswith(f"ModelError: The llama.cpp build in {preset} does not load")
    assert "delete that folder" in error


def test_a_sanitizer_build_is_refused_before_it_can_end_the_process(tmp_path):
    (tmp_path / "libllama.so").write_bytes(b"\x7fELF libasan.so.8")
    error = loads(tmp_path, LLAMA_CPP_LIB_PATH=str(tmp_path), LD_PRELOAD="")
    assert "Set LD_PRELOAD" in error
    assert "unset LLAMA_CPP_LIB_PATH" in error


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells a thread's affinity.")
@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "cores"}])
@pytest.mark.parametrize("build", [{}, {"LLAMA_CPP_LIB_PATH": str(build_folder())}])
def test_loading_leaves_the_thread_all_its_cores(binding, build):
    script = "import os, llamakv.native.library; print(sorted(os.sched_getaffinity(0)))"
    variables = os.environ | binding | build
    shown = subprocess.check_output([sys.executable, "-c", script], env=variables)
    assert shown.decode().strip() == str(sorted(os.sched_getaffinity(0)))
