"""GGUF files and folders on disk."""

import random
import subprocess
import sys
from pathlib import Path

import pytest

from llamakv.core.errors import ModelError
from tests.models.loaded import Loaded
from tests.models.resolving import get, refused, split
from tests.tiny_models import TOKENS, write_tiny


def test_a_path_may_be_relative_or_start_at_home(tiny, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    monkeypatch.setenv("HOME", str(tiny.parent))
    assert get("tiny.gguf") == get("~/tiny.gguf") == get(tiny) == tiny


def test_a_folder_takes_a_tag(tmp_path):
    q4, q8 = (write_tiny("llama", tmp_path / f"m-{tag}.gguf") for tag in ("Q4_K_M", "Q8_0"))
    assert get(tmp_path) == q4
    assert get(f"{tmp_path}:q8_0") == q8


@pytest.mark.parametrize("name", ["models/gone.gguf", "./a/b", "~nobody-here/m", Path("a/b"), "m"])
def test_a_missing_path_is_not_taken_for_a_repository(name, hub):
    refused(name, "resolve", "There is no file or folder")
    assert not hub.requests


def test_an_empty_name_is_not_the_current_folder():
    refused("", "resolve", "does not name a model")


def test_any_shard_names_the_first(tiny, tmp_path):
    first, second = split(tiny, tmp_path / "m.gguf")
    assert get(second) == get(first) == first
    with Loaded(first) as parts, Loaded(tiny) as whole:
        assert parts.logprobs([1, 2, 3]) == pytest.approx(whole.logprobs([1, 2, 3]))


def test_every_shard_must_be_there_whole_and_in_its_place(tiny, tmp_path):
    first, second = split(tiny, tmp_path / "m.gguf")
    second.write_bytes(second.read_bytes()[:-100])
    refused(first, "resolve", "00002-of-00002.gguf is truncated")
    second.write_bytes(first.read_bytes())
    refused(first, "resolve", "do not belong together")
    second.unlink()
    refused(first, "resolve", "00002-of-00002.gguf is missing")
    refused(first.rename(tmp_path / "renamed.gguf"), "resolve", "is one of 2 shards")


@pytest.mark.parametrize("size", [4, 20, 500, 3_000, 100_000, -1])
def test_a_truncated_file_is_refused(tiny, size):
    tiny.write_bytes(tiny.read_bytes()[:size])
    refused(tiny, "resolve", "is truncated")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"\n<!DOCTYPE html><html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'\x10\0\0\0\0\0\0\0{"a":', "a safetensors file"),
        (b"PK\3\4", "not a GGUF file"),
        (b"GGUF\0\0\0\3" + bytes(16), "little-endian"),
        (b"GGUF\3\0\0\0" + bytes(16), "lacks an architecture"),
        (b"GGUF\3\0\0\0" + b"\xff" * 64, "truncated"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    refused(tmp_path / "m.gguf", "resolve", message)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.type": "mmproj"}, "is a multimodal projector"),
        ({"general.type": "adapter"}, "is an adapter"),
        ({"general.alignment": 3}, "its alignment is 3"),
        ({"llama.block_count": 0}, "declares 0 layers"),
        ({"llama.block_count": 513}, "declares 513 layers"),
        ({"llama.expert_count": 4}, "uses 0 of 4 experts"),
        ({"llama.expert_used_count": 2}, "uses 2 of 0 experts"),
        ({"tokenizer.ggml.tokens": [*TOKENS[:-1], "a"]}, "repeats a token"),
    ],
)
def test_a_gguf_that_is_no_sound_model_is_refused(tmp_path, metadata, message):
    refused(write_tiny("llama", tmp_path / "m.gguf", metadata=metadata), "resolve", message)


def test_a_damaged_header_raises_nothing_but_model_error(tiny):
    original, chance, refusals = tiny.read_bytes(), random.Random(0), 0
    for _ in range(300):
        data = bytearray(original)
        data[chance.randrange(7_000)] = chance.randrange(256)
        tiny.write_bytes(data)
        try:
            get(tiny)
        except ModelError:
            refusals += 1
    assert refusals > 100


def test_importing_loads_no_heavy_library():
    code = "import sys, llamakv.models; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"huggingface_hub", "gguf", "llama_cpp"} & set(modules)


def test_a_merged_model_that_kept_a_shards_name_runs(tiny, open_engine):
    engine = open_engine(tiny.rename(tiny.with_name("m-00001-of-00002.gguf")))
    assert engine.complete("a", max_tokens=1).result().usage.completion_tokens == 1


def test_a_url_is_refused_with_the_name_to_use():
    refused("https://huggingface.co/a/b-GGUF/blob/main/c.gguf", "resolve", "as a/b-GGUF")
    refused("http://localhost/c.gguf", "resolve", "is a URL")
