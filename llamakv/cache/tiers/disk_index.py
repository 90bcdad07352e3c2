"""The SQLite index of a cache folder. It holds nothing that the chunk files cannot rebuild."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path

from llamakv.cache.tiers.keys import last_with
from llamakv.cache.tiers.ram import TICK
from llamakv.core.store import Chunk

_BUSY_SECONDS = 10
# In pages of the default size, every key would spill into a page of its own.
_SCHEMA = """
PRAGMA page_size = 8192;
CREATE TABLE chunks (
    name TEXT NOT NULL UNIQUE, key BLOB NOT NULL UNIQUE, parent TEXT, start INTEGER NOT NULL,
    hits INTEGER NOT NULL, size INTEGER NOT NULL, value REAL NOT NULL,
    children INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX by_parent ON chunks (parent);
CREATE INDEX leaves ON chunks (value) WHERE children = 0;
CREATE TABLE totals (size INTEGER NOT NULL, clock REAL NOT NULL);
INSERT INTO totals VALUES (0, 0);
CREATE TRIGGER added AFTER INSERT ON chunks BEGIN
    UPDATE totals SET size = size + new.size;
    UPDATE chunks SET children = children + 1 WHERE name = new.parent;
END;
CREATE TRIGGER removed AFTER DELETE ON chunks BEGIN
    UPDATE totals SET size = size - old.size;
    UPDATE chunks SET children = children - 1 WHERE name = old.parent;
END;
"""
_CHUNKS = """SELECT c.key, p.key, c.start, c.hits, c.size
    FROM chunks c LEFT JOIN chunks p ON p.name = c.parent"""


def name_of(key: bytes) -> str:
    """The name of a chunk's file."""
    return hashlib.sha256(key).hexdigest()[:40]


class Index:
    """One connection, for one thread at a time. Change it only inside `with index.writing()`."""

    def __init__(self, path: Path | None, *, read_only: bool = False) -> None:
        """With no path it is in memory."""
        self.read_only = read_only
        mode = "mode=ro&immutable=1" if read_only else "mode=rw"
        self._db = sqlite3.connect(
            ":memory:" if path is None else f"{path.as_uri()}?{mode}",
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        try:
            self._db.execute("PRAGMA synchronous = OFF")  # A damaged index is rebuilt.
            self._db.execute("PRAGMA secure_delete = ON")  # Keys spell tokens.
        except BaseException:
            self.close()
            raise

    @classmethod
    def build(cls, path: Path, found: Iterable[tuple[Chunk, int]]) -> set[str]:
        """Make a new index file, and `fill` it."""
        path.touch(0o600)
        with contextlib.closing(cls(path)) as index:
            names = index.fill(found)
            index._db.execute("PRAGMA journal_mode = WAL")
        return names

    @classmethod
    def is_sound(cls, path: Path) -> bool:
        try:
            with contextlib.closing(cls(path)) as index:
                index.size()
                return index._db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        except sqlite3.DatabaseError as error:
            return error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_BUSY)

    def fill(self, found: Iterable[tuple[Chunk, int]]) -> set[str]:
        """List the chunks that hang together, given least valuable first. Returns their names."""
        children: dict[bytes | None, list[tuple[Chunk, int, int]]] = {}
        for age, (chunk, size) in enumerate(found):
            children.setdefault(chunk.parent, []).append((chunk, size, age))
        count = sum(map(len, children.values()))
        reached = children.pop(None, [])
        self._db.executescript(_SCHEMA)
        with self.writing():
            for chunk, size, age in reached:
                self._insert(chunk, size, age / count - 1)
                reached += children.pop(chunk.key, [])
        return {name_of(chunk.key) for chunk, _, _ in reached}

    def writing(self) -> sqlite3.Connection:
        """A transaction, during which no other thread or process changes the folder."""
        self._db.execute("BEGIN IMMEDIATE")
        return self._db

    def around(self, key: bytes) -> list[Chunk]:
        sides = ("c.key <= ? ORDER BY c.key DESC", "c.key > ? ORDER BY c.key")
        queries = (f"{_CHUNKS} WHERE {side} LIMIT 1" for side in sides)
        return [Chunk(*row[:4]) for query in queries for row in self._db.execute(query, [key])]

    def everything(self) -> list[tuple[Chunk, int]]:
        return [(Chunk(*row[:4]), row[4]) for row in self._db.execute(_CHUNKS)]

    def values(self) -> dict[str, float]:
        """What each chunk is worth, by name."""
        return dict(self._db.execute("SELECT name, value FROM chunks").fetchall())

    def has(self, key: bytes) -> bool:
        query = "SELECT 1 FROM chunks WHERE name = ?"
        return bool(self._db.execute(query, [name_of(key)]).fetchall())

    def size(self) -> int:
        return int(self._db.execute("SELECT size FROM totals").fetchall()[0][0])

    def add(self, chunk: Chunk, size: int, budget: int) -> None:
        self._insert(chunk, size, self._advance(size / budget) + chunk.worth)

    def touch(self, chunks: Sequence[Chunk]) -> None:
        clock = self._advance(TICK)
        self._db.executemany(
            "UPDATE chunks SET hits = ?, value = ? WHERE name = ?",
            [(chunk.hits, clock + chunk.worth, name_of(chunk.key)) for chunk in chunks],
        )

    def evict(self, budget: int, spare: bytes | None = None) -> list[str]:
        """Remove the least valuable leaves, but not `spare`, down to the budget if possible."""
        query = "SELECT name FROM chunks WHERE children = 0 AND name != ? ORDER BY value LIMIT 1"
        names: list[str] = []
        while self.size() > budget and (
            rows := self._db.execute(query, [name_of(spare or b"")]).fetchall()
        ):
            self._db.execute("DELETE FROM chunks WHERE name = ?", rows[0])
            names += rows[0]
        if self.size() > budget:  # Next to nothing is left by now, unless a count is damaged.
            self.recount()
        return names

    def recount(self) -> None:
        self._db.execute("UPDATE totals SET size = (SELECT coalesce(sum(size), 0) FROM chunks)")
        children = "(SELECT count(*) FROM chunks c WHERE c.parent = chunks.name)"
        self._db.execute(f"UPDATE chunks SET children = {children} WHERE children != {children}")

    def delete(self, prefix: bytes) -> list[str]:
        rows = self._db.execute(
            """WITH RECURSIVE doomed(name) AS (
                SELECT name FROM chunks WHERE key BETWEEN ? AND ?
                UNION SELECT c.name FROM chunks c JOIN doomed ON c.parent = doomed.name
            ) SELECT name FROM doomed""",
            [prefix, last_with(prefix)],
        ).fetchall()
        self._db.executemany("DELETE FROM chunks WHERE name = ?", rows)
        return [name for (name,) in rows]

    def scrub(self) -> None:
        """Empty the write-ahead log, which still holds the keys of deleted rows."""
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def close(self) -> None:
        self._db.close()

    def _advance(self, by: float) -> float:
        self._db.execute("UPDATE totals SET clock = clock + ?", [by])
        return float(self._db.execute("SELECT clock FROM totals").fetchall()[0][0])

    def _insert(self, chunk: Chunk, size: int, value: float) -> None:
        parent = chunk.parent and name_of(chunk.parent)
        self._db.execute(
            "INSERT INTO chunks VALUES (?, ?, ?, ?, ?, ?, ?, 0)",
            [name_of(chunk.key), chunk.key, parent, chunk.start, chunk.hits, size, value],
        )
