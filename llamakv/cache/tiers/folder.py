"""The files of a cache folder, and connections to an index that matches them."""

import contextlib
import errno
import logging
import math
import os
import re
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from llamakv.cache.tiers import envelope
from llamakv.cache.tiers.disk_index import Index, name_of
from llamakv.core.store import Chunk

_logger = logging.getLogger("llamakv")

_LOCK_SECONDS = 120
_ABANDONED_SECONDS = 600
_DAMAGE = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,  # It has no tables.
    sqlite3.SQLITE_CANTOPEN,  # It has just been deleted.
)
_NAME = re.compile("[0-9a-f]{40}")


class Folder:
    """Touches the disk only when it is first used. Any thread or process may share it."""

    def __init__(self, cache_dir: Path) -> None:
        self.root = cache_dir.expanduser().absolute() / "llamakv-v1"
        self._index = self.root / "index.sqlite"
        self._idle: list[tuple[int, Index]] = []
        self._lock = threading.Lock()

    def path_of(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise OSError(f"the index of {self.root} names a file that is no chunk")
        return self.root / "chunks" / name[:2] / name

    def files(self) -> list[Path]:
        return [path for path in self.root.glob("chunks/??/*") if _NAME.fullmatch(path.name)]

    def size(self) -> int:
        """The bytes of its chunks, even if there is no room for an index."""
        total = 0
        for path in self.files():
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self.path_of(name).unlink(missing_ok=True)

    def remove_drafts(self, older_than: float) -> None:
        """Those that a killed process has left."""
        for draft in self.root.glob("drafts/*"):
            with contextlib.suppress(OSError):
                if draft.stat().st_mtime < time.time() - older_than:
                    draft.unlink()

    def name_model(self, digest: bytes, name: str) -> None:
        if not (path := self.root / "models" / digest[:8].hex()).exists():
            path.parent.mkdir(0o700, exist_ok=True)
            path.write_bytes(os.fsencode(name))

    def model_name(self, digest: bytes) -> str:
        try:
            return os.fsdecode((self.root / "models" / digest[:8].hex()).read_bytes())
        except OSError:
            return "unknown"

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty, private file, which is removed unless it has been renamed."""
        path = self.root / "drafts" / uuid.uuid4().hex
        path.parent.mkdir(0o700, exist_ok=True)
        path.touch(0o600)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def index(self) -> Iterator[Index]:
        """A connection. If the index turns out damaged, the next call builds a new one."""
        inode = self._inode()
        try:
            index = self._reuse(inode) or self._connect()
            try:
                yield index
            finally:
                if index.read_only:  # It sees no changes, and there may be room again.
                    index.close()
                else:
                    self._idle.append((inode, index))
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DAMAGE:
                raise
            self.close()
            with self._alone():
                if not Index.is_sound(self._index):  # Another thread may have rebuilt it by now.
                    self._index.unlink(missing_ok=True)
            raise envelope.DamagedError(f"its index is damaged ({error})") from error

    @contextlib.contextmanager
    def index_in_memory(self) -> Iterator[Index]:
        """For a full disk, where SQLite can change nothing.

        The index's file is deleted, as it spells every key. The next `index` builds it again.
        """
        self.close()
        with self._alone(), contextlib.closing(Index(None)) as index:
            values = {}
            with (
                contextlib.suppress(sqlite3.Error),
                contextlib.closing(Index(self._index, read_only=True)) as old,
            ):
                values = old.values()
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self._index}{suffix}").unlink(missing_ok=True)
            found = _oldest_first(self.files())
            found.sort(key=lambda entry: values.get(name_of(entry[0].key), math.inf))
            index.fill(found)
            yield index

    def close(self) -> None:
        self._reuse(None)

    def _reuse(self, inode: int | None) -> Index | None:
        """An idle connection. Those to an index that has been replaced are closed."""
        with contextlib.suppress(IndexError):
            while True:
                own, index = self._idle.pop()
                if own == inode:
                    return index
                index.close()
        return None

    def _inode(self) -> int:
        """The index's identity, after building it if there is none."""
        with contextlib.suppress(FileNotFoundError):
            return self._index.stat().st_ino
        self.close()
        self.root.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.root.mkdir(0o700, exist_ok=True)
        self._check_private()
        with self._alone():
            if not self._index.exists():
                self._rebuild()
            return self._index.stat().st_ino

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with self._lock, FileLock(self.root / "lock", _LOCK_SECONDS, mode=0o600):
            yield

    def _connect(self) -> Index:
        self._check_private()
        if os.access(self.root, os.W_OK):
            self.remove_drafts(_ABANDONED_SECONDS)
            try:
                return Index(self._index)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                    raise
        return Index(self._index, read_only=True)  # Even to read, SQLite wants to make its log.

    def _check_private(self) -> None:
        """Native code parses these files, and their checksums stop no one who can write them."""
        if not hasattr(os, "geteuid"):
            return
        status = self.root.stat()
        if status.st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{self.root} belongs to another user. Choose another cache_dir")
        if status.st_mode & 0o077 and os.access(self.root, os.W_OK):
            self.root.chmod(status.st_mode & 0o700)

    def _rebuild(self) -> None:
        files = self.files()
        if files:
            _logger.warning("The disk cache has lost its index. Rebuilding it in %s.", self.root)
        with self.draft() as draft:
            kept = Index.build(draft, _oldest_first(files))
            self.remove(path.name for path in files if path.name not in kept)
            for suffix in ("-wal", "-shm"):
                Path(f"{self._index}{suffix}").unlink(missing_ok=True)
            draft.replace(self._index)


def is_full(error: OSError | sqlite3.Error) -> bool:
    """Whether a change may have failed for want of room. `Folder` then opens its index to read."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    codes = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY)
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in codes


def _oldest_first(files: list[Path]) -> list[tuple[Chunk, int]]:
    found = sorted(filter(None, map(_describe, files)), key=lambda entry: entry[2])
    return [(chunk, size) for chunk, size, _ in found]


def _describe(path: Path) -> tuple[Chunk, int, float] | None:
    with contextlib.suppress(OSError, envelope.DamagedError), path.open("rb") as file:
        chunk = envelope.describe(file.read(envelope.LONGEST_HEADER))
        status = path.stat()
        if name_of(chunk.key) == path.name:
            return chunk, status.st_size, status.st_mtime
    return None
