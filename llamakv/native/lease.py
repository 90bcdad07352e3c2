"""Linux's read leases. A program that opens the file to write then waits until we let go."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

_PIECE = 64 << 20
_DEFAULT_BREAK_SECONDS = 45


def take(descriptor: int) -> bool:
    """It needs the file's owner or root, a file system that has leases, and no writer as yet."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        # The holder is told by a signal. We poll, so it goes to nobody, and until that is set it
        # is one that processes ignore.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, 0)
    except OSError:
        return False
    return True


def is_wanted(descriptor: int) -> bool:
    """Whether a writer is waiting, or has waited so long that the kernel took the lease away."""
    if sys.platform != "linux":
        return False
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK


def give_up(descriptor: int) -> None:
    if sys.platform != "linux":
        return
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def copy_before(deadline: float, descriptor: int, folders: Iterable[Path]) -> int | None:
    """A nameless copy in the first folder that can take it, if it is whole by `deadline`."""
    if sys.platform != "linux":
        return None
    size = os.fstat(descriptor).st_size
    for folder in folders:
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as copy:
            if shutil.disk_usage(folder).free < 2 * size:  # The writer needs room too.
                continue
            done = 0
            while done < size and time.monotonic() < deadline:
                if not (count := os.sendfile(copy.fileno(), descriptor, done, _PIECE)):
                    return None
                done += count
            return os.dup(copy.fileno()) if time.monotonic() < deadline else None
    return None


def grace_seconds() -> float:
    """How long a writer is held up, less a margin."""
    seconds = _DEFAULT_BREAK_SECONDS
    with contextlib.suppress(OSError, ValueError):
        seconds = int(Path("/proc/sys/fs/lease-break-time").read_text()) or seconds
    return seconds * 2 / 3
