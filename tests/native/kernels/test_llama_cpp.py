"""The kernels inside the real llama.cpp, against llama.cpp alone."""

import contextlib
import ctypes
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader

from benchmarks.perplexity import requantize
from llamakv.core.progress import LoadMonitor
from llamakv.models import resolve
from llamakv.models.trial.stand_in import StandIn
from llamakv.native.kernels import Kernels, binding, packing
from llamakv.native.library import lib
from llamakv.native.quantize import quantize
from llamakv.native.tensors import Tensor, tensors
from tests.native.kernels.conftest import build, host_isas, registered
from tests.native.kernels.driver import ONE_BIT_TYPES
from tests.native.kernels.problems import WEIGHT_TYPES
from tests.tiny_models import KINDS, write_tiny

Run = tuple[int, Sequence[int]]
"""A sequence id and its next tokens."""


class Context:
    def __init__(
        self, path: Path, kernels: Kernels | None, *, repacks: bool = False, **options: object
    ) -> None:
        model_params, params = lib.llama_model_default_params(), lib.llama_context_default_params()
        model_params.n_gpu_layers = 0
        # No reference: its AMX code is wrong when a step of Mamba holds several sequences.
        model_params.use_extra_bufts = repacks
        settings = {"n_ctx": 2048, "n_seq_max": 4, "kv_unified": True, "flash_attn_type": 1}
        for name, value in (settings | {"n_threads": 2, "n_threads_batch": 2} | options).items():
            setattr(params, name, value)
        if kernels:
            kernels.allow_packing(packing.choose(tensors(path)))
            kernels.configure_context(params)
        self.kernels = kernels
        self.model = lib.llama_model_load_from_file(bytes(path), model_params)
        self.pointer = lib.llama_init_from_model(self.model, params)
        self.memory = lib.llama_get_memory(self.pointer)
        self.vocabulary = lib.llama_model_get_vocab(self.model)
        self.batch = lib.llama_batch_init(512, 0, 1)
        self.logits_every = 1

    def decode(self, *runs: Run) -> int:
        batch, i = self.batch, 0
        for sequence, tokens in runs:
            start = lib.llama_memory_seq_pos_max(self.memory, sequence) + 1
            for position, token in enumerate(tokens, start):
                batch.token[i], batch.pos[i], batch.seq_id[i][0] = token, position, sequence
                batch.n_seq_id[i], batch.logits[i] = 1, i % self.logits_every == 0
                i += 1
        batch.n_tokens = i
        return lib.llama_decode(self.pointer, batch)

    def logits(self, *runs: Run) -> np.ndarray:
        assert self.decode(*runs) == 0
        rows = len(range(0, self.batch.n_tokens, self.logits_every))
        shape = rows, lib.llama_vocab_n_tokens(self.vocabulary)
        return np.ctypeslib.as_array(lib.llama_get_logits(self.pointer), shape).copy()

    def close(self) -> None:
        lib.llama_batch_free(self.batch)
        lib.llama_free(self.pointer)
        lib.llama_model_free(self.model)
        if self.kernels:
            self.kernels.close()


@contextlib.contextmanager
def opened(path: Path, *, ours: bool, **options: object) -> Iterator[Context]:
    kernels = Kernels.create() if ours else None
    assert bool(kernels) == ours
    with contextlib.closing(Context(path, kernels, **options)) as context:
        yield context


def converse(context: Context) -> np.ndarray:
    """Prefill, reuse a graph, fork, step the forks together, then mix lengths."""
    rng = np.random.default_rng(0)

    def step(*counts: int) -> np.ndarray:
        return context.logits(*((i, rng.integers(256, size=n)) for i, n in enumerate(counts)))

    results = [step(130), step(1), step(1), step(7)]
    for fork in (1, 2):
        lib.llama_memory_seq_cp(context.memory, 0, fork, -1, -1)
    return np.concatenate([*results, step(1, 1, 1), step(1, 1, 1), step(1, 20, 3, 40)])


def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The worst token's error, relative to its logits."""
    return float(np.max(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A folder of `{kind}.gguf` in floats, and `{kind}-Q8_0.gguf`."""
    folder = tmp_path_factory.mktemp("tiny")
    for kind in [*KINDS, "experts"]:
        quantize(write_tiny(kind, folder / f"{kind}.gguf"), folder / f"{kind}-Q8_0.gguf", "Q8_0", 1)
    return folder


def labels(isa: str, *operations: str) -> set[str]:
    """Only multiplication and attention have kernels of their own on tiles and with VNNI."""
    plain = {"amx": "avx512bw", "avx512": "avx512bw", "avxvnni": "avx2"}.get(isa, isa)
    own = ("attention", "matmul", "experts")
    return {f"{operation}:{isa if operation in own else plain}" for operation in operations}


def rounding_limit(isa: str) -> float:
    """For Q8_0. Where sums have 16 bits, inputs without outliers get steps twice llama.cpp's."""
    return 0.2 if isa in ("avx2", "avx512bw") else 0.1


OF_LLAMA = ("attention", "matmul", "norm", "rope", "sum", "activation", "copy")
OPERATIONS = {
    "experts": (*OF_LLAMA, "router", "row_scale"),
    "gemma3": (*OF_LLAMA, "row_scale"),
    "mamba": ("matmul", "norm", "sum", "activation", "convolution"),
    "lfm2": (*OF_LLAMA, "convolution"),
    "qwen35": (*OF_LLAMA, "convolution", "delta_net"),
}


@pytest.mark.parametrize("kind", [*KINDS, "experts"])
def test_every_kind_of_model_matches_llama_cpp(host_isa: str, tiny: Path, kind: str) -> None:
    on_floats = OPERATIONS.get(kind, OF_LLAMA)
    # Our experts apply the router's weights themselves.
    on_weights = (*OF_LLAMA, "router", "experts") if kind == "experts" else on_floats
    for name, running, limit in (
        (kind, on_floats, 0.02),
        (f"{kind}-Q8_0", on_weights, rounding_limit(host_isa)),
    ):
        path = tiny / f"{name}.gguf"
        with opened(path, ours=True) as ours, opened(path, ours=False) as theirs:
            assert ours.kernels.running() == ()
            assert distance(converse(ours), converse(theirs)) < limit
        assert set(ours.kernels.running()) == labels(host_isa, *running)


@pytest.mark.parametrize("kind", [*WEIGHT_TYPES, *ONE_BIT_TYPES], ids=lambda kind: kind.name)
def test_what_llama_cpp_quantizes_is_read_as_llama_cpp_reads_it(kind, tmp_path):
    rng = np.random.default_rng(0)
    with StandIn.with_each({}, experts=False).written() as floats:
        for tensor in GGUFReader(floats, "r+").tensors:
            tensor.data[:] = rng.normal(0, 1 / 16, tensor.data.shape) + (tensor.data.ndim == 1)
        path = requantize(floats, tmp_path / "model.gguf", kind)
    limit = 0.07 if kind == Type.IQ4_NL else 0.06  # Over seeds, rotated types have 0.048 to 0.062.
    if kind == Type.IQ4_XS and host_isas()[0] in ("avx2", "avx512bw"):
        limit = 0.09  # Its inputs are scaled down for 16-bit sums. Over seeds, 0.067 to 0.080.
    with opened(path, ours=True) as ours, opened(path, ours=False) as theirs:
        assert distance(converse(ours), converse(theirs)) < limit
    assert any(name.startswith("matmul") for name in ours.kernels.running())


@pytest.mark.parametrize("options", [{"n_ubatch": 16}, {"kv_unified": False}], ids=str)
@pytest.mark.parametrize("kind", [*KINDS, "experts"])
def test_a_tokens_logits_are_the_same_when_few_others_give_any(tiny, kind, options):
    path = tiny / f"{kind}.gguf"
    with opened(path, ours=True, **options) as few, opened(path, ours=False, **options) as theirs:
        for few.logits_every in (2, 23):
            theirs.logits_every = few.logits_every
            for context in (few, theirs):
                lib.llama_memory_clear(context.memory, True)
            assert distance(converse(few), converse(theirs)) < 0.02


@pytest.mark.parametrize("cache", [lib.GGML_TYPE_F16, lib.GGML_TYPE_Q8_0])
@pytest.mark.parametrize("kind", ["llama", "gemma3", "experts", "qwen35"])
def test_the_last_queries_attention_and_projection_take_only_tokens_with_logits(tiny, kind, cache):
    with opened(tiny / f"{kind}-Q8_0.gguf", ours=True, type_k=cache, type_v=cache) as ours:
        for ours.logits_every, expected in (1, 0), (9, 3):
            ours.logits((0, range(20)))
            assert ours.kernels._library.llamakv_pruned_tasks(ours.kernels._hook) == expected


def test_a_router_picks_the_same_experts_with_our_sort(host_isa, tmp_path):
    path = write_tiny("many_experts", tmp_path / "tiny.gguf")
    with opened(path, ours=True) as ours, opened(path, ours=False) as theirs:
        assert distance(converse(ours), converse(theirs)) < 0.02
    assert labels(host_isa, "sort") <= set(ours.kernels.running())


def test_a_library_from_clang_loads_and_matches_llama_cpp(host_isa: str, tiny: Path) -> None:
    library = binding.load(Path(build("kernels-clang", "llamakv_kernels")))
    for name, limit in ("qwen35", 0.02), ("experts-Q8_0", rounding_limit(host_isa)):
        path = tiny / f"{name}.gguf"
        with (
            contextlib.closing(Context(path, Kernels(library, host_isa))) as ours,
            opened(path, ours=False) as theirs,
        ):
            assert distance(converse(ours), converse(theirs)) < limit
            assert f"attention:{host_isa}" in ours.kernels.running()


@pytest.mark.parametrize(
    "options",
    [
        {"kv_unified": False},
        {"type_k": lib.GGML_TYPE_Q8_0, "type_v": lib.GGML_TYPE_Q8_0},
        {"type_v": lib.GGML_TYPE_Q4_0},
        {"n_threads": 1, "n_threads_batch": 3},
        {"n_ubatch": 32},
    ],
    ids=lambda options: next(iter(options)),
)
def test_context_options_match_llama_cpp(
    host_isa: str, tiny: Path, options: dict[str, object]
) -> None:
    path = tiny / "llama.gguf"
    with opened(path, ours=True, **options) as ours, opened(path, ours=False, **options) as theirs:
        assert distance(converse(ours), converse(theirs)) < (0.06 if "type_v" in options else 0.02)
        running = {*OF_LLAMA, *["hadamard"] * ("type_v" in options)}
        running -= {"copy"} if "type_k" in options else set()
        assert set(ours.kernels.running()) == labels(host_isa, *running)


def test_llama_cpps_own_tiles_survive_ours(host_isa: str, tiny: Path) -> None:
    """With AMX, llama.cpp sets its tiles up only once for each thread."""
    path = tiny / "llama-Q8_0.gguf"
    with opened(path, ours=True) as ours, opened(path, ours=False, repacks=True) as theirs:
        before = converse(theirs)
        converse(ours)
        lib.llama_memory_clear(theirs.memory, True)
        np.testing.assert_array_equal(converse(theirs), before)


@pytest.mark.parametrize("kind", ["llama", "qwen35", "experts"])
def test_a_blas_backend_keeps_its_wide_steps_and_we_take_the_rest(
    host_isa: str, tiny: Path, blas_library: ctypes.CDLL, kind: str
) -> None:
    path, calls = tiny / f"{kind}-Q8_0.gguf", ctypes.c_int.in_dll(blas_library, "sgemm_calls")
    with opened(path, ours=True) as alone:
        expected = converse(alone)
    calls.value = 0
    with registered(blas_library), opened(path, ours=True) as ours:
        assert distance(converse(ours), expected) < rounding_limit(host_isa)
    assert calls.value > 0
    assert set(ours.kernels.running()) == set(alone.kernels.running())


def test_two_contexts_run_at_once(host_isa: str, tiny: Path) -> None:
    def answer(kind: str) -> np.ndarray:
        with opened(tiny / f"{kind}-Q8_0.gguf", ours=True, n_threads=1, n_threads_batch=1) as ours:
            return converse(ours)

    kinds = ["llama", "gemma3"] * 3
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(answer, kinds)), list(map(answer, kinds)))


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
@pytest.mark.parametrize(("tokens", "least"), [(10, 10), (2, 2)])
def test_a_graph_may_be_aborted_after_any_convoy(host_isa, tiny, kind, tokens, least):
    path, left = tiny / f"{kind}-Q8_0.gguf", 0
    runs = range(50, 50 + tokens), range(tokens)

    @lib.ggml_abort_callback
    def abort(_: object) -> bool:
        nonlocal left
        left -= 1
        return left == 0

    with opened(path, ours=True) as fresh:
        expected = fresh.logits((0, range(20)))
        lib.llama_set_abort_callback(fresh.pointer, abort, None)
        assert fresh.decode(*enumerate(runs, 1)) == 0
    with opened(path, ours=True) as ours:
        lib.llama_set_abort_callback(ours.pointer, abort, None)
        assert left < -least
        for nodes in range(1, -left):
            left = nodes
            assert ours.decode(*enumerate(runs)) == 2
            lib.llama_memory_clear(ours.memory, False)
            np.testing.assert_array_equal(ours.logits((0, range(20))), expected)
            lib.llama_memory_clear(ours.memory, False)


def perplexity(context: Context) -> float:
    """Over English prose, in steps of the sizes that reach every kernel.

    Rounding moves each token's loss at random. Fewer tokens would leave 0.3% within that noise.
    """
    text = topics["specialnames"].encode()
    tokens = (lib.llama_token * len(text))()
    lib.llama_tokenize(context.vocabulary, text, len(text), tokens, len(text), False, False)
    losses = []
    for size in [512, 256, 128, *[1, 2, 5, 24] * 4] * 4:
        at = len(losses)
        if at % 2048 == 0:
            lib.llama_memory_clear(context.memory, False)
        logits = context.logits((0, tokens[at : at + size]))
        logits -= logits.max(axis=1, keepdims=True)
        chosen = logits[np.arange(size), tokens[at + 1 : at + size + 1]]
        losses.extend(np.log(np.exp(logits).sum(axis=1)) - chosen)
    return float(np.exp(np.mean(losses)))


@pytest.fixture(scope="module")
def real_model(tmp_path_factory: pytest.TempPathFactory) -> tuple[Path, list[float]]:
    """With llama.cpp's perplexity. Tiles do not round Q8_0's inputs to bytes, and so do better.

    Their measure is llama.cpp on the same weights as F16, whose inputs it does not round either.
    """
    path = resolve("HuggingFaceTB/SmolLM2-135M-Instruct", LoadMonitor("test"))
    paths, results = [path], []
    if "amx" in host_isas():
        paths.append(requantize(path, tmp_path_factory.mktemp("f16") / "model.gguf", Type.F16))
    for each in paths:
        with opened(each, ours=False) as theirs:
            results.append(perplexity(theirs))
    return path, results


def test_perplexity_is_within_0_3_percent(
    host_isa: str, real_model: tuple[Path, list[float]]
) -> None:
    path, expected = real_model
    with opened(path, ours=True) as ours:
        assert perplexity(ours) == pytest.approx(expected[host_isa == "amx"], rel=0.003)
        assert set(ours.kernels.running()) == labels(host_isa, *OF_LLAMA)


@pytest.mark.parametrize(
    ("function", "stand_in", "reason"),
    [
        (b"ggml_custom_4d", None, "ggml_custom_4d"),
        (b"ggml_op_name", b"ggml_op_symbol", "op numbers"),
        (b"ggml_tensor_overhead", b"ggml_graph_overhead", "size of a tensor"),
        (b"ggml_type_size", b"ggml_blck_size", "tensor types"),
        (b"ggml_get_name", b"ggml_get_data", "tensor's fields"),
    ],
)
def test_another_ggml_is_left_alone(
    host_isa: str,
    monkeypatch: pytest.MonkeyPatch,
    caplog: pytest.LogCaptureFixture,
    function: bytes,
    stand_in: bytes | None,
    reason: str,
) -> None:
    real = binding.ggml_address

    def address(name: bytes) -> int | None:
        return (stand_in and real(stand_in)) if name == function else real(name)

    monkeypatch.setattr(binding, "ggml_address", address)
    with caplog.at_level(logging.INFO, "llamakv"):
        assert Kernels.create() is None
    assert reason in caplog.text


def test_a_missing_library_or_isa_is_logged(
    monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    with caplog.at_level(logging.INFO, "llamakv"):
        monkeypatch.setenv("LLAMAKV_ISA", "mmx")
        assert Kernels.create() is None
        assert "LLAMAKV_ISA is 'mmx'" in caplog.text
        monkeypatch.setattr(binding, "_FILE", "absent.so")
        assert Kernels.create() is None
        assert "without its kernel library" in caplog.text


def test_an_engine_warns_of_a_forced_isa_that_it_cannot_use(open_engine, monkeypatch, caplog):
    monkeypatch.setenv("LLAMAKV_ISA", "avx3")
    with caplog.at_level(logging.WARNING, "llamakv"):
        assert open_engine().stats().kernels == ()
    assert "LLAMAKV_ISA is 'avx3', but this CPU runs" in caplog.text


def test_every_isa_of_the_cpu_is_offered_unless_one_is_forced(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    def cpu(*isas: bytes) -> SimpleNamespace:
        return SimpleNamespace(llamakv_supports=lambda isa: isa in isas)

    monkeypatch.delenv("LLAMAKV_ISA", raising=False)
    assert binding.choose_isas(cpu(b"neon")) == ["neon"]
    assert binding.choose_isas(cpu(b"avx2", b"avx512")) == ["avx512", "avx2"]
    with monkeypatch.context() as forcing:
        forcing.setenv("LLAMAKV_ISA", "AVX2")
        assert binding.choose_isas(cpu(b"avx2", b"avx512")) == ["avx2"]
    with pytest.raises(binding.Unavailable, match="runs none of"):
        binding.choose_isas(cpu())
    monkeypatch.setenv("LLAMAKV_ISA", "avx2")
    assert binding.choose_isas(cpu(b"avx2", b"avx512")) == ["avx2"]


def test_weights_are_packed_only_if_the_copy_fits(
    tiny: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(packing, "_has_accelerator", lambda: False)
    path = tiny / "llama-Q8_0.gguf"
    size = path.stat().st_size
    monkeypatch.setattr(packing, "free_memory", lambda: 2 * size)
    assert packing.choose(tensors(path)).budget > size
    assert packing.choose(tensors(path), evictable=False).budget == 0
    monkeypatch.setattr(packing, "free_memory", lambda: size // 2)
    assert packing.choose(tensors(path)).budget == 0


def test_a_copy_counts_at_its_own_size(monkeypatch):
    monkeypatch.setattr(packing, "_has_accelerator", lambda: False)
    for free, budget in (1400, 0), (1440, 1080):  # Ten blocks of 66 bytes take 106 each.
        monkeypatch.setattr(packing, "free_memory", lambda free=free: free)
        assert packing.choose([Tensor("q", Type.IQ2_XXS, 660, Path(), 0)]).budget == budget


def test_only_the_layers_in_ram_count_beside_a_gpu_but_those_twice(monkeypatch):
    names = [*(f"blk.{n}.ffn_up.weight" for n in range(12)), "output.weight"]
    listed = [Tensor(name, 8, 100, Path(), 0) for name in names]
    monkeypatch.setattr(packing, "free_memory", lambda: 800)
    assert packing.choose(listed, gpu_layers=10) == packing.Budgets(300, 300)
    assert packing.choose(listed, gpu_layers=9) == packing.Budgets(0)


def test_experts_go_without_a_copy_first(monkeypatch: pytest.MonkeyPatch) -> None:
    listed = [Tensor("q", 8, 100, Path(), 0), Tensor("up_exps", 8, 900, Path(), 100)]
    monkeypatch.setattr(packing, "_has_accelerator", lambda: False)
    monkeypatch.setattr(packing, "free_memory", lambda: 2000)
    assert packing.choose(listed) == packing.Budgets(1500, 1500, nearly_all=True)
    monkeypatch.setattr(packing, "free_memory", lambda: 400)
    assert packing.choose(listed) == packing.Budgets(150, 0)


@pytest.mark.parametrize(
    ("free", "pages", "copy"),
    [(1320, False, 890), (1000, False, 650), (999, False, 0), (1200, True, 0), (2000, True, 0)],
)
def test_experts_get_what_is_left_unless_they_are_paged(monkeypatch, free, pages, copy):
    monkeypatch.setattr(packing, "_has_accelerator", lambda: False)
    monkeypatch.setattr(packing, "free_memory", lambda: free)
    listed = [Tensor("q", 8, 100, Path(), 0), Tensor("up_exps", 8, 900, Path(), 100)]
    assert packing.choose(listed, pages=pages) == packing.Budgets(free * 3 // 8, copy)
