"""What version 1 stored keeps opening. The files in `fixtures/v1` must never be changed."""

import contextlib
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

from llamakv.cache.tiers.disk import DiskStore
from tests.engines import ENDLESS, assert_like_cold

V1 = Path(__file__).parent / "fixtures" / "v1"
MODEL = V1 / "model.gguf"
PROMPT = "0123456789" * 27
TEXTS = {"a.md": "Café at noon. 🦙", "b.md": "Two\nlines"}
MESSAGES = [{"role": "system", "content": "Be brief."}] + [
    {"role": role, "content": f"{role} {turn}"}
    for turn in range(6)
    for role in ("user", "assistant")
]
# Another llama.cpp gets the text, and computes the KV again.
SAME_LLAMA_CPP = version("llama-cpp-python") == "0.3.38"


@pytest.mark.parametrize("with_index", [True, False])
def test_a_cache_folder(open_engine, tmp_path, with_index):
    folder = shutil.copytree(V1 / "cache", tmp_path / "cache")
    if not with_index:
        (folder / "llamakv-v1" / "index.sqlite").unlink()
    with contextlib.closing(DiskStore(folder, 0)) as store:
        assert store.verify() == (2, 0)
    engine = open_engine(MODEL, cache_dir=folder)
    result = engine.complete(
        PROMPT, cache_salt="a", max_tokens=3, logprobs=True, **ENDLESS
    ).result()
    assert result.usage.cached_tokens == (269 if SAME_LLAMA_CPP else 0)
    assert_like_cold(engine, PROMPT, result)


def test_a_valkey_server(open_engine, valkey):
    client, raw = valkey.client, bytes.fromhex
    for key, (kind, value) in json.loads((V1 / "valkey.json").read_text()).items():
        if kind == "string":
            client.set(key, raw(value))
        elif kind == "hash":
            client.hset(key, mapping={raw(field): raw(item) for field, item in value.items()})
        else:
            client.zadd(key, {raw(member): score for member, score in value.items()})
    engine = open_engine(MODEL, cache_url=valkey.url, cache_secret="the secret of version 1")
    assert engine.prefill(PROMPT[:20]).result().usage.cached_tokens == (20 if SAME_LLAMA_CPP else 0)
    assert engine.stats().tiers["valkey"].faults == 0


def test_a_document_set(open_engine):
    docs = (engine := open_engine(MODEL)).documents(V1 / "documents.llamakv", create=False)
    assert (docs.texts, docs.rebuilt is None) == (TEXTS, SAME_LLAMA_CPP)
    assert engine.stats().decoded_tokens == (0 if SAME_LLAMA_CPP else docs.token_count)
    assert docs.ask("?", **ENDLESS).result().usage.completion_tokens == 2


def test_a_conversation_that_has_dropped_turns(open_engine):
    chat = (engine := open_engine(MODEL)).load_conversation(V1 / "conversation.llamakv")
    assert chat.messages == MESSAGES
    assert (engine.stats().decoded_tokens == 0, chat.token_count < 128) == (SAME_LLAMA_CPP,) * 2
    assert chat.send("?" * 70, max_tokens=1).result().usage.dropped_tokens > 0
