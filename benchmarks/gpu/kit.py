"""Pack what `python -m benchmarks.gpu` needs besides this repository. This uses the network."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.sdist import CACHE, ROOT, llama_cpp_source

VOCABULARY = "models/ggml-vocab-gpt-2.gguf"
_TEST_TOOLS = ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "trio")
_NOT_BUILT_FROM = ("benches", "docs", "examples", "media", "models", "tests")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.kit", description=__doc__)
    parser.add_argument("kit", type=Path, nargs="?", default=ROOT / "build" / "gpu-kit.tar.xz")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="over there")
    parser.add_argument("--platform", default="x86_64-manylinux_2_35", help="as uv names it")
    args = parser.parse_args()
    args.kit.parent.mkdir(parents=True, exist_ok=True)
    source = llama_cpp_source()
    # With HOME there, `benchmarks.sdist` finds it in its usual place.
    unpacked = "home" / CACHE.relative_to(Path.home()) / source.relative_to(CACHE)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(args.kit, "w:xz") as kit:
        site = Path(folder, "site")
        _install_dependencies(site, args.python, args.platform)
        _install_bindings(site, source.parent.parent)
        kit.add(site, "site")
        for path in source.iterdir():
            if path.name not in _NOT_BUILT_FROM:
                kit.add(path, unpacked / path.name)
        for name in (VOCABULARY, "models/templates", "tests/test-llama-archs.cpp"):
            kit.add(source / name, unpacked / name)
    print(f"{args.kit}: {args.kit.stat().st_size / 1e6:.0f} MB")


def _install_dependencies(site: Path, python: str, platform: str) -> None:
    """At their locked versions."""
    needed, locked = site.with_name("needed.txt"), site.with_name("locked.txt")
    export = ["export", "--frozen", "--no-hashes", "--no-emit-local", "--extra", "server"]
    export += ["--extra", "valkey", "--no-emit-package", "llama-cpp-python"]
    target = ["--target", site, "--python-version", python, "--python-platform", platform]
    _uv(*export, "--output-file", needed)
    _uv(*export, "--group", "dev", "--output-file", locked)
    _uv("pip", "install", *target, "--no-build", "-r", needed, "-c", locked, *_TEST_TOOLS)


def _install_bindings(site: Path, sdist: Path) -> None:
    """Only their Python, since the libraries are built over there. llamakv runs from the clone."""
    shutil.copytree(sdist / "llama_cpp", site / "llama_cpp")
    for name in ("llama-cpp-python", "llamakv"):
        info = site / f"{name.replace('-', '_')}-{version(name)}.dist-info"
        info.mkdir()
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version(name)}\n"
        (info / "METADATA").write_text(metadata)


def _uv(*words: object) -> None:
    subprocess.run(["uv", "--quiet", *map(str, words)], check=True, cwd=ROOT)


if __name__ == "__main__":
    main()
