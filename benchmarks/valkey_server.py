"""A real Valkey server on a loopback port, for the tests and the benchmark."""

import asyncio
import contextlib
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

import valkey

from benchmarks.sdist import CACHE, ROOT

_PREFIX = CACHE / "valkey"


class Valkey:
    def __init__(self, folder: Path) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"valkey://127.0.0.1:{self.port}/0"
        self.client: Any = valkey.Valkey.from_url(self.url)
        self._folder = folder

    def __enter__(self) -> Self:
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            [_program(), *options], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        for _ in range(1000):
            with contextlib.suppress(valkey.ConnectionError):
                self.client.ping()
                return self
            time.sleep(0.02)
        self.__exit__()
        raise RuntimeError("valkey-server did not start.")

    def __exit__(self, *_: object) -> None:
        self.client.close()
        self.process.kill()
        self.process.wait()


def _program() -> str:
    """The machine's own, or else conda-forge's, which is installed on first use."""
    own = _PREFIX / "bin" / "valkey-server"
    if (found := shutil.which("valkey-server")) is None and not own.exists():
        subprocess.run([sys.executable, "-m", __name__], check=True, cwd=ROOT)
    return found or str(own)


async def _install() -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], ["valkey-server"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=_PREFIX, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install())
