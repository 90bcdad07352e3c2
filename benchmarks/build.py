"""Build llama-server, and llama.cpp's shared libraries, from the sdist that llamakv runs on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.sdist import CACHE, ROOT, llama_cpp_source

_COMMON = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    "-DLLAMA_BUILD_TOOLS=ON",
    "-DLLAMA_BUILD_SERVER=ON",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={ROOT}/cmake/recipe/llamakv_recipe/RepairAmx.cmake",
]
_AVX2 = ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")
_FLAGS = {
    "native": ["-DGGML_NATIVE=ON"],
    "avx2": ["-DGGML_NATIVE=OFF", *(f"-DGGML_{feature}=ON" for feature in _AVX2)],
}


def build(isa: str) -> Path:
    """A folder that holds llama-server and the libraries, built for `native` or `avx2`."""
    source = llama_cpp_source()
    # One build tree serves both: only ggml-cpu is compiled again when the flags change.
    tree = CACHE / f"{source.parent.parent.name}-build"
    binaries = tree.with_name(f"{tree.name}-{isa}")
    if not binaries.exists():
        jobs = str(os.cpu_count() or 1)
        for command in (
            ["cmake", "-S", source, "-B", tree, *_COMMON, *_FLAGS[isa]],
            ["cmake", "--build", tree, "--target", "llama-server", "--parallel", jobs],
        ):
            subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
        partial = binaries.with_name(f"{binaries.name}-partial")
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(tree / "bin", partial, symlinks=True).rename(binaries)
    return binaries
