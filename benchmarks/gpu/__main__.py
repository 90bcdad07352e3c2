"""Build a preset, run the model tests on it, and race llama-server. Exits with 1 if a part fails.

It needs Python, CMake, Ninja, compilers, and a kit from `python -m benchmarks.gpu.kit`.
"""

# Only the standard library may be imported here: the kit brings the rest.
import argparse
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Sequence
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_TARGET_SECONDS = 600
_FEATURES = (
    *("adapters", "choices", "constraints", "conversation", "dropping", "embedding"),
    *("generation", "media", "reuse", "scores", "tiers"),
)
_TESTS = (
    "tests/gpu/placements.py",
    "tests/architectures",
    *(f"tests/api/test_{name}.py" for name in _FEATURES),
    "tests/native/test_context.py",
    "tests/worker/drafting",
    "tests/worker/test_run_ahead.py",
)
_PLUGINS = ("xdist.plugin", "pytest_timeout", "anyio.pytest_plugin", "benchmarks.gpu.offline")
_SERVER_TOO = (
    *(f"-DLLAMA_BUILD_{part}=ON" for part in ("COMMON", "TOOLS", "SERVER")),
    *(f"-DLLAMA_{feature}=OFF" for feature in ("USE_PREBUILT_UI", "OPENSSL")),
)


class Stages:
    """Runs commands in the repository, and keeps each stage's time and verdict."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self.rows: list[tuple[str, float, bool]] = []

    def run(self, name: str, *commands: Sequence[object]) -> bool:
        print(f"## {name}\n", flush=True)
        started = time.monotonic()
        passed = all(self._succeeds(command) for command in commands)
        self.rows.append((name, time.monotonic() - started, passed))
        return passed

    def _succeeds(self, command: Sequence[object]) -> bool:
        words = [str(word) for word in command]
        return not subprocess.run(words, cwd=_ROOT, env=self.environment, check=False).returncode


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("kit", type=Path, nargs="?", default=_ROOT / "build" / "gpu-kit.tar.xz")
    parser.add_argument("--preset", default="cuda", choices=("cuda", "vulkan", "metal", "cpu"))
    parser.add_argument(
        "--work", type=Path, default=_ROOT / "build" / "gpu", help="kept for reruns"
    )
    parser.add_argument("--built", type=Path, help="llama-server's folder, in place of building")
    parser.add_argument("--shape", action="append", default=[], help="race on these alone")
    args = parser.parse_args()
    if not args.kit.is_file():
        parser.error(f"There is no {args.kit}. Make it with: python -m benchmarks.gpu.kit")

    started, work, stages = time.monotonic(), args.work.absolute(), Stages()
    with tarfile.open(args.kit) as kit:
        kit.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4 on.
        kit.extractall(work)
    binaries = (args.built or work / f"bin-{args.preset}").absolute()
    if args.built or stages.run("Build", *_build_commands(args.preset, work, binaries)):
        stages.environment |= _isolated(work, binaries, args.preset)
        python, workers = (sys.executable, "-m"), min(os.cpu_count() or 1, 8)
        plugins = [f"-p{plugin}" for plugin in _PLUGINS]
        tests = ["-q", "--tb=short", "-o", "addopts=", f"-n{workers}", *plugins, *_TESTS]
        stages.run("Doctor", [*python, "llamakv", "doctor"])
        stages.run("Tests", [*python, "pytest", *tests])
        stages.run(
            "Races", [*python, "benchmarks.gpu.race", binaries / "llama-server", *args.shape]
        )
    seconds = time.monotonic() - started
    stages.rows.append((f"In all; target {_TARGET_SECONDS} s", seconds, seconds < _TARGET_SECONDS))
    for name, took, passed in stages.rows:
        print(f"- {name}: {took:.0f} s, {'passed' if passed else 'FAILED'}")
    return all(passed for _, _, passed in stages.rows)


def _build_commands(preset: str, work: Path, binaries: Path) -> list[list[object]]:
    """One tree gives the libraries and llama-server, so both sides run the same kernels."""
    (sdist,) = work.glob("home/.cache/llamakv-dev/llama_cpp_python-*[0-9]")
    tree, kernels = work / preset, work / "kernels"
    places = [f"-DFETCHCONTENT_SOURCE_DIR_LLAMA_CPP={sdist}", f"-DLLAMAKV_BUILD_DIR={binaries}"]
    return [
        ["cmake", "--preset", preset, "-B", tree, *places, *_SERVER_TOO],
        ["cmake", "--build", tree, "--target", "use"],
        ["cmake", "--preset", "kernels", "-B", kernels, "-GNinja", "-DLLAMAKV_TEST_DRIVER=OFF"],
        ["cmake", "--build", kernels],
        ["cmake", "--install", kernels, "--prefix", work / "site"],
    ]


def _isolated(work: Path, binaries: Path, preset: str) -> dict[str, str]:
    """The kit's packages come before the machine's, and nothing is read from the user's folders."""
    return {
        "HOME": str(work / "home"),
        "LLAMAKV_HOME": str(work / "home" / "llamakv"),
        "PYTHONPATH": os.pathsep.join(map(str, (_ROOT, work / "site"))),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "LLAMA_CPP_LIB_PATH": str(binaries),
        "LLAMAKV_PRESET": preset,
    }


if __name__ == "__main__":
    sys.exit(not main())
