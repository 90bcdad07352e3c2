"""Choose which build of llama.cpp the bindings load. See docs/builds.md."""

import contextlib
import ctypes
import importlib
import importlib.metadata
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from llamakv.core.errors import ModelError

_logger = logging.getLogger("llamakv")

_LLAMA, _MTMD = "LLAMA_CPP_LIB_PATH", "MTMD_CPP_LIB"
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
        return
    if (imported := sys.modules.get("llama_cpp.llama_cpp")) is not None:
        if Path(imported._base_path).absolute() != folder:
            _logger.warning("%s is not used, because llama_cpp was imported first.", folder)
        return
    way_back = f"unset {_LLAMA}" if named else "delete that folder"
    try:
        _check_sanitizer(folder)
        with _environment({_LLAMA: str(folder), _MTMD: os.environ.get(_MTMD) or str(folder)}):
            importlib.import_module("llama_cpp")
            if any(folder.glob("*mtmd*")):
                importlib.import_module("llama_cpp.mtmd_cpp")
    except (OSError, RuntimeError, AttributeError) as error:
        raise ModelError(
            f"The llama.cpp build in {folder} does not load: {error}. {_remedy(error)}, "
            f"or {way_back} to use the build that llama-cpp-python came with."
        ) from error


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
