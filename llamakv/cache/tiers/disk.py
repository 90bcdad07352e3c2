"""A store in a folder, which several processes may share."""

import contextlib
import errno
import os
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from llamakv.cache.tiers import envelope
from llamakv.cache.tiers.buffers import Buffers
from llamakv.cache.tiers.disk_index import Index, name_of
from llamakv.cache.tiers.folder import Folder, is_full
from llamakv.cache.tiers.keys import TENANT
from llamakv.core.store import Chunk

T = TypeVar("T")

_LONGEST_WRITE_SECONDS = 30


class DiskStore:
    """One file for each chunk, evicted by the rule of `RamStore`.

    Files come and go inside the index's transactions. A process that is killed in one leaves an
    unlisted file, which `verify` removes, or a row with no file, which is a miss. Nothing is
    synced: after a power cut, checksums find what did not reach the disk.
    """

    name = "disk"

    def __init__(self, cache_dir: Path, budget: int) -> None:
        self.folder = Folder(cache_dir)
        self._budget = budget
        self._buffers = Buffers()
        self.label: tuple[bytes, str] | None = None
        """The digest and name of the model whose chunks are written, for listings."""

    def around(self, key: bytes) -> list[Chunk]:
        return self._ask(lambda index: index.around(key))

    def read(self, key: bytes) -> memoryview | None:
        path = self.folder.path_of(name_of(key))
        try:
            with path.open("rb") as file:
                data = self._buffers.lend(os.fstat(file.fileno()).st_size)
                return data[: file.readinto(data)]
        except OSError as error:
            if error.errno in (errno.EIO, errno.EACCES, errno.EISDIR):
                raise envelope.DamagedError(f"its file is unreadable ({error.strerror})") from error
            if error.errno != errno.ENOENT:
                raise
        # An eviction removes the file before it commits, so wait for any that is under way.
        if self._change(lambda index: index.has(key) and not path.exists()):
            raise envelope.DamagedError("its file is missing")
        return None

    def write(self, chunk: Chunk, data: bytes) -> bool:
        def add(index: Index, draft: Path) -> bool:
            if index.has(chunk.key):
                return True
            if chunk.parent is not None and not index.has(chunk.parent):
                return False
            self.folder.remove(index.evict(self._budget - len(data), spare=chunk.parent))
            if index.size() + len(data) > self._budget:
                return False
            index.add(chunk, len(data), self._budget)
            path = self.folder.path_of(name_of(chunk.key))
            for folder in (path.parent.parent, path.parent):
                folder.mkdir(0o700, exist_ok=True)
            draft.replace(path)
            return True

        if len(data) > self._budget:
            return False
        self.size()  # Makes the folder.
        if self.label is not None:
            self.folder.name_model(*self.label)
        with self.folder.draft() as draft:
            draft.write_bytes(data)
            return self._change(lambda index: add(index, draft))

    def touch(self, chunks: Sequence[Chunk]) -> None:
        self._change(lambda index: index.touch(chunks))

    def delete(self, prefix: bytes) -> None:
        if len(prefix) <= TENANT.stop:  # What a killed process left may be the tenant's too.
            self._free(lambda index: index.delete(prefix))
        else:
            self._change(lambda index: self.folder.remove(index.delete(prefix)))
            self._ask(Index.scrub)

    def size(self) -> int:
        return self._ask(Index.size)

    def close(self) -> None:
        self.folder.close()

    def everything(self) -> list[tuple[Chunk, int]]:
        """Each chunk with its size."""
        return self._without_room(lambda: self._ask(Index.everything), Index.everything)

    def prune(self, budget: int) -> None:
        self._free(lambda index: index.evict(budget))

    def verify(self) -> tuple[int, int]:
        """Read everything, and remove what is damaged. Returns the chunks read and the bad ones."""
        chunks = [chunk for chunk, _ in self.everything()]
        damaged = []
        for chunk in chunks:
            try:
                if (data := self.read(chunk.key)) is not None:
                    envelope.unseal(chunk, data, None)
            except envelope.DamagedError:
                damaged.append(chunk)
        self._free(lambda index: [name for chunk in damaged for name in index.delete(chunk.key)])
        return len(chunks), len(damaged)

    def _free(self, take_out: Callable[[Index], list[str]]) -> None:
        """Remove what a function takes out of the index, and all unlisted files. Needs no room."""

        def remove(index: Index) -> None:
            self.folder.remove(take_out(index))
            listed = {name_of(chunk.key) for chunk, _ in index.everything()}
            self.folder.remove({path.name for path in self.folder.files()} - listed)
            index.recount()

        def remove_and_scrub() -> None:
            self._change(remove)
            self._ask(Index.scrub)

        self.folder.remove_drafts(_LONGEST_WRITE_SECONDS)
        self._without_room(remove_and_scrub, remove)

    def _without_room(self, usual: Callable[[], T], instead: Callable[[Index], T]) -> T:
        """Do the usual, or if the disk is too full for that, use an index in memory."""
        try:
            return usual()
        except (OSError, sqlite3.OperationalError) as error:
            if not (is_full(error) and os.access(self.folder.root, os.W_OK)):
                raise
        with self.folder.index_in_memory() as index:
            return instead(index)

    def _ask(self, question: Callable[[Index], T]) -> T:
        with contextlib.suppress(envelope.DamagedError), self.folder.index() as index:
            return question(index)
        with self.folder.index() as index:
            return question(index)

    def _change(self, change: Callable[[Index], T]) -> T:
        def in_transaction(index: Index) -> T:
            with index.writing():
                return change(index)

        return self._ask(in_transaction)
