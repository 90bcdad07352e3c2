"""Models that Ollama or LM Studio has downloaded."""

import json

import pytest

from llamakv import ModelError
from llamakv.models.info import name_of
from tests.models.other_apps import LIBRARY, add_to_lm_studio, add_to_ollama
from tests.models.resolving import get, refused
from tests.tiny_models import write_tiny


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    return tmp_path / ".ollama" / "models"


def test_ollamas_names_are_read_as_it_reads_them(store, tiny, tmp_path, monkeypatch):
    for path, names in {
        f"{LIBRARY}/tiny3.2/latest": ["tiny3.2", "Tiny3.2:latest", "ollama:library/tiny3.2"],
        f"{LIBRARY}/tiny3.2/1b": ["tiny3.2:1b", "ollama:tiny3.2:1b"],
        "registry.ollama.ai/ann/tiny3.2/latest": ["ollama:ann/tiny3.2"],
        "hf.co/Ann/Tiny-GGUF/Q4_K_M": ["hf.co/ann/tiny-gguf:q4_k_m"],
    }.items():
        blob = add_to_ollama(store, path, model=tiny.read_bytes() + path.encode())["model"]
        assert [(name_of(name), get(name)) for name in names] == [(name, blob) for name in names]
    monkeypatch.setenv("OLLAMA_MODELS", f'"{tmp_path / "moved"}"')
    refused("ollama:tiny3.2", "resolve", "no 'tiny3.2' in .*moved. Run `ollama pull`")
    store.rename(tmp_path / "moved")
    assert get("tiny3.2").is_relative_to(tmp_path / "moved")


def test_an_ollama_model_runs_with_its_projector_system_text_and_parameters(
    store, pair, open_engine
):
    [projector] = pair().parent.glob("*mmproj*")
    add_to_ollama(
        store,
        f"{LIBRARY}/tiny-eyes/latest",
        model=pair().read_bytes(),
        projector=projector.read_bytes(),
        system=b"Be brief.",
        params=json.dumps({"temperature": 0, "num_ctx": 64, "top_k": "many"}).encode(),
        template=b"{{ .Prompt }}",
    )
    engine, plain = open_engine("tiny-eyes", trial_run=False), open_engine(pair(), trial_run=False)
    ours = engine.chat("Hi", max_tokens=12).result()
    meant = plain.chat("Hi", max_tokens=12, system="Be brief.", temperature=0).result()
    assert (ours.text, ours.usage.prompt_tokens) == (meant.text, meant.usage.prompt_tokens)
    assert engine.conversation().messages == [{"role": "system", "content": "Be brief."}]
    assert engine.media == plain.media != ()


def test_an_ollama_model_that_cannot_run_says_why(store, tiny, tmp_path, open_engine):
    def variant(kind, **metadata):
        return write_tiny(kind, tmp_path / "variant.gguf", metadata=metadata).read_bytes()

    weights, other = tiny.read_bytes(), "Use a GGUF build of it from Hugging Face"
    for layers, words in [
        ({"model": variant("llama", **{"llama.block_count": 1})}, f"number of tensors.*{other}"),
        ({"model": weights.replace(b"llama", b"llamx")}, f"architecture: 'llamx'.*{other}"),
        ({"model": variant("gemma3", **{"gemma3.rope.global.freq_base": 1e6})}, f"RoPE.*{other}"),
        ({"tensor": b"t"}, f"safetensors.*{other}"),
        ({"model": weights[:-100]}, "is truncated.* bytes. Run `ollama pull odd:latest`"),
        ({"model": weights, "params": b"{"}, "settings that cannot be read"),
        ({"model": weights, "adapter": b"a"}, "LoRA adapter"),
        ({}, "cloud model"),
    ]:
        add_to_ollama(store, f"{LIBRARY}/odd/latest", **layers)
        with pytest.raises(ModelError, match=f"Ollama's odd:latest.*{words}"):
            open_engine("odd", trial_run=False)
    add_to_ollama(store, f"{LIBRARY}/odd/latest", model=weights)["model"].unlink()
    refused("odd", "resolve", "lacks its file")


def test_lm_studios_folder_is_found_wherever_it_was_moved(tiny, tmp_path, hub):
    def holds(folder):
        repo = add_to_lm_studio(folder, "Ann/Tiny-GGUF", tiny, "t-Q4_K_M.gguf", "t-Q8_0.gguf")
        assert get("lmstudio:ann/tiny-gguf") == get("Ann/Tiny-GGUF") == repo / "t-Q4_K_M.gguf"
        assert get("Ann/Tiny-GGUF:q8_0") == repo / "t-Q8_0.gguf"

    holds(tmp_path / ".lmstudio" / "models")
    holds(tmp_path / ".cache" / "lm-studio" / "models")
    (tmp_path / ".lmstudio-home-pointer").write_text(f"{tmp_path / 'app'}\n")
    holds(tmp_path / "app" / "models")
    disk = tmp_path / "a disk"
    (tmp_path / "app" / "settings.json").write_text(json.dumps({"downloadsFolder": str(disk)}))
    holds(disk)
    add_to_lm_studio(disk, "ann/mlx", tiny, "model.safetensors", "config.json")
    refused("lmstudio:ann/mlx", "resolve", "MLX, which llama.cpp cannot read")
    refused("lmstudio:ann/tiny-gguf:Q6_K", "resolve", "as in lmstudio:Ann/Tiny-GGUF:Q4_K_M")
    refused("lmstudio:ann/none", "resolve", "LM Studio has no 'ann/none' in .*a disk")
    assert hub.requests == []
