"""`llamakv list`, `show` and `rm`."""

import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from llamakv import ModelError
from llamakv.cli.commands import app
from llamakv.models import locate, prepare
from llamakv.models.names import HubName
from tests.models.checkpoints import write_checkpoint
from tests.models.other_apps import LIBRARY, add_to_lm_studio, add_to_ollama
from tests.models.resolving import get, split
from tests.tiny_models import CHATML


def prepare_here(monitor, kind, source, quant, *rest):
    """What the child process does, without the seconds that it takes to start."""
    if kind == "folder":
        return prepare.prepare_folder(Path(source), quant, monitor)
    return prepare.prepare_repository(HubName(source, quant, rest[0]), rest[1], monitor)


@pytest.fixture
def run(hub, tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in a home of its own. `typed` makes stdin a terminal."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache / "hub"))
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    url = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(locate, "run_in_child", prepare_here)

    def run_(*arguments, typed=None, status=0):
        keyboard = io.StringIO(typed)
        keyboard.isatty = lambda: typed is not None
        monkeypatch.setattr(sys, "stdin", keyboard)
        command, bound, _ = app.parse_args([*map(str, arguments)], exit_on_error=False)
        assert command(*bound.args, **bound.kwargs) == status
        return capsys.readouterr().out

    return run_


def listed(run):
    rows = [re.split(r"\s{2,}", line) for line in run("list").splitlines()[1:]]
    return {name: (size, origin) for name, size, _, origin in rows}


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def test_rm_deletes_what_it_says_and_keeps_what_is_shared_or_the_users(
    run, hub, tiny_model, tmp_path
):
    small, large = (tiny_model(kind).read_bytes() for kind in ("mamba", "llama"))
    repo = {"m-Q4_K_M.gguf": small, "m-Q8_0.gguf": large, "mmproj-F16.gguf": b"p" * 50_000}
    hub.publish("o/r", repo)
    q4, q8 = get("o/r"), get("o/r:Q8_0")
    (own := tmp_path / "own.gguf").write_bytes(b"mine")
    (link := q4.with_name("mtp-m-Q8_0.gguf")).symlink_to(own)
    for record in (tmp_path / "home" / "names").iterdir():  # As the first release wrote them.
        facts = json.loads(record.read_text())
        record.write_text(json.dumps({key: facts[key] for key in ("repo", "path")}))
    assert listed(run) == {
        "o/r": (f"{(len(small) + 50_004) / 1e3:.1f}KB", "Hugging Face"),
        "o/r:Q8_0": (f"{(len(large) + 50_004) / 1e3:.1f}KB", "Hugging Face"),
    }

    before = files(tmp_path)
    said = run("rm", "o/r:q4_k_m", "--dry-run")
    assert re.findall(r"B  (/.*)", said) == [str(q4)]
    assert run("rm", "o/r", typed="\n", status=1) == said
    with pytest.raises(ModelError, match="These are: o/r, o/r:Q8_0"):
        run("rm", "o/r", "o/r:Q6_K")
    assert files(tmp_path) == before

    blob = q4.resolve()
    assert run("rm", "o/r", typed="y\n").startswith(said)
    assert {path for path in before - files(tmp_path) if path.suffix != ".json"} == {q4, blob}
    assert list(listed(run)) == ["o/r:Q8_0"]
    assert get("o/r:Q8_0") == q8

    assert "mmproj-F16.gguf" in run("rm", "o/r:Q8_0")
    assert files(q8.parents[2] / "blobs") == set()
    assert (link.read_bytes(), listed(run)) == (b"mine", {})


def test_rm_takes_older_commits_too_but_no_file_that_was_put_in_the_cache(run, hub, tiny_model):
    for kind in ("mamba", "llama"):
        hub.publish("o/r", {"m-Q4_K_M.gguf": tiny_model(kind).read_bytes()})
        newest = get("o/r", refresh=True)
    assert run("rm", "o/r", "--dry-run").count("m-Q4_K_M.gguf") == 2
    run("rm", "o/r")
    assert files(newest.parents[2] / "blobs") == set()
    shutil.copy(tiny_model(), newest)
    assert get("o/r") == newest
    assert ".gguf" not in run("rm", "o/r")
    assert newest.exists()


def test_rm_takes_a_conversion_with_its_downloads_but_not_with_the_users_folder(run, hub, tmp_path):
    folder = write_checkpoint(tmp_path / "mine")
    hub.publish("o/r", folder)
    sources, _, _ = files(folder), get(folder), get("o/r")
    assert {name: origin for name, (_, origin) in listed(run).items()} == {
        str(folder): "converted",
        "o/r": "converted",
    }
    assert re.search(r"Quantization +Q8_0", run("show", folder))
    with pytest.raises(ModelError, match=re.escape(f"These are: {folder}.")):
        run("rm", f"{folder}:F16")
    said = run("rm", folder, "o/r")
    assert (said.count(".gguf"), said.count("model.safetensors")) == (2, 1)
    assert files(folder) == sources
    assert files(tmp_path / "home") == files(hub.cache / "hub/models--o--r/blobs") == set()


def test_other_apps_models_are_listed_under_names_that_work_and_are_never_deleted(
    run, tiny_model, tmp_path, hub
):
    model, store, studio = tiny_model(), tmp_path / "ollama", tmp_path / ".lmstudio" / "models"
    weights = model.read_bytes()
    blobs = add_to_ollama(store, f"{LIBRARY}/tiny/1b", model=weights, system=b"Be\nbrief.")
    add_to_ollama(store, "hf.co/o/r/Q4_0", model=weights)
    add_to_ollama(store, f"{LIBRARY}/big/cloud")
    add_to_ollama(store, f"{LIBRARY}/mlx/latest", tensor=b"t")
    (store / "manifests" / LIBRARY / "tiny" / "cut").write_text('{"layers": [')
    two = add_to_lm_studio(studio, "o/two", model, "m-Q4_0.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf")
    split(model, add_to_lm_studio(studio, "o/split", model) / "m-F32.gguf")
    add_to_lm_studio(studio, "o/mlx", model, "model.safetensors", "config.json")
    add_to_lm_studio(studio, "o/unfinished", model, "downloading_m-Q4_0.gguf.part")
    own = shutil.copy(model, tmp_path)

    names = listed(run)
    assert [name for name, (_, origin) in names.items() if "cannot run" in origin] == [
        "lmstudio:o/mlx",
        "ollama:mlx:latest",
    ]
    working = [name for name in names if "mlx" not in name]
    assert working == [
        "lmstudio:o/split",
        *(f"lmstudio:o/two:{quant}" for quant in ("a-Q8_0", "b-Q8_0", "Q4_0")),
        "ollama:hf.co/o/r:Q4_0",
        "ollama:tiny:1b",
    ]
    for name in working:
        assert re.search(r"Architecture +llama\n.*Context +2,048\n", run("show", name), re.DOTALL)
    assert run("show", "lmstudio:o/split").count("-of-00002.gguf") == 2
    assert re.search(r"--system +Be brief\.\n", run("show", "tiny:1b"))
    assert run("show", own, "--template") == f"{CHATML}\n"
    with pytest.raises(ModelError, match="llamakv pull o/absent"):
        run("show", "o/absent")

    before = files(tmp_path)
    for name, words in [
        ("ollama:tiny:1b", "`ollama rm tiny:1b`"),
        ("lmstudio:o/two:Q4_0", "LM Studio's"),
        ("o/two:Q4_0", "LM Studio's"),
        *((path, "is yours") for path in (own, two, blobs["model"], tmp_path)),
    ]:
        with pytest.raises(ModelError, match=words):
            run("rm", name, "--yes")
    assert (files(tmp_path), hub.requests) == (before, [])
