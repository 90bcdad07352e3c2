"""What is chosen on made-up machines."""

from dataclasses import replace

import pytest

from llamakv import EngineConfig, ModelError
from llamakv.core.config import make_config
from llamakv.core.progress import LoadMonitor
from llamakv.models.plan import Estimator, Machine
from llamakv.models.shape import Cost, Layer, Shape, Weights
from llamakv.native import advice, devices
from llamakv.native.devices import Gpu
from llamakv.worker.loading import load as loading
from llamakv.worker.loading import sizing
from llamakv.worker.loading.shortfalls import shortfalls

GB, MB = 10**9, 10**6


def model(blocks, **traits):
    fields = {"n_ctx_train": 131072, "recurrent": False, "generates": True, "n_vocabulary": 128256}
    layers = [*blocks, Layer(Weights(430 * MB))]
    return Shape(300 * MB, layers, 0, graph=Cost(290_000, 2), **fields | traits)


# 8B parameters in 4.9 GB, with 131 kB of KV for each token.
DENSE = model([Layer(Weights(130 * MB, 130 * MB), kv=Cost(per_cell=4096))] * 32)
# Like Qwen3.5-4B: 2.7 GB, 33 kB for each token, and 52 MB for each sequence.
HYBRID = model(
    [
        *[Layer(Weights(62 * MB), kv=Cost(per_id=2.2 * MB))] * 24,
        *[Layer(Weights(62 * MB), kv=Cost(per_cell=4096))] * 8,
    ],
    recurrent=True,
)
# Like Gemma 4 31B: 18 GB, and 901 kB for each token, of which 819 slide.
SLIDING = model(
    [
        *[Layer(Weights(290 * MB), kv=Cost(per_cell=16384), sliding_cell=16384)] * 50,
        *[Layer(Weights(290 * MB), kv=Cost(per_cell=8192))] * 10,
    ],
    window=1024,
)
# 22 GB, of which 20 are experts.
MIXTURE = model([Layer(Weights(32 * MB), Weights(500 * MB, 500 * MB), Cost(per_cell=512))] * 40)


def estimator(ram, *vram, shape=DENSE, shared=False, packs=False, extra=0, **options):
    gpus = [Gpu(f"GPU{n}", "", int(gb * GB), int(gb * GB), shared) for n, gb in enumerate(vram)]
    config = make_config(None, {"n_threads": 1} | options)
    return Estimator(shape, config, Machine(int(ram * GB), gpus, packs), extra)


def plan(*memory, **options):
    chosen = sizing.plan_for(estimator(*memory, **options))
    assert chosen.fits
    return chosen


def warnings(*memory, **options):
    return " ".join(shortfalls(estimator(*memory, **options), plan(*memory, **options)))


@pytest.mark.parametrize(
    ("memory", "layers", "n_ctx"),
    [
        ((128,), 0, 131072),
        ((32,), 0, 49152),
        ((12,), 0, 16384),
        ((6.5,), 0, 8192),
        ((5.4,), 0, 1024),
        ((16, 24), -1, 32768),
        ((16, 6.8), -1, 8192),
        ((16, 4), 15, 16384),
        ((16, 0.3), 0, 16384),
        ((16, 4.5, 4.5), -1, 16384),
    ],
)
def test_layers_and_context_are_chosen_to_fit(memory, layers, n_ctx):
    chosen = plan(*memory)
    assert (chosen.n_gpu_layers, chosen.sizes.n_ctx) == (layers, n_ctx)


@pytest.mark.parametrize("shape", [DENSE, HYBRID, SLIDING, MIXTURE])
@pytest.mark.parametrize("memory", [(32,), (48,), (200,), (64, 12), (64, 32), (64, 24, 24)])
@pytest.mark.parametrize("share", [0.25, 0.75])
def test_a_context_grows_only_within_its_share(shape, memory, share):
    base, grown = (plan(*memory, shape=shape, context_share=each) for each in (0, share))
    assert (base.sizes.n_ctx, grown.n_gpu_layers) == (16384, base.n_gpu_layers)
    assert 16384 <= grown.sizes.n_ctx <= shape.n_ctx_train
    for need in grown.needs if grown.sizes != base.sizes else ():
        weights = need.weights - (need.experts if grown.cpu_experts and "GPU" in need.place else 0)
        assert need.kv + need.buffers <= share * (need.free - weights)


def test_a_context_that_was_asked_for_or_is_shared_with_a_draft_model_does_not_grow():
    assert plan(128, n_ctx=2000).sizes.n_ctx == 2000
    assert plan(128, draft_model="small").sizes.n_ctx == 16384


def test_growing_never_changes_how_keys_are_rotated():
    assert plan(128, shape=replace(DENSE, long_rope_from=32768)).sizes.n_ctx == 32768
    assert plan(128, shape=replace(DENSE, long_rope_from=4096)).sizes.n_ctx == 131072


@pytest.mark.parametrize(
    ("ram", "sequences", "parallel"),
    [(64, 48, 16), (24, 32, 10), (6, 16, 8), (4.3, 12, 6), (3.5, 4, 4)],
)
def test_a_hybrids_sequences_follow_memory(ram, sequences, parallel):
    sizes = plan(ram, shape=HYBRID).sizes
    assert (sizes.n_seq_max, sizing.parallel_for(HYBRID, EngineConfig(), sizes)) == (
        sequences,
        parallel,
    )


def test_only_the_window_is_kept_where_all_the_cells_do_not_fit():
    roomy, tight = (plan(ram, shape=SLIDING, n_ctx=16384) for ram in (40, 25))
    assert (roomy.sizes.swa_full, round(roomy.needs[0].kv / GB, 1)) == (True, 14.8)
    assert (tight.sizes.swa_full, round(tight.needs[0].kv / GB, 1)) == (False, 6.0)
    # llama-server has four sequence ids, and so has an engine with three sequences.
    assert round(plan(25, shape=SLIDING, n_ctx=16384, n_seq_max=3).needs[0].kv / GB, 1) == 5.1
    with pytest.raises(ModelError, match="leave swa_full out"):
        plan(25, shape=SLIDING, n_ctx=16384, swa_full=True)


def test_the_cells_outside_a_window_go_before_the_context_or_the_gpu_does():
    chosen = plan(64, 25, shape=SLIDING)
    assert (chosen.n_gpu_layers, chosen.sizes.n_ctx, chosen.sizes.swa_full) == (-1, 16384, False)


def test_a_default_keeps_only_the_window_just_to_reach_a_working_context():
    small, large = (plan(ram, shape=SLIDING, context_share=0.75).sizes for ram in (40, 64))
    assert (small.swa_full, large.swa_full) == (False, True)
    assert min(small.n_ctx, large.n_ctx) >= 32768
    assert plan(64, shape=SLIDING).sizes.swa_full


@pytest.mark.parametrize("options", [{}, {"n_gpu_layers": -1}, {"n_gpu_layers": 99}])
@pytest.mark.parametrize("vram", [(8,), (16,), (8, 8)])
def test_experts_go_to_ram_while_attention_stays_on_the_gpu(vram, options):
    chosen = plan(32, *vram, shape=MIXTURE, **options)
    ram, *gpus = chosen.needs
    assert (chosen.n_gpu_layers, ram.kv, chosen.sizes.n_ctx >= 32768) == (-1, 0, True)
    assert ram.experts == len(chosen.cpu_experts) * 500 * MB > 0
    assert all(gpu.free - gpu.total < 500 * MB for gpu in gpus)
    assert "The experts of" in warnings(32, *vram, shape=MIXTURE, **options)


def test_a_mixture_that_fits_keeps_its_experts_on_the_gpu():
    assert plan(32, 24, shape=MIXTURE, context_share=1).cpu_experts == ()
    assert warnings(32, 24, shape=MIXTURE) == ""


@pytest.mark.parametrize("memory", [(8,), (8, 6)])
def test_a_mapped_mixture_may_be_larger_than_ram(memory):
    chosen = plan(*memory, shape=MIXTURE, packs=True)
    assert (chosen.pages, chosen.sizes.n_ctx, chosen.needs[0].packed) == (True, 16384, 0)
    assert "read from the file" in warnings(*memory, shape=MIXTURE)
    for options in ({"use_mmap": False}, {"use_mlock": True}):
        with pytest.raises(ModelError, match="eave use_mmap and use_mlock out"):
            plan(*memory, shape=MIXTURE, **options)


def test_asking_for_more_layers_than_there_are_is_asking_for_all():
    """The survey leaves our hook out for -1."""
    assert [plan(16, 24, n_gpu_layers=n).n_gpu_layers for n in (32, 33, 999)] == [32, -1, -1]


def test_tensor_split_places_the_layers():
    _, first, second = plan(16, 24, 24, tensor_split=(3, 1)).needs
    assert first.kv == pytest.approx(25 / 7 * second.kv)


@pytest.mark.parametrize(
    ("vram", "options", "widths"),
    [
        ((24,), {}, (512, 512)),
        ((24, 24), {}, (2048, 512)),
        ((24, 24), {"n_ubatch": 128}, (512, 128)),
        ((24, 24), {"n_batch": 512}, (512, 512)),
        ((24, 24), {"split_mode": "row"}, (512, 512)),
        ((2, 2), {}, (512, 512)),
        ((24,), {"n_ubatch": 2048}, (2048, 2048)),
        ((80,), {"n_ubatch": 128, "shape": SLIDING, "swa_full": True}, (128, 128)),
    ],
)
def test_a_step_has_several_parts_where_they_can_pipeline(vram, options, widths):
    sizes = plan(16, *vram, **options).sizes
    assert (sizes.n_batch, sizes.micro_batch) == widths


def test_shared_memory_is_one_budget_that_never_costs_the_gpu():
    assert plan(6, 24, context_share=0).sizes.n_ctx == 16384
    for ram in (5.5, 5.8, 6.2, 7, 7.5):
        chosen = plan(ram, 24, shared=True)
        assert (chosen.n_gpu_layers, chosen.sizes.n_ctx < 16384) == (-1, ram < 7.4)
    with pytest.raises(ModelError, match="RAM"):
        plan(4, 24, shared=True)


@pytest.fixture
def machine(monkeypatch):
    def with_gpus(*gpus, **options):
        monkeypatch.setattr(devices, "gpus", lambda: list(gpus))
        return sizing.this_machine(EngineConfig(**options))

    return with_gpus


def test_a_mac_is_planned_by_metals_working_set(machine, monkeypatch):
    monkeypatch.setattr("llamakv.host.memory.room_in_groups", lambda _: [3 * GB])
    mac = machine(Gpu("MTL0", "", 11 * GB, 11 * GB, shares_ram=True, has_working_set=True))
    chosen = sizing.plan_for(replace(estimator(0), machine=mac))
    assert (chosen.n_gpu_layers, chosen.sizes.n_ctx) == (-1, 16384)
    integrated = machine(Gpu("Vulkan0", "", 11 * GB, 11 * GB, shares_ram=True))
    assert integrated.free_ram <= 3 * GB


def test_main_gpu_chooses_one_unless_the_model_is_split(machine):
    gpus = [Gpu(f"CUDA{n}", "", GB, GB) for n in range(2)]
    assert machine(*gpus, main_gpu=1).gpus == gpus[1:]
    assert machine(*gpus, split_mode=0).gpus == gpus[:1]
    assert machine(*gpus, main_gpu=1, split_mode="row").gpus == gpus
    assert "main_gpu has no effect" in warnings(16, 24, 24, main_gpu=1, split_mode="layer")
    with pytest.raises(ModelError, match="Pass 0 for CUDA0, 1 for CUDA1"):
        machine(*gpus, main_gpu=2)


def test_the_gpu_is_never_lost_without_a_warning(monkeypatch):
    assert "18 of 32 layers run on the CPU, as GPU0 has 4.0 GB free" in warnings(16, 4)
    assert "32 of 32 layers run on the CPU" in warnings(16, 0.3)
    assert warnings(16, 24) == warnings(16, 4, n_gpu_layers=3) == ""
    monkeypatch.setattr(devices, "backends", lambda: ["CPU"])
    monkeypatch.setattr(advice, "is_apple_silicon", lambda: True)
    assert "Apple's GPU, but llama.cpp was built without it" in warnings(16)
    monkeypatch.setattr(devices, "backends", lambda: ["MTL", "CPU"])
    assert "built for MTL but finds no such GPU" in warnings(16)
    assert warnings(16, n_gpu_layers=0) == ""


def test_extra_bytes_take_room():
    assert plan(8).sizes.n_ctx > plan(8, extra=GB).sizes.n_ctx


def test_a_packed_copy_counts_twice_unless_the_file_gives_way_and_is_dropped_first():
    mapped, read = (plan(12, packs=True, use_mmap=mmap).needs[0] for mmap in (True, False))
    assert read.total - mapped.total == mapped.packed == 32 * 130 * MB
    tight = plan(8, packs=True, use_mmap=False)
    assert (tight.packs, tight.sizes.n_ctx) == (False, 16384)


def test_the_file_stays_beside_a_packed_copy_if_a_gpu_reads_it():
    mapped, read = (
        plan(12, 24, packs=True, n_gpu_layers=17, use_mmap=mmap).needs[0] for mmap in (True, False)
    )
    assert mapped.packed == 16 * 130 * MB
    assert mapped.total == read.total


CODEBOOK_EXPERTS = model(
    [Layer(Weights(25 * MB, 25 * MB), Weights(*[200 * MB] * 3, 320 * MB), Cost(per_cell=512))] * 40
)


@pytest.mark.parametrize(
    ("ram", "threads", "packed"), [(6, 8, 1), (12, 8, 1), (18, 8, 1), (20, 8, 13.8), (64, 9, 1)]
)
def test_a_copy_is_larger_than_its_weights_only_with_spare_memory_and_few_threads(
    ram, threads, packed
):
    chosen = plan(ram, shape=CODEBOOK_EXPERTS, packs=True, n_threads=threads)
    assert chosen.needs[0].packed == round(packed * GB)
    assert chosen.sizes.n_ctx >= 16384


def test_an_expanded_copy_replaces_only_its_weights_pages():
    roomy, plain = (
        plan(32, shape=CODEBOOK_EXPERTS, packs=packs, n_ctx=512) for packs in (True, False)
    )
    assert roomy.needs[0].total - plain.needs[0].total == 40 * 120 * MB
    assert roomy.without_packing() == plain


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


def test_an_engines_default_context_follows_memory(open_engine, tiny_model, monkeypatch, caplog):
    path, stages = tiny_model(context_length=1 << 20), []
    monkeypatch.setenv("LLAMAKV_FREE_RAM", "400MiB")
    engine = open_engine(path)
    assert 24_000 < engine.stats().n_ctx < open_engine(path, context_share=0.75).stats().n_ctx
    assert caplog.text == ""
    monkeypatch.setenv("LLAMAKV_FREE_RAM", "138MiB")
    assert open_engine(path).stats().n_ctx == 4096
    assert "n_ctx is 4,096" in caplog.text
    with pytest.raises(ModelError, match="does not fit"):
        open_engine(path, n_ctx=16384, on_progress=stages.append)
    assert stages == []
    monkeypatch.setenv("LLAMAKV_FREE_RAM", "plenty")
    with pytest.raises(ModelError, match="size like 16GB"):
        open_engine(path)


def test_less_is_tried_on_the_gpu_if_the_plan_was_too_hopeful(tiny, monkeypatch):
    tried = []

    def load(path, shape, config, plan, *_):
        tried.append((plan.n_gpu_layers, plan.sizes.n_ctx))
        if plan.needs[1].total > 5 * GB:
            raise ModelError("unable to allocate CUDA0 buffer")

    monkeypatch.setattr(devices, "gpus", lambda: [Gpu("CUDA0", "", 24 * GB, 24 * GB)])
    monkeypatch.setattr(loading, "_with_footprint", lambda *_: DENSE)
    monkeypatch.setattr(loading, "_load", load)
    monkeypatch.setenv("LLAMAKV_FREE_RAM", "16GB")
    loading.load(tiny, EngineConfig(), LoadMonitor("tiny"))
    assert tried == [(-1, 32768), (-1, 16384), (23, 16384), (16, 16384)]
    with pytest.raises(ModelError, match="allocate"):
        loading.load(tiny, EngineConfig(n_gpu_layers=-1), LoadMonitor("tiny"))
