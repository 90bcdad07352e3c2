import logging
import re
from dataclasses import replace

import pytest

from llamakv import EngineConfig, ModelError
from llamakv.core.progress import LoadMonitor
from llamakv.models.fit import Machine, choose_plan
from llamakv.models.shape import Layer, Shape, read_shape
from llamakv.native.devices import Gpu
from llamakv.worker.loading import load as loading
from llamakv.worker.loading import sizing
from tests.models.resolving import split
from tests.tiny_models import KINDS

GB, MIB = 10**9, 2**20
# 8B parameters in 4.9 GB, with 131 kB of KV for each token.
LARGE = Shape(
    table=Layer(300_000_000),
    layers=[*(Layer(130_000_000, 130_000_000, 2048) for _ in range(32)), Layer(430_000_000)],
    tied=0,
    n_ctx_train=131072,
    window=0,
    recurrent=False,
    generates=True,
    n_vocabulary=128256,
    token_values=60_000,
)


def plan(ram, *vram, shape=LARGE, shared=False, packs=False, extra=0, **options):
    gpus = [Gpu(f"GPU{n}", "", int(gb * GB), int(gb * GB), shared) for n, gb in enumerate(vram)]
    config = EngineConfig(n_threads=1, **options)
    wanted = sizing.sizes_for(shape, config)
    return choose_plan(shape, config, wanted, Machine(int(ram * GB), gpus, packs), extra)


def assert_estimate_holds(path, caplog, **options):
    caplog.set_level(logging.INFO, "llamakv")
    loaded = loading.load(path, EngineConfig(n_threads=1, **options), LoadMonitor("model"))
    loaded.close()

    def allocated(kinds):
        return MIB * sum(map(float, re.findall(rf"(?:{kinds}) buffer size = +(\S+)", caplog.text)))

    (ram,) = loaded.plan.needs
    assert ram.weights + ram.packed == pytest.approx(allocated("model"), rel=0.01, abs=MIB / 50)
    assert ram.kv == pytest.approx(allocated("KV|RS"), abs=MIB / 50)
    assert 0.95 < ram.buffers / allocated("compute|output") < 1.75


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"n_ctx": 8000, "n_batch": 1024, "kv_type": "q8_0"}])
def test_the_estimate_is_what_llama_cpp_allocates(tiny_model, caplog, kind, options):
    assert_estimate_holds(tiny_model(kind), caplog, **options)


def test_the_estimate_holds_for_the_real_model(real_model, caplog):
    assert_estimate_holds(real_model, caplog)


def test_a_split_model_has_the_shape_of_the_whole(tiny, tmp_path):
    assert read_shape(split(tiny, tmp_path / "split.gguf")[0]) == read_shape(tiny)


@pytest.mark.parametrize(
    ("memory", "layers", "n_ctx"),
    [
        ((16,), 0, 16384),
        ((6.5,), 0, 8192),
        ((5.35,), 0, 1024),
        ((16, 24), -1, 16384),
        ((16, 6.8), -1, 8192),
        ((16, 4), 15, 16384),
        ((16, 0.3), 0, 16384),
        ((16, 4.5, 4.5), -1, 16384),
    ],
)
def test_layers_and_context_are_chosen_to_fit(memory, layers, n_ctx):
    chosen = plan(*memory)
    assert (chosen.n_gpu_layers, chosen.sizes.n_ctx, chosen.fits) == (layers, n_ctx, True)


def test_tensor_split_places_the_layers():
    _, first, second = plan(16, 24, 24, tensor_split=(3, 1)).needs
    assert first.kv == 25 / 7 * second.kv


def test_shared_memory_is_one_budget():
    assert plan(6, 24).sizes.n_ctx == 16384
    assert plan(6.2, 24, shared=True).sizes.n_ctx == 4096
    with pytest.raises(ModelError, match="RAM"):
        plan(4, 24, shared=True)


def test_extra_bytes_take_room():
    assert plan(8).sizes.n_ctx > plan(8, extra=GB).sizes.n_ctx


def test_a_packed_copy_counts_twice_unless_the_file_gives_way_and_is_dropped_first():
    mapped, read = (plan(16, packs=True, use_mmap=mmap).needs[0] for mmap in (True, False))
    assert read.total - mapped.total == mapped.packed == 32 * 130_000_000
    tight = plan(8, packs=True, use_mmap=False)
    assert (tight.packs, tight.sizes.n_ctx) == (False, 16384)


def test_recurrent_state_is_sized_from_memory():
    layers = [Layer(10**6, state_values=10**6) for _ in range(32)]
    shape = replace(LARGE, layers=layers, recurrent=True)
    assert [plan(gb, shape=shape).sizes.n_seq_max for gb in (8, 2)] == [12, 6]


@pytest.mark.parametrize(
    ("memory", "options", "message"),
    [
        ((8,), {"n_ctx": 65536}, r"n_ctx=65,536 .*KV pool 8\.6 GB.* 8\.0 GB free\. Lower n_ctx"),
        ((16, 4), {"n_gpu_layers": -1}, r"of GPU0 \(weights 4\.6 GB.*Lower n_gpu_layers"),
        ((6,), {"extra": GB}, "Pass projector=False"),
        ((2,), {}, r"weights 4\.9 GB.* 2\.0 GB free\. Choose a smaller model"),
    ],
)
def test_what_cannot_fit_fails_with_numbers_and_a_remedy(memory, options, message):
    with pytest.raises(ModelError, match=message):
        plan(*memory, **options)


def test_an_engine_shrinks_its_default_context_and_says_so(
    open_engine, tiny_model, monkeypatch, caplog
):
    path, stages = tiny_model(context_length=16384), []
    monkeypatch.setenv("LLAMAKV_FREE_RAM", "140MiB")
    assert open_engine(path).stats().n_ctx == 4096
    assert "n_ctx is 4,096" in caplog.text
    with pytest.raises(ModelError, match="does not fit"):
        open_engine(path, n_ctx=16384, on_progress=stages.append)
    assert stages == []
    monkeypatch.setenv("LLAMAKV_FREE_RAM", "plenty")
    with pytest.raises(ModelError, match="size like 16GB"):
        open_engine(path)


def test_fewer_gpu_layers_are_tried_if_the_plan_was_too_hopeful(tiny, monkeypatch):
    def load(path, shape, config, plan, *_):
        if not 0 <= plan.n_gpu_layers <= 1:
            raise ModelError("unable to allocate CUDA0 buffer")
        return plan.n_gpu_layers

    monkeypatch.setattr(sizing.devices, "gpus", lambda: [Gpu("CUDA0", "", 8 * GB, 8 * GB)])
    monkeypatch.setattr(loading, "_load", load)
    assert loading.load(tiny, EngineConfig(), LoadMonitor("tiny")) == 1
    with pytest.raises(ModelError, match="allocate"):
        loading.load(tiny, EngineConfig(n_gpu_layers=-1), LoadMonitor("tiny"))
