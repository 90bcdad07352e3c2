"""Programs from conda-forge, installed on first use."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from benchmarks.sdist import CACHE, ROOT


def from_conda_forge(program: str, package: str) -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    prefix = CACHE / program
    done = prefix / "installed"  # A prefix is written into its files, so it cannot be renamed.
    with FileLock(f"{prefix}.lock"):
        if not done.exists() or done.read_text() != package:
            shutil.rmtree(prefix, ignore_errors=True)
            subprocess.run([sys.executable, "-m", __name__, package, prefix], check=True, cwd=ROOT)
            done.write_text(package)
    return prefix / "bin" / program


async def _install(package: str, prefix: str) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(*sys.argv[1:]))
    os._exit(0)  # rattler's threads can crash Python as it shuts down (pyo3-async-runtimes).
