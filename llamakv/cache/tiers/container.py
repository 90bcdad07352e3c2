"""The file that users save: a manifest that holds their text, and then its KV."""

import contextlib
import hashlib
import json
import os
import struct
import sys
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

from llamakv.cache.tiers import envelope
from llamakv.cache.tiers.ram import RamStore
from llamakv.core.errors import StorageError
from llamakv.core.store import Chunk

_MAGIC, _VERSION = b"\x89LLAMAKV", 1
_HEADER = struct.Struct("<8sHQ32s")
_LENGTH = struct.Struct("<Q")
_PLACE = struct.Struct("<QQ")
_ABANDONED_SECONDS = 24 * 3600
_LONGEST_MANIFEST = 1 << 30


class Container:
    """A `Store` in one file. The text comes first, so it survives whatever happens to the KV."""

    name = "file"

    def __init__(self, path: Path, file: BinaryIO, manifest: Mapping[str, Any]) -> None:
        self.path = path
        self.manifest = manifest
        self._file = file
        self._places = RamStore(sys.maxsize)
        self._lock = threading.Lock()
        self._draft: Path | None = None
        self._failure: OSError | None = None

    @classmethod
    def open(cls, path: Path, kind: str) -> Self:
        try:
            if path.exists() and not path.is_file():
                raise StorageError(f"{path} is not a file. Name the file that save() wrote.")
            with contextlib.ExitStack() as undo:
                file = undo.enter_context(path.open("rb"))
                container = cls(path, file, _read_manifest(path, file, kind))
                container._scan()
                undo.pop_all()
        except OSError as error:
            raise StorageError(
                f"{path} cannot be read: {error.strerror}. Check the path."
            ) from error
        return container

    @classmethod
    def create(cls, path: Path, manifest: Mapping[str, Any]) -> Self:
        """Nothing is at `path`, or what was there stays, until `commit`."""
        text = json.dumps(manifest).encode()
        if len(text) > _LONGEST_MANIFEST:
            raise StorageError(
                f"The text for {path} takes over {_LONGEST_MANIFEST:,} bytes. Split it."
            )
        draft = path.parent / f".llamakv-{uuid.uuid4().hex}"
        try:
            _check_replaceable(path, manifest["kind"])
            path.parent.mkdir(parents=True, exist_ok=True)
            for old in path.parent.glob(".llamakv-" + "[0-9a-f]" * 32):  # A killed process's.
                with contextlib.suppress(OSError):
                    if old.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                        old.unlink()
            draft.touch(0o600)
            container = cls(path, draft.open("r+b"), manifest)
        except OSError as error:
            raise _unwritable(path, error) from error
        container._draft = draft
        digest = hashlib.sha256(text).digest()
        container._append(_HEADER.pack(_MAGIC, _VERSION, len(text), digest), text)
        return container

    def commit(self, replace: Callable[[Path, Path], object] = Path.replace) -> None:
        """Finish the draft, and have `replace` put it at the path."""
        assert self._draft is not None
        try:
            with self._lock:
                self._file.close()
            if self._failure is not None:
                raise self._failure
            with self._draft.open("r+b") as file:
                os.fsync(file.fileno())
            replace(self._draft, self.path)
        except OSError as error:
            raise _unwritable(self.path, error) from error

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._file.close()
        if self._draft is not None:
            self._draft.unlink(missing_ok=True)

    def around(self, key: bytes) -> list[Chunk]:
        return self._places.around(key)

    def read(self, key: bytes) -> bytes | None:
        if (place := self._places.read(key)) is None:
            return None
        offset, length = _PLACE.unpack(place)
        with self._lock:
            if self._file.closed:
                return None
            self._file.seek(offset)
            return self._file.read(length)

    def write(self, chunk: Chunk, data: bytes) -> bool:
        return self._append(_LENGTH.pack(len(data)), data)

    def touch(self, chunks: Sequence[Chunk]) -> None:
        """Nothing is ever evicted."""

    def delete(self, prefix: bytes) -> None:
        self._places.delete(prefix)

    def size(self) -> int:
        return 0

    def _append(self, *pieces: bytes) -> bool:
        with self._lock:
            if self._file.closed:
                return False
            try:
                self._file.writelines(pieces)
            except OSError as error:
                self._failure = error
            return self._failure is None

    def _scan(self) -> None:
        """List the chunks, up to the first that is cut or has no header."""
        file, size = self._file, os.fstat(self._file.fileno()).st_size
        with contextlib.suppress(struct.error, envelope.DamagedError):
            while True:
                (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
                if (offset := file.tell()) + length > size:
                    return
                chunk = envelope.describe(file.read(min(length, envelope.LONGEST_HEADER)))
                self._places.write(chunk, _PLACE.pack(offset, length))
                file.seek(offset + length)


def _read_manifest(path: Path, file: BinaryIO, kind: str) -> dict[str, Any]:
    magic, version, length, digest = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
    if magic != _MAGIC:
        raise StorageError(f"{path} is not a file that llamakv saved. Choose another path.")
    text = file.read(
        length if length <= min(_LONGEST_MANIFEST, os.fstat(file.fileno()).st_size) else 0
    )
    manifest = None
    if hashlib.sha256(text).digest() == digest:
        with contextlib.suppress(ValueError, RecursionError):
            manifest = json.loads(text)
    if not isinstance(manifest, dict):
        raise StorageError(f"The text in {path} is damaged. Restore the file, or delete it.")
    if version != _VERSION:
        raise StorageError(f"{path} has format {version}, which is newer. Upgrade llamakv.")
    if manifest.get("kind") != kind:
        raise StorageError(
            f"{path} holds {manifest.get('kind')!r:.40}, not {kind!r}. Choose another path, or "
            "open it with engine.documents() or engine.load_conversation()."
        )
    return manifest


def _check_replaceable(path: Path, kind: str) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if (magic := file.read(len(_MAGIC))) == _MAGIC:
                file.seek(0)
                _read_manifest(path, file, kind)
            if magic in (b"", _MAGIC):
                return
    if path.exists():
        raise StorageError(f"{path} exists, and llamakv did not save it. Choose another path.")


def _unwritable(path: Path, error: OSError) -> StorageError:
    return StorageError(
        f"{path} cannot be written: {error.strerror}. Free space, or save elsewhere."
    )
