"""Find the kernel library, declare its C interface (src/api.h) and pick an instruction set."""

import ctypes
import functools
import importlib.metadata
import os
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from llamakv.native.library import ggml_address

ISAS = ("amx", "avx512", "avx512bw", "avxvnni", "avx2", "neon")
_FILE = "libllamakv_kernels.so"
_Lookup = ctypes.CFUNCTYPE(c_void_p, c_char_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    "llamakv_supports": (c_bool, c_char_p),
    "llamakv_packed_ratio": (c_double, c_int),
    "llamakv_verify": (c_char_p, _Lookup),
    "llamakv_create": (c_void_p, c_char_p, _Lookup),
    "llamakv_allow_packing": (None, c_void_p, c_size_t, c_size_t, c_bool),
    "llamakv_packed_bytes": (c_size_t, c_void_p),
    "llamakv_ignore_accelerators": (None, c_void_p),
    "llamakv_running": (c_char_p, c_void_p, c_size_t),
    "llamakv_pruned_tasks": (c_int, c_void_p),
    "llamakv_observe": (None, c_void_p, c_void_p),
    "llamakv_destroy": (None, c_void_p),
}


class Unavailable(Exception):
    """The kernels cannot run here. The message says why."""


def library_path() -> Path:
    beside = Path(__file__).with_name(_FILE)
    if beside.exists():
        return beside
    # An editable install leaves the Python in the checkout and the library in site-packages.
    for distribution in importlib.metadata.distributions(name="llamakv"):
        installed = Path(str(distribution.locate_file(f"llamakv/native/kernels/{_FILE}")))
        if installed.exists():
            return installed
    raise Unavailable(
        "llamakv was installed without its kernel library. Reinstall it with GCC or Clang present."
    )


@functools.cache
def optional_function(
    name: str, result: type, *arguments: type, keeps_gil: bool = False
) -> Any | None:
    """A function of the library that llamakv can do without. None if it is not to be had.

    A short one should keep the GIL, which would take longer to get back.
    """
    try:
        function = (ctypes.PyDLL if keeps_gil else ctypes.CDLL)(str(library_path()))[name]
    except (Unavailable, OSError, AttributeError):
        return None
    function.restype, function.argtypes = result, arguments
    return function


def load(path: Path | None = None) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path or library_path()))
    except OSError as error:
        raise Unavailable(f"the kernel library does not load: {error}") from error
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def choose_isas(library: ctypes.CDLL) -> list[str]:
    """The one that `LLAMAKV_ISA` forces, or all that this CPU runs. Never none."""
    supported = [isa for isa in ISAS if library.llamakv_supports(isa.encode())]
    if forced := os.environ.get("LLAMAKV_ISA", "").lower():
        if forced not in supported:
            runs = ", ".join(supported) or "none of them"
            raise Unavailable(f"LLAMAKV_ISA is {forced!r}, but this CPU runs {runs}.")
        return [forced]
    if not supported:
        raise Unavailable(f"this CPU runs none of {', '.join(ISAS)}.")
    return supported


def choose_isa(library: ctypes.CDLL) -> str:
    """For where no timing decides."""
    return choose_isas(library)[0]


def verify_layout(library: ctypes.CDLL) -> None:
    if difference := library.llamakv_verify(_Lookup(ggml_address)):
        raise Unavailable(f"this build of llama.cpp differs in {difference.decode()}.")


def create_hook(library: ctypes.CDLL, isa: str) -> int:
    verify_layout(library)
    hook: int | None = library.llamakv_create(isa.encode(), _Lookup(ggml_address))
    if hook is None:
        raise Unavailable(f"{isa} gave a wrong product, or there is no memory for it.")
    return hook
