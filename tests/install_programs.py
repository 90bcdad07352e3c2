"""Put the programs that the tests need, and that the machine lacks, into the user's cache folder.

`scripts/test` runs this. Nothing in it needs root, or changes the system.
"""

import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from filelock import FileLock

from benchmarks.programs import from_conda_forge
from benchmarks.sdist import CACHE
from tests.programs import BIN, find

# By the name that the tests use: conda-forge's name for the program, and its package.
FROM_CONDA_FORGE = {"make": ("make", "make"), "clang++": ("clang++", "clangxx 23.*")}
if platform.machine() not in ("aarch64", "arm64"):
    FROM_CONDA_FORGE |= {
        "aarch64-linux-gnu-g++": ("aarch64-conda-linux-gnu-g++", "gxx_impl_linux-aarch64"),
        "qemu-aarch64": ("qemu-execve-aarch64", "qemu-execve-aarch64"),
    }


def write_launcher(name: str, program: Path, **variables: str) -> None:
    """A script and not a link, because these programs find their parts from their own path."""
    settings = [f"{variable}={value}" for variable, value in variables.items()]
    draft = BIN / f"{name}.partial"
    draft.write_text(f'#!/bin/sh\nexec {shlex.join(["env", *settings, str(program)])} "$@"\n')
    draft.chmod(0o755)
    draft.replace(BIN / name)


def unpack_debian_packages(root: Path, *packages: str) -> None:
    """With those of their dependencies that the system lacks. apt gets folders of its own."""
    shutil.rmtree(root, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("lists", "archives"):
            Path(scratch, folder, "partial").mkdir(parents=True)
        apt = [
            "apt-get",
            "-qq",
            f"-oDir::State::Lists={scratch}/lists",
            f"-oDir::Cache={scratch}",
            "-oDebug::NoLocking=true",
            "-oAPT::Sandbox::User=root",  # Its own user could not write to these folders.
        ]
        # One unrelated source that is down fails this, and the next command says what matters.
        subprocess.run([*apt, "update"], check=False)
        download = ["install", "--download-only", "--reinstall", "--no-install-recommends"]
        subprocess.run([*apt, *download, *packages], check=True)
        for archive in Path(scratch, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, root], check=True)


def install_debians_chromium() -> None:
    root = CACHE / "chromium"
    unpack_debian_packages(root, "chromium", "chromium-common", "fonts-dejavu-core")
    fonts = root / "fonts.conf"
    fonts.write_text(
        f"<fontconfig><dir>{root}/usr/share/fonts</dir>"
        f"<cachedir>{root}/font-cache</cachedir></fontconfig>"
    )
    system = sysconfig.get_config_var("MULTIARCH")
    folders = (f"usr/lib/{system}", f"lib/{system}", f"usr/lib/{system}/pulseaudio")
    write_launcher(
        "chromium",
        root / "usr/lib/chromium/chromium",
        LD_LIBRARY_PATH=":".join(str(root / folder) for folder in folders),
        FONTCONFIG_FILE=str(fonts),
    )


def install_playwrights_chromium() -> None:
    from playwright.sync_api import sync_playwright

    subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    with sync_playwright() as playwright:
        write_launcher("chromium", Path(playwright.chromium.executable_path))


def is_debian() -> bool:
    """Ubuntu does not count: its chromium is a snap."""
    return sys.platform == "linux" and platform.freedesktop_os_release()["ID"] == "debian"


def main() -> None:
    for name, (program, package) in FROM_CONDA_FORGE.items():
        if not find(name):
            print(f"Fetching {package} from conda-forge into {CACHE}", flush=True)
            write_launcher(name, from_conda_forge(program, package))
    if not find("chromium"):
        print("Fetching Chromium", flush=True)
        if is_debian():
            install_debians_chromium()
        else:
            install_playwrights_chromium()


if __name__ == "__main__":
    BIN.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{BIN}.lock"):
        main()
