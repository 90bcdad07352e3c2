"""Programs from conda-forge, installed on first use."""

import asyncio
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from benchmarks.sdist import CACHE, ROOT


def from_conda_forge(program: str, package: str) -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    prefix = CACHE / program
    with FileLock(f"{prefix}.lock"):
        if not (prefix / "bin" / program).exists():
            subprocess.run([sys.executable, "-m", __name__, package, prefix], check=True, cwd=ROOT)
    return prefix / "bin" / program


async def _install(package: str, prefix: str) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(*sys.argv[1:]))
