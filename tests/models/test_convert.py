"""Conversion. reference.json holds transformers' answers; make_reference.py made it.

Most tests call `prepare_folder`, which is what `resolve` runs in its child process.
"""

import json
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest

from llamakv.core.errors import ModelError
from llamakv.core.progress import LoadCancelled, LoadMonitor
from llamakv.models import store
from llamakv.models.prepare import prepare_folder
from tests.models.checkpoints import (
    PROMPT,
    TEXTS,
    VARIANTS,
    update_json,
    write_checkpoint,
    write_json,
)
from tests.models.loaded import Loaded
from tests.models.resolving import assert_complete, get

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", **VARIANTS["llama3"])


def convert(folder, quant=None, callback=None):
    return prepare_folder(folder, quant, LoadMonitor("model", callback))


def assert_refused(folder, message, quant=None):
    with pytest.raises(ModelError, match=message) as caught:
        convert(folder, quant)
    assert caught.value.stage == "convert"


def assert_matches(path, name, tolerance):
    expected = REFERENCE[name]
    with Loaded(path) as model:
        assert [model.tokenize(text) for text in TEXTS] == expected["ids"]
        logprobs = model.logprobs(model.tokenize(PROMPT))[expected["best"]]
    assert logprobs == pytest.approx(expected["logprobs"], abs=tolerance)


@pytest.mark.parametrize(
    ("repo", "quant", "tolerance"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", ":F16", 0.02), ("distilbert/distilgpt2", "", 0.15)],
)
def test_a_real_model_matches_transformers(repo, quant, tolerance, home):
    assert_matches(get(repo + quant), repo, tolerance)
    shutil.rmtree(home)  # pytest keeps its temporary folders, and this one is large.


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_matches_transformers(variant, tmp_path):
    folder = write_checkpoint(tmp_path / "model", **VARIANTS[variant])
    assert_matches(convert(folder, "F32"), variant, 0.02)


@pytest.mark.parametrize(
    ("quant", "kind", "error"), [(None, "Q8_0", 0.01), ("bf16", "BF16", 0), ("q4_k_m", "Q4_K", 0.1)]
)
def test_each_type_keeps_the_weights_to_its_precision(folder, quant, kind, error):
    events = []
    path = convert(folder, quant, events.append)
    assert_complete(events, "convert")
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert written["blk.0.attn_q.weight"].tensor_type.name == kind
    for exact in gguf.GGUFReader(convert(folder, "F32")).tensors:
        tensor = written[exact.name]
        difference = gguf.dequantize(tensor.data, tensor.tensor_type) - exact.data
        assert np.linalg.norm(difference) <= error * np.linalg.norm(exact.data)
    with Loaded(path) as model:
        assert model.logprobs(model.tokenize(PROMPT)).argmax() == REFERENCE["llama3"]["best"][0]


def test_every_end_token_and_the_sampling_settings_are_carried(folder):
    settings = {"temperature": 0.5, "top_k": 20, "top_p": 1, "repetition_penalty": 1.25}
    write_json(folder / "generation_config.json", settings | {"eos_token_id": [3, 1, 5]})
    with Loaded(convert(folder)) as model:
        assert model.end_tokens() == {1, 3, 5}
        keys = ("temp", "top_k", "top_p", "penalty_repeat")
        assert [float(model.value(f"general.sampling.{key}")) for key in keys] == [0.5, 20, 1, 1.25]
        assert model.value("general.sampling.min_p") is None


def test_chat_templates_are_carried_and_a_file_wins(folder):
    def templates():
        with Loaded(convert(folder)) as model:
            return [model.value(f"tokenizer.chat_template{name}") for name in ("", ".tool_use")]

    assert templates() == [None, None]
    update_json(folder / "tokenizer_config.json", chat_template="inline")
    assert templates() == ["inline", None]
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    update_json(folder / "tokenizer_config.json", chat_template=named)
    assert templates() == ["plain", "tools"]
    (folder / "chat_template.jinja").write_text("filé", "utf-8")
    assert templates() == ["filé", "tools"]


def test_only_a_change_converts_again_and_the_old_file_goes(folder, monkeypatch):
    events = []
    first = convert(folder)
    assert get(folder, events.append) == convert(folder, "q8_0", events.append) == first
    assert not events

    other_type = convert(folder, "F16")
    update_json(folder / "config.json", rope_theta=500)
    second = get(folder)
    monkeypatch.setattr(store, "CONVERTER_VERSION", store.CONVERTER_VERSION + 1)
    third = convert(folder)
    assert [path.exists() for path in (first, second, third, other_type)] == [0, 0, 1, 1]


def test_a_damaged_conversion_is_made_again(folder):
    path = convert(folder)
    whole = path.read_bytes()
    path.write_bytes(whole[:-5000])
    assert get(folder).read_bytes() == whole


def test_processes_that_start_together_convert_once(folder):
    events = [[], [], []]
    with ThreadPoolExecutor(3) as pool:
        (path,) = set(pool.map(lambda own: get(f"{folder}:F32", own.append), events))
    assert sum(map(bool, events)) == 1
    assert_matches(path, "llama3", 0.02)


@pytest.mark.parametrize(("quant", "share"), [("Q8_0", 0.5), ("Q4_K_M", 1)])
def test_a_cancelled_conversion_leaves_nothing(folder, home, quant, share):
    def cancel(progress):
        if progress.current >= share * progress.total:
            raise LoadCancelled

    with pytest.raises(LoadCancelled):
        convert(folder, quant, cancel)
    assert not list(home.rglob("*.gguf"))


def test_memory_does_not_grow_with_a_tensor(tmp_path):
    folder = write_checkpoint(tmp_path / "model", dtype="F16", intermediate_size=16_384)
    tracemalloc.start()
    try:
        convert(folder)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16_384 * 256 * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": None, "model_type": "mamba"}, "its architecture is mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, r"already quantized \(awq\)"),
        ({"hidden_act": "gelu"}, "activation is gelu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling is 'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "sets beta_fast"),
        ({"eos_token_id": [1, 3, 4, 5]}, "cannot hold all of its end tokens"),
        ({"num_hidden_layers": 3}, "weights lack layers.2"),
        ({"num_hidden_layers": 1}, "a tensor that its architecture does not, layers.1"),
        ({"intermediate_size": 96}, r"has the shape \(80, 256\)"),
        ({"vocab_size": 100}, "vocab_size is 100"),
        ({"hidden_size": None}, "malformed"),
    ],
)
def test_what_would_convert_wrongly_is_refused(folder, changes, message):
    update_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "00002.safetensors is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated"),
        (lambda path: path.write_bytes(b"version https://git-lfs"), "git lfs pull"),
        (lambda path: path.write_bytes(path.read_bytes()[:-2] + b"\xff\xff"), "not finite"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'"BF16"', b'"I16" ')), "as I16"),
        (lambda path: path.with_name("tokenizer.json").unlink(), "no tokenizer.json"),
        (lambda path: path.with_name("config.json").write_text("<html>"), "not a JSON object"),
    ],
)
def test_a_damaged_checkpoint_is_refused(folder, home, damage, message):
    damage(folder / "model-00002-of-00002.safetensors")
    assert_refused(folder, message)
    assert not list(home.rglob("*.gguf"))


def test_an_unknown_type_gets_the_choices(folder):
    assert_refused(folder, "The choices are Q8_0, F16", "Q9")


def test_a_store_that_cannot_be_written_names_its_setting(folder, home):
    home.write_text("not a folder")
    assert_refused(folder, "LLAMAKV_HOME")
