"""llamakv's folder, and the notes in it of what was slow to find out about this machine."""

import contextlib
import hashlib
import json
import os
import sys
import uuid
from pathlib import Path
from typing import Any

_unwritten: dict[Path, Any] = {}


def home() -> Path:
    """`LLAMAKV_HOME`, or the user's cache folder."""
    if chosen := os.environ.get("LLAMAKV_HOME"):
        return Path(chosen).expanduser().absolute()
    variable, default = {
        "win32": ("LOCALAPPDATA", "AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", ".cache"))
    return Path(os.environ.get(variable) or Path.home() / default).absolute() / "llamakv"


class Note:
    """A JSON value, named by all that it depends on. In a read-only folder it stays in memory."""

    def __init__(self, folder: str, *facts: object) -> None:
        self.name = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
        self._path = home() / folder / self.name

    def read(self) -> Any:
        """None if there is no such note, or a damaged one."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            checksum, value = json.loads(self._path.read_bytes())
            if checksum == _checksum(value):
                return value
        return _unwritten.get(self._path)

    def write(self, value: object) -> None:
        draft = self._path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps([_checksum(value), value]))
            draft.replace(self._path)
        except OSError:
            _unwritten[self._path] = value
            with contextlib.suppress(OSError):
                draft.unlink()


def _checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
