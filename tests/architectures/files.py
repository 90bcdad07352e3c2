"""Have llama.cpp's own generator write its random models."""

import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from benchmarks.sdist import CACHE, llama_cpp_source
from llamakv.native.library import bindings_version, build_folder

_SOURCE = Path(__file__).with_name("write_models.cpp")


def write_models(folder, pattern=""):
    """The files of the architectures whose names match a regular expression."""
    # The generator is linked to no path, so that it serves every environment.
    libraries = dict.fromkeys(("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"), str(build_folder()))
    subprocess.run([_generator(), folder, pattern], check=True, env=os.environ | libraries)
    return sorted(Path(folder).glob("*.gguf"))


def _generator():
    """One source file, linked to the libraries that the engine runs on."""
    source = llama_cpp_source()
    program = CACHE / f"write-models-{bindings_version}"
    with FileLock(f"{program}.lock"):
        if not program.exists():
            includes = (".", "include", "common", "ggml/include", "vendor")
            draft = f"{program}.partial"
            command = [
                *(os.environ.get("CXX", "c++"), "-std=c++17", "-ffunction-sections", _SOURCE),
                *(f"-I{source / folder}" for folder in includes),
                "-Wl,-dead_strip" if sys.platform == "darwin" else "-Wl,--gc-sections",
                *(f"-L{build_folder()}", "-lllama", "-lggml", "-lggml-base", "-o", draft),
            ]
            subprocess.run(command, check=True)
            Path(draft).rename(program)
    return program
