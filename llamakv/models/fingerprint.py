"""A digest of a model's files, which reads them only when they have changed."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from blake3 import blake3

from llamakv.core.errors import ModelChangedError

_PIECE = 16 << 20


class Fingerprint:
    """Made as the model loads, so that it never describes files that have replaced those."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = [file.resolve() for file in files]
        self._state = self._current_state()

    def digest(self, folders: Sequence[Path], check: Callable[[], None] = lambda: None) -> bytes:
        """It is noted in the first of the folders that can be written. `check` may raise."""
        name = hashlib.sha256(self._state).hexdigest()[:32]
        notes = [folder / "fingerprints" / name for folder in folders]
        for note in notes:
            with contextlib.suppress(OSError):
                if len(digest := note.read_bytes()) == 32:
                    return digest
        hasher = blake3()
        with contextlib.suppress(OSError):
            for piece in self._pieces():
                check()
                hasher.update(piece)
            if self._current_state() == self._state:
                any(_write(note, hasher.digest()) for note in notes)
                return hasher.digest()
        return os.urandom(32)  # The loaded weights are gone from the disk, so nothing may match.

    def check_unchanged(self) -> None:
        """After the load. Another file's weights must not be known by this one's digest."""
        with contextlib.suppress(OSError):
            if self._current_state() == self._state:
                return
        raise ModelChangedError(self._files[0])

    def _pieces(self) -> Iterator[bytes]:
        for path in self._files:
            with path.open("rb") as file:
                while piece := file.read(_PIECE):
                    yield piece

    def _current_state(self) -> bytes:
        """Tools can set a file's mtime back, but not its ctime."""
        found = [(os.fspath(file), file.stat()) for file in self._files]
        facts = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found]
        return ascii(facts).encode()


def _write(note: Path, digest: bytes) -> bool:
    draft = note.with_suffix(f".{uuid.uuid4().hex}")
    try:
        note.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft.write_bytes(digest)
        draft.replace(note)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True
