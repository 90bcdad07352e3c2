"""Run ffmpeg on untrusted bytes: with no shell, no network, no playlists, and a deadline."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

SECONDS = 60
# Other containers, such as HLS and concat, can name further files to read.
_CONTAINERS = "mov,matroska,avi,gif,wav,mp3,flac,ogg,aac"


def convert(data: bytes, output: list[str], most_pixels: int, check: Callable[[], None]) -> bytes:
    """`output` must bound its own size. `check` is called while waiting, and may raise."""
    if (program := shutil.which("ffmpeg")) is None:
        raise ValueError(
            "needs ffmpeg, which is not on the PATH. Install it, as with `apt install ffmpeg` or "
            "`brew install ffmpeg`. Images and 16-bit WAV files work without it"
        )
    command = [program, "-nostdin", "-v", "fatal", "-max_alloc", f"{512 << 20}", "-threads", "2"]
    command += ["-protocol_whitelist", "file", "-format_whitelist", _CONTAINERS]
    command += ["-max_pixels", f"{most_pixels}"]
    deadline = time.monotonic() + SECONDS
    pipe = subprocess.PIPE
    with (
        _seekable(data) as (name, file),
        subprocess.Popen(
            [*command, "-i", f"file:{name}", *output, "pipe:1"],
            stdin=file,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
        ) as process,
    ):
        try:
            while time.monotonic() < deadline:
                check()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    converted, _ = process.communicate(timeout=0.05)
                    if process.returncode:
                        raise ValueError(
                            f"is damaged, has frames of over {most_pixels:,} pixels, or lacks such "
                            "a stream. Use WAV, MP3, FLAC, Ogg, M4A, MP4, WebM or AVI"
                        )
                    return converted
        finally:
            process.kill()
    raise ValueError(f"takes over {SECONDS} s to decode. Shorten it, or scale it down")


@contextlib.contextmanager
def _seekable(data: bytes) -> Iterator[tuple[str, IO[bytes] | int]]:
    """A name to read, and the process's stdin. MP4 often has its index last, so no pipe will do."""
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("media"), "w+b") as file:
            file.write(data)
            file.flush()
            yield "/dev/stdin", file
    else:
        with tempfile.TemporaryDirectory(prefix="llamakv-") as folder:
            (path := Path(folder, "media")).write_bytes(data)
            yield str(path), subprocess.DEVNULL
