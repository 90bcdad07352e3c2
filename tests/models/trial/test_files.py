"""Files on which llama.cpp aborts. Without the trial, each of these would end the test run."""

import sys

import pytest

from llamakv import EngineConfig, ModelError
from llamakv.core.progress import LoadCancelled, LoadMonitor
from llamakv.host import isolation
from llamakv.models.plan import Estimator
from llamakv.models.prepare import prepare_folder
from llamakv.models.shape import read_shape
from llamakv.models.trial import files, machine
from llamakv.native.code_path import CodePath
from llamakv.worker.loading.sizing import plan_for, this_machine
from tests.engines import worker_of
from tests.models.checkpoints import VARIANTS, write_checkpoint
from tests.tiny_models import write_tiny
from tests.tiny_projectors import write_projector


@pytest.fixture(autouse=True)
def children(monkeypatch):
    """Those that were started on a file of the test's, with no trial on record."""
    started, start = [], isolation.start_module

    def spy(module, generator, job, **options):
        child = start(module, generator, job, **options)
        if "stand-in" not in job:
            started.append(child)
        return child

    monkeypatch.setattr(isolation, "start_module", spy)
    return started


@pytest.mark.parametrize(
    ("kind", "key", "value", "said"),
    [
        ("llama", "llama.rope.scaling.type", "odd", r"\(llama-model.cpp:\d+: GGML_ASSERT"),
        ("llama", "llama.attention.layer_norm_rms_epsilon", -1.0, "eps >= 0"),
        ("llama", "tokenizer.ggml.model", "llama", "crashes"),
        ("llama", "tokenizer.ggml.pre", "whitespace", "llama-vocab"),
        ("qwen35", "qwen35.full_attention_interval", 0, "crashes"),
        ("qwen35", "qwen35.ssm.inner_size", 65, "GGML_ASSERT"),
        ("llama", "llama.context_length", 1 << 31, "a context of 2,147,483,648"),
    ],
)
def test_a_header_that_contradicts_itself_is_refused(open_engine, tmp_path, kind, key, value, said):
    path = write_tiny(kind, tmp_path / "odd.gguf", metadata={key: value})
    with pytest.raises(ModelError, match=said) as caught:
        open_engine(path)
    assert str(path) in str(caught.value)
    assert not (tmp_path / "home/tried").exists()


def test_a_projector_that_crashes_is_refused_or_left_out(open_engine, tmp_path, caplog):
    model = write_tiny("llama", tmp_path / "tiny.gguf")
    odd = {"clip.vision.image_size": "large"}
    projector = write_projector("mlp", tmp_path / "mmproj-F16.gguf", metadata=odd)
    with pytest.raises(ModelError, match=r"mmproj-F16\.gguf crashes"):
        open_engine(model, projector=projector)
    assert open_engine(model).media == ()
    assert "will take only text" in caplog.text


def test_a_header_is_tried_once_wherever_its_file_is(open_engine, tmp_path, children):
    for name in "ab":
        open_engine(write_tiny("llama", tmp_path / f"{name}.gguf"))
    assert [child.returncode for child in children] == [0]
    changed = write_tiny("llama", tmp_path / "c.gguf", context_length=512)
    open_engine(changed, trial_run=False)
    assert len(children) == 1
    open_engine(changed)
    assert len(children) == 2


def test_a_pass_holds_only_for_its_cpu_and_survives_no_damage(
    open_engine, home, children, monkeypatch
):
    open_engine()
    (note,) = (home / "tried").iterdir()
    note.write_text(note.read_text().replace("false", "true"))
    open_engine()
    assert len(children) == 2
    monkeypatch.setattr(machine, "cpu_identity", lambda: "another")
    monkeypatch.setattr(machine, "_lasting_identity", machine._lasting_identity.__wrapped__)
    open_engine()
    assert len(children) == 3


def test_a_quantized_cache_goes_unrotated_where_the_graph_has_no_room(
    open_engine, tmp_path, children, caplog, monkeypatch
):
    """Granite 1B's layers and experts. A pass with llama.cpp's own switch must not count."""
    sizes = {"num_hidden_layers": 24, "num_local_experts": 8, "num_experts_per_tok": 8}
    folder = write_checkpoint(tmp_path / "model", **VARIANTS["granite-moe"] | sizes)
    path = prepare_folder(folder, "Q8_0", LoadMonitor("model"))
    with monkeypatch.context() as patch:
        patch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
        open_engine(path, kv_type="q8_0")
    assert "unrotated" not in caplog.text
    engine = open_engine(path, kv_type="q8_0")
    assert engine.complete("hello", max_tokens=2, ignore_eos=True).result().usage.completion_tokens
    assert "unrotated" in caplog.text
    assert worker_of(engine).session.loaded.context.kv_settings["rotates"] is False
    count = len(children)
    open_engine(path, kv_type="q8_0")
    assert len(children) == count


@pytest.mark.parametrize("python", ["missing", "true", "false"])
def test_a_host_that_cannot_start_python_loads_untried(open_engine, tmp_path, monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    assert open_engine().complete("a", max_tokens=1).result().usage.completion_tokens == 1
    assert not (tmp_path / "home/tried").exists()


def test_cancelling_the_load_ends_the_child(tiny_model, children):
    monitor = LoadMonitor("tiny")
    monitor.cancelled.set()
    shape, config = read_shape(tiny_model()), EngineConfig()
    plan = plan_for(Estimator(shape, config, this_machine(config)))
    with pytest.raises(LoadCancelled):
        files.try_model(tiny_model(), shape, config, plan, [CodePath()], monitor)
    assert children[0].returncode not in (None, 0)
