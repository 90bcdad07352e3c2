"""Compare what the machine has with what llama.cpp was built for."""

import contextlib
import importlib
import platform
import shutil
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from llamakv.native.library import bindings_version

# numpy's name for each set of vector instructions, and ggml's.
_VECTORS = {
    "AVX": "AVX",
    "AVX2": "AVX2",
    "FMA3": "FMA",
    "F16C": "F16C",
    "AVX512_SKX": "AVX512",
    "AVX512VNNI": "AVX512_VNNI",
    "ASIMD": "NEON",
    "ASIMDDP": "DOTPROD",
    "SVE": "SVE",
}
_BACKENDS = {"cuda": "CUDA", "metal": "MTL", "vulkan": "Vulkan"}
_PCI_VENDORS = {"0x1002": "an AMD GPU", "0x8086": "an Intel GPU"}


@dataclass(frozen=True, slots=True)
class Hardware:
    vectors: Collection[str]
    """By ggml's names."""
    gpu: str | None = None
    preset: str = "cpu"


def hardware() -> Hardware:
    has = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    vectors = [theirs for ours, theirs in _VECTORS.items() if has.get(ours)]
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return Hardware(vectors, "Apple's GPU", "metal")
    if _has_nvidia_gpu():
        return Hardware(vectors, "an NVIDIA GPU", "cuda")
    for path in Path("/sys/class/drm").glob("renderD*/device/vendor"):
        with contextlib.suppress(OSError):
            if gpu := _PCI_VENDORS.get(path.read_text().strip()):
                return Hardware(vectors, gpu, "vulkan")
    return Hardware(vectors)


def warnings_for(
    machine: Hardware, features: Collection[str], backends: Collection[str], *, uses_gpu: bool
) -> list[str]:
    """What is wrong with a build that has these CPU features and backends, with each fix."""
    found = []
    if not uses_gpu:
        if idle := [name for name in _BACKENDS.values() if name in backends]:
            found.append(
                f"llama.cpp was built for {idle[0]} but finds no such GPU, so models run on the "
                "CPU. If there is one, check its driver and that this process may see it."
            )
        elif machine.gpu is not None:
            found.append(
                f"This machine has {machine.gpu}, but llama.cpp was built without it. "
                f"Run: {build_command(machine.preset)}"
            )
    if unused := [name for name in machine.vectors if name not in features]:
        built = (preset for preset, name in _BACKENDS.items() if uses_gpu and name in backends)
        found.append(
            f"This CPU has {', '.join(unused)}, which llama.cpp was built without. "
            f"Run: {build_command(next(built, machine.preset))}"
        )
    return found


def build_command(preset: str) -> str:
    """The preset in a clone, and otherwise the same build by way of pip."""
    if (Path(__file__).parents[2] / "CMakePresets.json").is_file():
        return f"uv run cmake --workflow --preset {preset}"
    flags = "-DGGML_NATIVE=ON" + ("" if preset == "cpu" else f";-DGGML_{preset.upper()}=ON")
    return (
        "pip install --force-reinstall --no-deps --no-cache-dir --no-binary llama-cpp-python "
        f'-C "cmake.args={flags}" llama-cpp-python=={bindings_version}'
    )


def _has_nvidia_gpu() -> bool:
    if sys.platform != "linux":
        return shutil.which("nvidia-smi") is not None
    # A container image may hold NVIDIA's tools where there is no device. WSL has only /dev/dxg.
    in_wsl = Path("/dev/dxg").exists() and shutil.which("nvidia-smi") is not None
    return in_wsl or any(Path("/dev").glob("nvidia[0-9]*"))
