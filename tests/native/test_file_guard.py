"""A model's file is written to while it is loaded. Unguarded, most of these end the test run."""

import os
import shutil
import subprocess
import threading

import gguf
import psutil
import pytest

from llamakv import ModelError
from llamakv.native import file_guard, lease
from llamakv.native.library import lib
from llamakv.native.quantize import quantize
from tests.engines import random_tokens, until
from tests.tiny_adapters import write_adapter, write_merged
from tests.tiny_models import write_tiny
from tests.tiny_projectors import picture, write_pair, write_projector

PROMPT = random_tokens(80)


@pytest.fixture
def model(tmp_path):
    return write_tiny("llama", tmp_path / "model.gguf")


@pytest.fixture
def other(model):
    """Other weights of the same shape."""
    return write_merged(model, model.with_name("other.gguf"), {0: 2.0})


@pytest.fixture
def no_lease(monkeypatch):
    """As when the file is another user's."""
    monkeypatch.setattr(lease, "take", lambda descriptor: False)


def cp(source, target):
    subprocess.run(["cp", source, target], check=True)


def rewrite_in_place(source, target):
    """No size and no modification time gives this away."""
    status = target.stat()
    with target.open("r+b") as file:
        file.write(source.read_bytes())
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


WRITES = [cp, rewrite_in_place, lambda source, target: os.truncate(target, 100)]
each_write = pytest.mark.parametrize("write", WRITES, ids=["cp", "in place", "truncate"])


def answer(engine, **options):
    options = {"max_tokens": 3, "temperature": 0, "logprobs": True, "ignore_eos": True} | options
    return [step.logprob for step in engine.complete(PROMPT, **options).result().logprobs]


def like(logprobs):
    return pytest.approx(logprobs, abs=0.02)


def during_next_step(monkeypatch, action):
    decode = lib.llama_decode

    def once(*arguments):
        monkeypatch.setattr(lib, "llama_decode", decode)
        action()
        return decode(*arguments)

    monkeypatch.setattr(lib, "llama_decode", once)


@each_write
def test_an_engine_carries_on_with_the_old_weights(open_engine, model, other, write, tmp_path):
    original = shutil.copy(model, tmp_path / "original.gguf")
    expected = like(answer(open_engine(original)))
    assert answer(open_engine(other)) != expected
    with open_engine(model, cache_dir=tmp_path / "kv") as engine:
        write(other, model)
        assert answer(engine) == expected
    later = open_engine(original, cache_dir=tmp_path / "kv")
    assert answer(later) == expected
    assert later.stats().cached_tokens > 0


def test_two_engines_carry_on_and_a_third_gets_the_new_weights(open_engine, model, other, caplog):
    engines = [open_engine(model), open_engine(model, kernels="llama.cpp")]
    old, new = (like(answer(each, cache=False)) for each in (engines[0], open_engine(other)))
    for _ in range(2):
        cp(other, model)
    third = open_engine(model)
    assert [answer(each) for each in (*engines, third)] == [old, old, new]
    assert caplog.text.count("carries on from a copy") == 1


def test_a_step_that_is_under_way_survives(open_engine, model, tmp_path, monkeypatch):
    quantize(model, packed := tmp_path / "packed.gguf", "Q8_0", 1)
    engine = open_engine(packed)
    expected = like(answer(engine, cache=False))
    during_next_step(monkeypatch, lambda: os.truncate(packed, 0))
    assert answer(engine) == expected
    assert len(engine.embed(["words"]).vectors) == 1


def test_shards_and_a_draft_model_are_guarded(open_engine, model, other, tmp_path, caplog):
    reader = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(tmp_path / "split.gguf", "llama", split_max_tensors=12)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    shards = sorted(tmp_path.glob("split-*"))
    assert len(shards) == 2
    engine = open_engine(shards[0], draft_model=str(other))
    for path in (*shards, other):
        os.truncate(path, 0)
    assert answer(engine, max_tokens=30) == like(answer(open_engine(model), max_tokens=30))
    assert caplog.text.count("carries on from a copy") == 3


def test_adapters_and_projectors_are_read_and_so_need_no_file(open_engine, tmp_path):
    model, projector = write_pair("plain", tmp_path), tmp_path / "mmproj-F16.gguf"
    adapter = write_adapter(model, tmp_path / "adapter.gguf")
    messages = [{"role": "user", "content": [picture(), "What is it?"]}]

    def look(engine):
        result = engine.chat(messages, max_tokens=1, temperature=0, logprobs=True).result()
        return result.logprobs[0].logprob

    options = {"projector": projector, "adapters": {"a": adapter}, "defaults": {"adapter": "a"}}
    expected = look(open_engine(model, **options))
    with open_engine(model, cache_dir=tmp_path / "kv", **options) as engine:
        write_projector("mlp", projector, seed=1)
        write_adapter(model, adapter, seed=1)
        assert look(engine) == pytest.approx(expected, abs=0.02)
    later = open_engine(model, cache_dir=tmp_path / "kv", **options)
    assert look(later) != pytest.approx(expected, abs=0.02)
    assert later.stats().cached_tokens == 0


def test_with_no_room_for_a_copy_it_fails_and_stores_nothing(
    open_engine, model, tmp_path, monkeypatch
):
    original = shutil.copy(model, tmp_path / "original.gguf")
    monkeypatch.setattr(lease, "copy_before", lambda *_: None)
    with open_engine(model, cache_dir=tmp_path / "kv") as engine:
        during_next_step(monkeypatch, lambda: os.truncate(model, 0))
        with pytest.raises(ModelError, match="changed while it was in use"):
            answer(engine)
    assert (
        open_engine(original, cache_dir=tmp_path / "kv")
        .prefill(PROMPT)
        .result()
        .usage.cached_tokens
        == 0
    )


@each_write
@pytest.mark.usefixtures("no_lease")
def test_without_a_lease_every_later_call_fails(open_engine, model, other, write):
    engine, embedder = open_engine(model), open_engine(model)
    write(other, model)
    for call in (lambda: answer(engine), lambda: answer(engine), lambda: embedder.embed(["a"])):
        with pytest.raises(ModelError, match=r"model\.gguf changed while it was in use"):
            call()
    assert not engine.health()
    assert not embedder.health()


@pytest.mark.usefixtures("no_lease")
def test_without_a_lease_a_spoilt_step_is_not_stored(
    open_engine, model, other, tmp_path, monkeypatch
):
    original = shutil.copy(model, tmp_path / "original.gguf")
    with open_engine(model, cache_dir=tmp_path / "kv") as engine:
        during_next_step(monkeypatch, lambda: rewrite_in_place(other, model))
        with pytest.raises(ModelError, match="changed"):
            engine.prefill(PROMPT).result()
    later = open_engine(original, cache_dir=tmp_path / "kv")
    assert later.prefill(PROMPT).result().usage.cached_tokens == 0


@pytest.mark.parametrize("leased", [True, False])
def test_what_changes_no_byte_does_no_harm(open_engine, model, other, request, leased):
    if not leased:
        request.getfixturevalue("no_lease")
    engine = open_engine(model)
    expected = like(answer(engine, cache=False))
    moved = model.with_name("moved.gguf")
    for change in (
        lambda: model.chmod(0o400),
        lambda: os.link(model, model.with_name("link.gguf")),
        lambda: model.rename(moved),
        lambda: other.replace(moved),
    ):
        change()
        assert answer(engine, cache=False) == expected


@pytest.mark.usefixtures("no_lease")
def test_weights_that_were_read_do_not_depend_on_the_file(open_engine, model):
    engine = open_engine(model, use_mmap=False)
    expected = like(answer(engine, cache=False))
    os.truncate(model, 0)
    assert answer(engine) == expected


def test_a_load_gives_way_to_a_writer(open_engine, model, other):
    writer = threading.Thread(target=cp, args=(other, model))

    def on_progress(progress):
        if progress.stage == "load" and writer.ident is None:
            writer.start()
            until(lambda: any(file.writer_waits for file in file_guard._files.values()))

    with pytest.raises(ModelError, match="changed"):
        open_engine(model, on_progress=on_progress)
    writer.join()
    assert model.read_bytes() == other.read_bytes()


def test_a_file_that_is_swapped_during_the_load_gets_no_old_digest(open_engine, model, other):
    def on_progress(progress):
        if progress.stage == "load" and other.exists():
            other.replace(model)

    with pytest.raises(ModelError, match="changed"):
        open_engine(model, on_progress=on_progress)


def test_packed_weights_are_not_held_twice(open_engine, real_model, tmp_path):
    model = shutil.copy(real_model, tmp_path / "real.gguf")
    open_engine(model, n_ctx=256)
    (mapped,) = (each for each in psutil.Process().memory_maps() if each.path == str(model))
    assert mapped.rss < mapped.size / 20


def test_a_closed_engine_holds_no_writer_up(open_engine, model):
    with open_engine(model), pytest.raises(BlockingIOError):
        os.open(model, os.O_WRONLY | os.O_NONBLOCK)
    open_engine(model).close()
    os.close(os.open(model, os.O_WRONLY | os.O_NONBLOCK))
