"""Saved files, stored chunks and GGUF headers."""

import contextlib
import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakv import BlockingEngine, InvalidRequestError, ModelError, StorageError
from llamakv.cache.tiers import envelope
from llamakv.cache.tiers.container import Container
from llamakv.core.gguf_header import read_header
from llamakv.core.store import Chunk
from llamakv.models.check import check_gguf
from llamakv.models.shape import read_shape
from tests.engines import check_cache
from tests.fuzz.generated import damaged, examples
from tests.test_formats import MODEL, V1

HEADER = struct.Struct("<8sHQ32s")
SAVED = {kind: (V1 / f"{kind}.llamakv").read_bytes() for kind in ("conversation", "documents")}


@pytest.fixture(scope="module")
def reader():
    with BlockingEngine(MODEL, n_threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "file"


def use(engine, kind, path, data):
    path.write_bytes(data)
    engine.reset()
    with contextlib.suppress(StorageError, InvalidRequestError):
        if kind == "documents":
            reply = engine.documents(path, create=False).ask("?", max_tokens=1)
        else:
            reply = engine.load_conversation(path).send("?" * 70, max_tokens=1)
        assert reply.result().usage.completion_tokens <= 1
    assert engine.health()
    check_cache(engine)


def parts(kind):
    end = HEADER.size + HEADER.unpack_from(SAVED[kind])[2]
    return json.loads(SAVED[kind][HEADER.size : end]), SAVED[kind][end:]


@pytest.mark.parametrize("kind", SAVED)
@examples(25)
@given(data=st.data())
def test_a_damaged_file_opens_or_is_refused(reader, path, kind, data):
    within = data.draw(st.sampled_from([60, len(SAVED[kind]) - len(parts(kind)[1]) + 300, None]))
    use(reader, kind, path, data.draw(damaged(SAVED[kind], within)))


def test_a_manifest_over_the_limit_is_neither_written_nor_read(path, monkeypatch):
    monkeypatch.setattr("llamakv.cache.tiers.container._LONGEST_MANIFEST", 100)
    with pytest.raises(StorageError, match="over 100 bytes"):
        Container.create(path, parts("documents")[0])
    with pytest.raises(StorageError, match="damaged"):
        Container.open(V1 / "documents.llamakv", "documents")


CHUNK = Chunk(b"k" * 61, b"p" * 61, 3)
SEALED = envelope.seal(CHUNK, b"state" * 9, None)


@examples(100)
@given(damaged(SEALED).filter(SEALED.__ne__))
def test_a_changed_chunk_is_never_taken(data):
    with pytest.raises(envelope.DamagedError):
        envelope.unseal(CHUNK, data, None)


@examples(80)
@given(data=st.data())
def test_a_damaged_gguf_header_is_read_or_refused(path, data):
    with MODEL.open("rb") as file:
        file.seek(4)
        header = read_header(file)
    end = header.file_size - sum(size for _, _, size in header.tensors)
    path.write_bytes(data.draw(damaged(MODEL.read_bytes(), data.draw(st.sampled_from([900, end])))))
    with contextlib.suppress(ModelError):
        assert check_gguf(path) == path
        assert read_shape(path) is not None
