"""A real Valkey server on a loopback port, for the tests and the benchmark."""

import contextlib
import shutil
import socket
import subprocess
import time
from pathlib import Path
from typing import Any, Self

import valkey

from benchmarks.programs import from_conda_forge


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
    return shutil.which("valkey-server") or str(from_conda_forge("valkey-server", "valkey-server"))
