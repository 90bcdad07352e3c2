"""Choose which build of llama.cpp the bindings load. See docs/builds.md."""

import contextlib
import ctypes
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from llamakv.core.errors import ModelError
from llamakv.host.cores import keeping_affinity
from llamakv.host.cpu import cpu_identity
from llamakv.host.isolation import is_isolated, run_isolated
from llamakv.host.notes import Note
from llamakv.native import advice

_logger = logging.getLogger("llamakv")

_LLAMA, _MTMD = "LLAMA_CPP_LIB_PATH", "MTMD_CPP_LIB"
_LIBRARY = re.compile(r"\.(so|dylib|dll)\b")
_NAMES_END = 8 << 20  # An ELF file names the libraries that it needs near its start.


def preset_folder() -> Path | None:
    """Where cmake/llama_cpp.cmake has put a build for these bindings, if it has."""
    builds = Path(sys.prefix, "share", "llamakv")
    if not builds.is_dir():
        return None
    folder = builds / f"llama.cpp-{importlib.metadata.version('llama-cpp-python')}"
    return folder if folder.is_dir() else None


def import_bindings() -> None:
    """Import `llama_cpp` on the chosen build. Without one, it is left to load its own."""
    named = os.environ.get(_LLAMA)
    if (folder := Path(named).absolute() if named else preset_folder()) is None:
        if "llama_cpp.llama_cpp" not in sys.modules and (own := _bindings_folder()):
            _check_first_load(own, "")
        return
    if (imported := sys.modules.get("llama_cpp.llama_cpp")) is not None:
        if Path(imported._base_path).absolute() != folder:
            _logger.warning("%s is not used, because llama_cpp was imported first.", folder)
        return
    way_back = f"unset {_LLAMA}" if named else "delete that folder"
    try:
        _check_sanitizer(folder)
        _check_first_load(folder, f"To use the build that llama-cpp-python came with, {way_back}. ")
        with _environment(variables_for(folder)), keeping_affinity():  # library.py says why.
            importlib.import_module("llama_cpp")
            if any(folder.glob("*mtmd*")):
                importlib.import_module("llama_cpp.mtmd_cpp")
    except (OSError, RuntimeError, AttributeError) as error:
        raise ModelError(
            f"The llama.cpp build in {folder} does not load: {error}. {_remedy(error)}, "
            f"or {way_back} to use the build that llama-cpp-python came with."
        ) from error


def variables_for(folder: Path) -> dict[str, str]:
    """Those that make the bindings load this build."""
    return {_LLAMA: str(folder), _MTMD: os.environ.get(_MTMD) or str(folder)}


def libraries_in(folder: Path) -> list[Path]:
    """Of llama.cpp, each once: a folder may hold other files, and several links to one."""
    found = (
        path.resolve() for name in ("llama", "ggml", "mtmd") for path in folder.glob(f"*{name}*")
    )
    return sorted({path for path in found if path.is_file() and _LIBRARY.search(path.name)})


def _bindings_folder() -> Path | None:
    spec = importlib.util.find_spec("llama_cpp")
    return Path(spec.origin).with_name("lib") if spec and spec.origin else None


def _check_first_load(folder: Path, way_back: str) -> None:
    """A build for another CPU dies as it fills its tables, before any model is involved."""
    if is_isolated():
        return
    files = [(str(path), path.stat()) for path in libraries_in(folder)]
    build = [
        (name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in files
    ]
    note = Note("probed", cpu_identity(), build)
    if note.read():
        return
    outcome = run_isolated(
        f"{__package__}.first_load:load", None, variables_for(folder), lambda: None
    )
    if outcome.finished:
        note.write(True)
    elif outcome.crash is not None:
        command = advice.build_command(advice.hardware().preset)
        raise ModelError(
            f"The llama.cpp build in {folder} crashes as it loads ({outcome.crash}), as one for "
            f"another CPU does. {way_back}To build it on this machine, run: {command}"
        )


def _check_sanitizer(folder: Path) -> None:
    """AddressSanitizer ends a process that did not start with it."""
    library = folder / "libllama.so"
    if sys.platform != "linux" or not library.is_file():
        return
    with library.open("rb") as file:
        needed = b"libasan.so" in file.read(_NAMES_END)
    if needed and not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise OSError("it needs AddressSanitizer from the start of the process")


def _remedy(error: Exception) -> str:
    text = str(error).lower()
    if "addresssanitizer" in text:
        return 'Set LD_PRELOAD="$(c++ -print-file-name=libasan.so) libstdc++.so.6"'
    if isinstance(error, AttributeError):
        return "It is another version than llama-cpp-python binds. Build it again"
    for name, owner in (
        ("libcuda.so", "NVIDIA's driver"),
        ("libcudart", "the CUDA runtime"),
        ("libcublas", "cuBLAS"),
        ("libvulkan", "the Vulkan loader"),
    ):
        if name in text:
            return f"Install {owner} where the system finds libraries (see LD_LIBRARY_PATH)"
    return "Build it again on this machine"


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
