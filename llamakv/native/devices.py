"""The devices and backends that this build of llama.cpp has."""

import ctypes
import platform
import re
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass

from llamakv.native.library import ggml_function, lib

_DISCRETE, _INTEGRATED = 1, 2  # ggml_backend_dev_type


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    description: str
    free: int
    total: int
    shares_ram: bool = False
    """What it holds is also taken from RAM, as on Apple silicon."""
    has_working_set: bool = False
    """It is Apple's, and `free` is what Metal may have. macOS makes that room when it is asked."""


def gpus() -> list[Gpu]:
    """Those that llama.cpp puts layers on, in its order: an integrated one only if no other."""
    found: dict[int, list[Gpu]] = {_DISCRETE: [], _INTEGRATED: []}
    for index in range(ggml_function("ggml_backend_dev_count", c_size_t)()):
        device = ggml_function("ggml_backend_dev_get", c_void_p, c_size_t)(index)
        kind = ggml_function("ggml_backend_dev_type", c_int, c_void_p)(device)
        if kind in found:
            name, description = (_text(f"dev_{key}", device) for key in ("name", "description"))
            free, total = c_size_t(), c_size_t()
            memory = ggml_function("ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
            memory(device, ctypes.byref(free), ctypes.byref(total))
            apple = name.startswith("MTL") and platform.machine() == "arm64"
            shares = kind == _INTEGRATED or apple
            found[kind].append(Gpu(name, description, free.value, total.value, shares, apple))
    return found[_DISCRETE] or found[_INTEGRATED]


def backends() -> list[str]:
    """Such as CUDA and CPU. A GPU's backend is here even if it found no device."""
    count = ggml_function("ggml_backend_reg_count", c_size_t)()
    get = ggml_function("ggml_backend_reg_get", c_void_p, c_size_t)
    return [_text("reg_name", get(index)) for index in range(count)]


def cpu_features() -> list[str]:
    """What the CPU backend was compiled to use, such as AVX2."""
    text = lib.llama_print_system_info().decode().partition("CPU : ")[2]
    return re.findall(r"(\w+) = 1\b", text)


def _text(name: str, handle: int) -> str:
    text: bytes = ggml_function(f"ggml_backend_{name}", c_char_p, c_void_p)(handle)
    return text.decode(errors="replace")
