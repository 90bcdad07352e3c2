"""Builds of llama.cpp with a fault planted in one path. Each host is a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.sdist import llama_cpp_source
from llamakv.native.library import build_folder
from llamakv.native.quantize import quantize
from tests.cli.command import llamakv
from tests.programs import require
from tests.tiny_projectors import write_pair

AMX = "repacks && tokens > 1"
"""As when GCC 12 has compiled llama.cpp's AMX code."""
GPU = "from llamakv.native import devices as d; d.gpus = lambda: [d.Gpu('G', '', 8e9, 8e9)]"
FAULTY_TILES = """
import signal
from llamakv.native.kernels import binding

def load(path=None, real=binding.load):
    library = real(path)
    supports, create = library.llamakv_supports, library.llamakv_create
    library.llamakv_supports = lambda isa: isa == b"amx" or supports(isa)
    library.llamakv_create = lambda isa, lookup: {fault} if isa == b"amx" else create(isa, lookup)
    return library

binding.load = load
"""
HOST = """
import json, logging, sys
import llamakv

warnings = []
handler = logging.Handler(logging.WARNING)
handler.emit = lambda record: warnings.append(record.getMessage())
handler.addFilter(lambda record: record.name != "llamakv.llama_cpp")
logging.getLogger("llamakv").addHandler(handler)
exec(sys.argv[3])
found = {"warnings": warnings}
try:
    with llamakv.BlockingEngine(sys.argv[1], n_threads=1, **json.loads(sys.argv[2])) as engine:
        reply = engine.complete(list(range(100)), max_tokens=3, ignore_eos=True)
        found["tokens"] = reply.result().usage.completion_tokens
        found["kernels"] = sorted(name.partition(":")[0] for name in engine.stats().kernels)
        found["media"] = engine.media
        found["vectors"] = len(engine.embed(["a few words", "and more"]).vectors)
except llamakv.ModelError as error:
    found["error"] = str(error)
print(json.dumps(found))
"""


class Build:
    """A copy of the real libraries, with `planted.cpp` in front of one."""

    def __init__(self, folder):
        self.folder = shutil.copytree(build_folder(), folder)
        self._log = folder / "crashes"
        self._log.touch()

    def plant(self, condition, signal="SIGILL", library="llama"):
        require("c++")
        source, real = llama_cpp_source(), next(self.folder.glob(f"lib{library}.so.?"))
        defines = {"PLANTED": condition, "SIGNAL": signal, "LIBRARY": f'"{real}"'}
        defines |= {"LOG": f'"{self._log}"', library.upper(): 1}
        command = ["c++", "-std=c++17", "-shared", "-fPIC", Path(__file__).with_name("planted.cpp")]
        command += [f"-D{name}={value}" for name, value in defines.items()]
        command += [f"-I{source}/include", f"-I{source}/ggml/include", f"-I{source}/tools/mtmd"]
        command += ["-Wno-deprecated-declarations", "-Wl,--no-as-needed", real]
        command += ["-ldl", f"-Wl,-rpath,{self.folder}", "-o", self.folder / f"lib{library}.so"]
        subprocess.run(command, check=True)

    @property
    def crashes(self):
        return len(self._log.read_text().split())


@pytest.fixture
def build(tmp_path, monkeypatch):
    build = Build(tmp_path / "build")
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(build.folder))
    return build


@pytest.fixture
def quantized(tiny):
    def write(quant="Q8_0"):
        quantize(tiny, tiny.with_name(f"{quant}.gguf"), quant, 1)
        return tiny.with_name(f"{quant}.gguf")

    return write


def host(model, before="", **options):
    command = [sys.executable, "-c", HOST, model, json.dumps(options), before]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def assert_answers_with_one_warning(found, *words):
    assert (found.get("error"), found["tokens"], found["vectors"]) == (None, 3, 2)
    (warning,) = found["warnings"]
    assert all(word in warning for word in words), warning
    assert "Download" not in warning


def test_broken_repacking_is_entered_once_whatever_the_options(build, quantized):
    build.plant(AMX)
    model = quantized()
    found = host(model, draft_model=str(model))
    assert_answers_with_one_warning(found, "repacked weights", "SIGILL", "--preset")
    assert found["kernels"] == ["activation", "attention", "copy", "matmul", "norm", "rope", "sum"]
    assert_answers_with_one_warning(host(model, trial_run=False), "SIGILL")
    assert build.crashes == 1
    found = host(model, kernels="llama.cpp", trial_run=False)
    assert_answers_with_one_warning(found, "SIGILL")
    assert found["kernels"] == []

    status, output, _ = llamakv("doctor", model, "--n-threads", "1")
    assert status == 0
    assert "Crash         llama.cpp's attention and matmul on repacked weights crashed" in output
    assert "Kernels       llamakv's attention and matmul for" in output


@pytest.mark.parametrize(
    ("fault", "cause"), [("signal.raise_signal(signal.SIGILL)", "SIGILL"), ("None", "own check")]
)
def test_an_instruction_set_that_fails_at_once_is_entered_only_by_a_child(
    tiny, tmp_path, monkeypatch, fault, cause
):
    """As on a virtual CPU that claims AMX, and lacks an instruction or gets one wrong."""
    (tmp_path / "sitecustomize.py").write_text(FAULTY_TILES.format(fault=fault))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("LLAMAKV_ISA")
    found = host(tiny)
    assert_answers_with_one_warning(found, "amx", cause)
    assert "attention" in found["kernels"]


def test_a_type_that_we_do_not_multiply_avoids_it_too(build, quantized):
    build.plant(AMX)
    found = host(quantized(), draft_model=str(quantized("Q2_0")))
    assert_answers_with_one_warning(found, "SIGILL")
    found = host(quantized("Q2_0"), trial_run=False)
    assert_answers_with_one_warning(found, "SIGILL")


def test_a_pass_does_not_hold_for_another_build_in_the_same_folder(build, tiny):
    assert host(tiny)["warnings"] == []
    build.plant(AMX)
    assert_answers_with_one_warning(host(tiny), "SIGILL")


def test_a_pass_does_not_hold_for_other_options(build, quantized):
    build.plant("hooked && quantized_kv && tokens > 64", "SIGSEGV")
    assert host(quantized())["warnings"] == []
    found = host(quantized(), kv_type="q8_0")
    assert_answers_with_one_warning(found, "llamakv's attention", "SIGSEGV")
    assert found["kernels"] == []
    crashes = build.crashes
    assert host(quantized(), kv_type="q8_0") == found
    assert build.crashes == crashes


@pytest.mark.parametrize(
    "condition",
    [
        "hooked && tokens == 1",
        "repacks && embeddings && !stand_in",
        "repacks && !hooked && tokens && !stand_in",
    ],
    ids=["a narrow step", "embeddings", "a scratch context"],
)
def test_every_kind_of_step_is_tried(build, tiny, condition):
    build.plant(condition, "SIGABRT")
    assert_answers_with_one_warning(host(tiny), "SIGABRT")


def test_a_path_that_crashes_only_while_it_is_timed_is_left_out(build, real_model, monkeypatch):
    monkeypatch.delenv("LLAMAKV_ISA")
    build.plant("repacks && stand_in && tokens >= 128", "SIGSEGV")
    assert_answers_with_one_warning(found := host(real_model, n_ctx=256), "SIGSEGV")
    assert found["kernels"]
    crashes = build.crashes
    assert_answers_with_one_warning(host(real_model, n_ctx=256), "SIGSEGV")
    assert build.crashes == crashes > 0


def test_an_option_that_crashes_is_named_and_the_file_is_not(tiny):
    error = host(tiny, kv_overrides={"llama.block_count": 600})["error"]
    assert "Leave kv_overrides out" in error
    assert "Download" not in error


def test_embeddings_that_crash_on_every_path_leave_the_rest_working(build, tiny):
    build.plant("embeddings && !stand_in", "SIGSEGV")
    found = host(tiny)
    assert found["tokens"] == 3
    assert "crashes when it computes embeddings" in found["error"]
    assert ["embeddings are refused" in warning for warning in found["warnings"]] == [True]


def test_a_gpu_that_crashes_leaves_the_model_to_the_cpu(build, tiny):
    build.plant("gpu && tokens", "SIGSEGV")
    assert_answers_with_one_warning(host(tiny, GPU), "no GPU layers", "SIGSEGV")


def test_a_projector_that_crashes_on_a_gpu_takes_the_cpu(build, tmp_path):
    build.plant("encodes && gpu", "SIGSEGV", library="mtmd")
    found = host(write_pair("plain", tmp_path), GPU)
    assert_answers_with_one_warning(found, "projector will run on the CPU", "SIGSEGV")
    assert "image" in found["media"]


def test_a_projector_that_crashes_with_our_kernels_goes_without(build, tmp_path):
    build.plant("encodes && hooked", "SIGSEGV", library="mtmd")
    found = host(write_pair("plain", tmp_path))
    assert_answers_with_one_warning(found, "run on the CPU with llama.cpp's kernels", "SIGSEGV")
    assert "image" in found["media"]


def test_a_projector_is_run_and_not_blamed_for_the_build(build, tmp_path):
    build.plant("encodes", library="mtmd")
    found = host(write_pair("plain", tmp_path))
    assert_answers_with_one_warning(found, "only text", "This build of llama.cpp", "SIGILL")
    assert found["media"] == []


@pytest.mark.parametrize("condition", ["starts", "tokens"])
def test_a_build_that_always_crashes_is_named_and_the_file_is_not(build, tiny, condition):
    build.plant(condition)
    for arguments in (["ask", tiny, "Hi", "--no-trial-run"], ["doctor", "--kernels", "llama.cpp"]):
        status, _, errors = llamakv(*arguments)
        assert status == 1
        assert all(word in errors for word in ("SIGILL", "build", "--preset")), errors
        assert "Download" not in errors


def test_the_command_line_says_what_killed_it(build, tiny):
    build.plant("tokens && !stand_in")
    status, _, errors = llamakv("ask", tiny, "Hi", "--no-trial-run")
    assert status == -signal.SIGILL
    assert "Illegal instruction" in errors


def test_without_a_folder_for_notes_the_fault_is_still_avoided(build, tiny, monkeypatch):
    build.plant(AMX)
    monkeypatch.setenv("LLAMAKV_HOME", os.devnull)
    assert_answers_with_one_warning(host(tiny, draft_model=str(tiny)), "SIGILL")
    assert build.crashes == 1


def test_a_frozen_program_does_not_risk_amx(build, tiny):
    build.plant(AMX)
    amx = "from llamakv.native import devices; devices.cpu_features = lambda: ['AMX_INT8']"
    found = host(tiny, f"sys.frozen = True; {amx}", kernels="llama.cpp")
    assert (found["tokens"], build.crashes) == (3, 0)
