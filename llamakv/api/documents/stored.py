"""A searched set's index in its saved file, where a set that fits has its KV."""

import contextlib
import itertools
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from llamakv.api.documents.index import Index, Indexed
from llamakv.api.documents.words import SCHEME, WordTable
from llamakv.api.saved.order import SaveOrder
from llamakv.cache.tiers import envelope
from llamakv.cache.tiers.container import Container
from llamakv.core.store import Chunk
from llamakv.core.waiting import in_thread
from llamakv.worker.port import Port

_SPANS, _VECTORS, _WORDS = (Chunk(b"index " + n, None, 0) for n in (b"spans", b"vectors", b"words"))


async def save(port: Port, path: Path, manifest: Mapping[str, Any], index: Index) -> None:
    """Replace `path` in one step, with the manifest and the index."""
    order = SaveOrder()
    whole = {**manifest, "model": (await port.model_digest()).hex()}
    file = await in_thread(lambda: _write(path, whole, index), Container.close)
    with contextlib.closing(file):
        await in_thread(lambda: file.commit(order.replace))


def _write(path: Path, manifest: Mapping[str, Any], index: Index) -> Container:
    """The file, ready to be committed."""
    documents = index.documents
    listed = [[d.name, n, len(d.spans), d.vectors is not None] for n, d in documents.items()]
    fields = {
        "scheme": SCHEME,
        "passage_tokens": index.passage_tokens,
        "embedder": index.embedder,
        "documents": listed,
    }
    vectors = (d.vectors for d in documents.values() if d.vectors is not None)
    parts = {
        _SPANS: np.array([span for d in documents.values() for span in d.spans], "<i8").tobytes(),
        _WORDS: index.words.dump(documents),
        _VECTORS: b"".join(rows.astype("<f4").tobytes() for rows in vectors),
    }
    with contextlib.ExitStack() as undo:
        file = Container.create(path, {**manifest, "index": fields})
        undo.callback(file.close)
        for chunk, data in parts.items():
            file.write(chunk, envelope.seal(chunk, data, None))
        undo.pop_all()
    return file


def read(
    file: Container, texts: Mapping[str, str], passage_tokens: int, embedder: str | None
) -> tuple[Index, str | None]:
    """As much of a file's index as can be used, and why the rest must be made again."""
    try:
        if (
            "index" not in file.manifest
            or file.manifest["index"]["passage_tokens"] > passage_tokens
        ):
            return Index(passage_tokens), "it was saved with a larger context"
        index = _read(file, texts, passage_tokens)
    except (envelope.DamagedError, sqlite3.Error, LookupError, TypeError, ValueError):
        return Index(passage_tokens), "its index is damaged"
    lacks = any(d.spans and d.vectors is None for d in index.documents.values())
    if embedder is not None and (lacks or embedder != index.embedder):
        return index, "it was saved without this embedder's vectors"
    return index, None


def _read(file: Container, texts: Mapping[str, str], passage_tokens: int) -> Index:
    fields = file.manifest["index"]
    spans = np.frombuffer(_part(file, _SPANS), "<i8").reshape(-1, 2).tolist()
    rows = sum(count for _, _, count, has_vectors in fields["documents"] if has_vectors)
    vectors = np.frombuffer(_part(file, _VECTORS), "<f4").reshape(rows, -1 if rows else 0)
    documents = {}
    first_span = first_row = 0
    for name, number, count, has_vectors in fields["documents"]:
        own = [(start, end) for start, end in spans[first_span : first_span + count]]
        embedded = vectors[first_row : first_row + count] if has_vectors else None
        documents[int(number)] = Indexed(name, texts[name], own, embedded)
        first_span += count
        first_row += count if has_vectors else 0
    if first_span != len(spans):
        raise ValueError("The passages do not add up.")
    # Another Python may make other terms. The table is then filled anew, and the vectors are kept.
    is_same = fields["scheme"] == SCHEME
    words = WordTable(bytes(_part(file, _WORDS)), documents) if is_same else WordTable()
    numbers = itertools.count(max(documents, default=0) + 1)
    return Index(passage_tokens, documents, words, numbers, fields["embedder"])


def _part(file: Container, chunk: Chunk) -> memoryview:
    return envelope.unseal(chunk, file.read(chunk.key) or b"", None)
