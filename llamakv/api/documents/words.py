"""Find passages by their words, with SQLite's FTS5."""

import sqlite3
import threading
import unicodedata
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import regex

SCHEME = f"3 {unicodedata.unidata_version}"
"""Covers all that turns text into terms. A row can be deleted only by giving the same terms."""

Hit = tuple[int, int]
"""A document's number, and a passage's place in it."""

_TABLE = """
CREATE VIRTUAL TABLE words USING fts5(
    text, content='', tokenize="porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
)
"""
_INSERT = "INSERT INTO words(rowid, text) VALUES (?, ?)"
_DELETE = "INSERT INTO words(words, rowid, text) VALUES ('delete', ?, ?)"
_PLACES = 1 << 32
_ROWS_AT_ONCE = 2048
_MOST_QUERY_TERMS = 256
_WORD = regex.compile(r"[\p{L}\p{N}\p{M}]+")
# These scripts put no space between words, or in Korean before particles. Many of their words have
# two characters, so pairs are indexed, where FTS5's own trigrams would miss those.
_UNSPACED = regex.compile(
    r"[[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
    r"&&[\p{L}\p{M}]]+",
    regex.VERSION1,
)
_HYPHENATED = regex.compile(r"\b(\p{L}++)-(?=(\p{L}+))")
# FTS5 takes accents only off Latin letters, and not the strokes of these.
_PLAINER = str.maketrans("łøđ\u0451", "lod\u0435", "\xad")
_OPTIONAL_MARKS = regex.compile(r"(?<=[\p{Greek}\p{Arabic}\p{Hebrew}])\p{Mn}+")


class Searchable(Protocol):
    def search_texts(self) -> list[str]:
        """The text by which each of its passages is found."""


class WordTable:
    """The words of documents, each under a number that is never given to another.

    Each search says which documents count, and adds any that are missing. So a change that fails or
    is cancelled needs no undoing. Any thread may use it.
    """

    def __init__(self, data: bytes = b"", held: Mapping[int, Searchable] | None = None) -> None:
        """`data` is what `dump` gave for the documents in `held`."""
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._database.close).atexit = False
        self._held = dict(held or {})
        self._lock = threading.RLock()
        if data:
            self._database.deserialize(data)
            self._database.execute("SELECT rowid FROM words WHERE words MATCH 'a' LIMIT 1")
        else:
            self._database.execute(_TABLE)

    def add(self, documents: Mapping[int, Searchable]) -> None:
        """Those that it lacks, a few at a time, so that searches get in between."""
        missing = sorted(documents.keys() - self._held.keys(), reverse=True)
        while missing:
            with self._lock, self._database:
                rows = 0
                while missing and rows < _ROWS_AT_ONCE:
                    if (number := missing.pop()) not in self._held:
                        added = self._database.executemany(
                            _INSERT, _rows(number, documents[number])
                        )
                        self._held[number] = documents[number]
                        rows += added.rowcount

    def keep_only(self, numbers: Iterable[int]) -> None:
        with self._lock, self._database:
            for number in sorted(self._held.keys() - numbers):
                self._database.executemany(_DELETE, _rows(number, self._held.pop(number)))

    def search(
        self, documents: Mapping[int, Searchable], query: str, count: int
    ) -> dict[Hit, float]:
        """The best passages of these documents, in order, with their BM25 scores."""
        # The question usually comes last, after any text that was pasted.
        terms = list(dict.fromkeys(reversed(_WORD.findall(_terms(query).lower()))))
        phrases = [
            f'"{term}"*' if len(term) == 1 and _UNSPACED.match(term) else f'"{term}"'
            for term in terms[:_MOST_QUERY_TERMS]
        ]
        hits: dict[Hit, float] = {}
        if not phrases:
            return hits
        with self._lock:
            self.add(documents)
            # SQLite sorts much faster with a limit, but then none of the rows may be left out.
            limit = count if len(self._held) == len(documents) else -1
            rows = self._database.execute(
                "SELECT rowid, bm25(words) AS cost FROM words WHERE words MATCH ? "
                "ORDER BY cost, rowid LIMIT ?",
                (" OR ".join(phrases), limit),
            ).fetchall()
        for row, cost in rows:
            if row // _PLACES in documents and len(hits) < count:
                hits[divmod(row, _PLACES)] = -cost
        return hits

    def dump(self, documents: Mapping[int, Searchable]) -> bytes:
        """The table of exactly these documents, with no trace of the words of any other."""
        with self._lock:
            self.add(documents)
            self.keep_only(documents)
            with self._database:
                self._database.execute("INSERT INTO words(words) VALUES ('optimize')")
            self._database.execute("VACUUM")
            return self._database.serialize()


def _rows(number: int, document: Searchable) -> Iterator[tuple[int, str]]:
    return enumerate(map(_terms, document.search_texts()), number * _PLACES)


def _terms(text: str) -> str:
    # A PDF may not tell whether a hyphen only breaks a word, so the whole word is a term too.
    text = " ".join([text, *(start + end for start, end in _HYPHENATED.findall(text))])
    if text.isascii():
        return text
    plain = unicodedata.normalize("NFKC", text.encode(errors="replace").decode())
    plain = unicodedata.normalize("NFD", plain.casefold().translate(_PLAINER))
    plain = unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", plain))
    return _UNSPACED.sub(lambda run: _pairs(run[0]), plain)


def _pairs(run: str) -> str:
    return f" {' '.join(run[n : n + 2] for n in range(max(1, len(run) - 1)))} "
