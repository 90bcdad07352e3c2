"""Compare what the machine has with what llama.cpp was built for."""

import contextlib
import importlib.metadata
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from llamakv.host.cpu import cpu_features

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
_WHEELS = "https://abetlen.github.io/llama-cpp-python/whl"
# Those that llama-cpp-python's README lists, newest first.
_CUDA_WHEELS = ((13, 2), (13, 0), (12, 5), (12, 4), (12, 3), (12, 2), (12, 1), (11, 8))
_PCI_VENDORS = {"0x1002": "an AMD GPU", "0x8086": "an Intel GPU"}


@dataclass(frozen=True, slots=True)
class Hardware:
    vectors: Collection[str]
    """By ggml's names."""
    gpu: str | None = None
    preset: str = "cpu"


def hardware() -> Hardware:
    has = cpu_features()
    vectors = [theirs for ours, theirs in _VECTORS.items() if ours in has]
    if is_apple_silicon():
        return Hardware(vectors, "Apple's GPU", "metal")
    if _has_nvidia_gpu():
        return Hardware(vectors, "an NVIDIA GPU", "cuda")
    for path in Path("/sys/class/drm").glob("renderD*/device/vendor"):
        with contextlib.suppress(OSError):
            if gpu := _PCI_VENDORS.get(path.read_text().strip()):
                return Hardware(vectors, gpu, "vulkan")
    return Hardware(vectors)


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def warnings_for(
    machine: Hardware, features: Collection[str], backends: Collection[str], *, uses_gpu: bool
) -> list[str]:
    """What is wrong with a build that has these CPU features and backends, with each fix."""
    found = []
    if not uses_gpu:
        if idle := idle_backend(backends):
            found.append(idle)
        elif machine.gpu is not None:
            found.append(missing_backend(machine))
    if unused := [name for name in machine.vectors if name not in features]:
        preset = preset_of(backends) if uses_gpu else machine.preset
        found.append(
            f"This CPU has {', '.join(unused)}, which llama.cpp was built without. "
            f"Run: {build_command(preset)}"
        )
    return found


def idle_backend(backends: Collection[str]) -> str | None:
    """The warning for a build that finds no GPU, if it was made for one."""
    if name := next((name for name in _BACKENDS.values() if name in backends), None):
        return (
            f"llama.cpp was built for {name} but finds no such GPU, so models run on the CPU. "
            "If there is one, check its driver and that this process may see it."
        )
    return None


def missing_backend(machine: Hardware) -> str:
    return (
        f"This machine has {machine.gpu}, but llama.cpp was built without it. "
        f"Run: {build_command(machine.preset)}"
    )


def preset_of(backends: Collection[str]) -> str:
    """The one that builds these backends."""
    return next((preset for preset, name in _BACKENDS.items() if name in backends), "cpu")


def build_command(preset: str) -> str:
    """The preset in a clone, and otherwise the same build by way of pip."""
    root = Path(__file__).parents[2]
    if (root / "CMakePresets.json").is_file():
        return f"uv run --group build cmake --workflow --preset {preset}"
    recipe = root / "llamakv_recipe" / "LlamakvRecipe.cmake"
    flags = ["-DGGML_NATIVE=ON", f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={recipe.as_posix()}"]
    if preset != "cpu":
        flags.append(f"-DGGML_{preset.upper()}=ON")
    return (
        "pip install --force-reinstall --no-deps --no-cache-dir --no-binary llama-cpp-python "
        f'-C "cmake.args={";".join(flags)}" {_bindings()}'
    )


def wheel_command(preset: str, cuda: tuple[int, int] | None = None) -> str:
    """Installs llama-cpp-python's own prebuilt wheel. `cuda` is the newest that the driver runs."""
    index = preset
    if preset == "cuda":
        runs = (version for version in _CUDA_WHEELS if cuda is not None and version <= cuda)
        index = next((f"cu{major}{minor}" for major, minor in runs), "cpu")
    in_clone = (Path(__file__).parents[2] / "CMakePresets.json").is_file()
    return (
        f"{'uv pip' if in_clone else 'pip'} install --force-reinstall --no-deps "
        f"--only-binary :all: --index-url {_WHEELS}/{index} {_bindings()}"
    )


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver runs."""
    try:
        shown = subprocess.run(["nvidia-smi"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"CUDA (?:UMD )?Version *: (\d+)\.(\d+)", shown)
    return (int(found[1]), int(found[2])) if found else None


def _bindings() -> str:
    return f"llama-cpp-python=={importlib.metadata.version('llama-cpp-python')}"


def _has_nvidia_gpu() -> bool:
    if sys.platform != "linux":
        return shutil.which("nvidia-smi") is not None
    # A container image may hold NVIDIA's tools where there is no device. WSL has only /dev/dxg.
    in_wsl = Path("/dev/dxg").exists() and shutil.which("nvidia-smi") is not None
    return in_wsl or any(Path("/dev").glob("nvidia[0-9]*"))
