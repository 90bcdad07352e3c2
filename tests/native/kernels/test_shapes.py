"""Whole graphs in the shapes of published models: which nodes are ours, and what they need."""

import contextlib
import ctypes
import math
import platform
import re
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.bare import BareContext
from benchmarks.ceilings import Ceilings
from benchmarks.sdist import llama_cpp_source
from benchmarks.shapes import write_shape
from benchmarks.work import Work
from llamakv.models import plan
from llamakv.native.kernels import packing
from llamakv.native.library import ggml_function, lib
from tests.engines import worker_of
from tests.native.kernels.conftest import ROOT
from tests.native.kernels.test_llama_cpp import distance, opened


def written(name, folder):
    return write_shape(
        name, llama_cpp_source() / "models/ggml-vocab-starcoder.gguf", folder / "model.gguf"
    )


def logits(path, isa, **options):
    tokens = np.random.default_rng(0).integers(5000, size=100).tolist()
    with contextlib.closing(BareContext(path, isa, 1, **options)) as context:
        return np.concatenate([context.logits(tokens[:count]).copy() for count in (40, 1, 3)])


@pytest.mark.parametrize(
    ("name", "copied"),
    [
        *((name, True) for name in ("gemma", "latent", "mamba", "qwen3.6", "gpt-oss", "lfm")),
        *((name, False) for name in ("qwen3.6", "gpt-oss") if platform.machine() == "x86_64"),
    ],
)
def test_the_heavy_nodes_are_ours_and_match_llama_cpp(name, copied, tmp_path):
    budgets = packing.Budgets(1 << 30, (1 << 30) * copied)
    path, left, callbacks = written(f"small-{name}", tmp_path), [], []
    describe = ggml_function("ggml_op_desc", ctypes.c_char_p, ctypes.c_void_p)

    def watch(params):
        hook = type(params.cb_eval)(ctypes.cast(params.cb_eval, ctypes.c_void_p).value)

        @lib.ggml_backend_sched_eval_callback
        def on_node(node, ask, data):
            wanted = hook(node, ask, data)
            left.append(describe(node).decode())
            return wanted

        callbacks.append(on_node)
        params.cb_eval = on_node

    ours = logits(path, BareContext.best(), adjust=watch, budgets=budgets)
    assert distance(ours, logits(path, None)) < 0.03
    heavy = {"FLASH_ATTN_EXT", "MUL_MAT", "MUL_MAT_ID", "ADD_ID", "GEGLU", "TANH", "SSM_SCAN"}
    assert not heavy & set(left)


def test_a_token_meets_few_barriers_under_llama_cpps_own_allocator(tmp_path):
    """ggml asks whether to abort after each convoy, and each of its own nodes."""
    nodes = 0

    @lib.ggml_abort_callback
    def count(_):
        nonlocal nodes
        nodes += 1
        return False

    with opened(written("small-hybrid", tmp_path), ours=True, n_threads=2) as context:
        context.logits((0, range(5)))
        lib.llama_set_abort_callback(context.pointer, count, None)
        context.logits((0, [5]))
    assert 10 < nodes <= 25


def test_the_profile_times_each_node_of_a_convoy(tmp_path):
    """One thread has no convoys."""
    path, found = written("small-hybrid", tmp_path), []
    for threads in "12":
        command = [sys.executable, "-m", "benchmarks.profile", path, "--threads", threads]
        table = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
        found.append(sum(map(int, re.findall(r"(\d+) nodes", table))))
    empty = 3 * 4  # Each recurrent layer has four, which one thread does not drop.
    assert found[0] - empty == found[1] > 100


def test_mamba_states_stay_with_their_sequences_in_any_order(tmp_path):
    """Sequences fork, swap places, and sit steps out."""
    path, rng, results = written("small-mamba", tmp_path), np.random.default_rng(0), []
    orders = [[0, 1, 2, 3]] * 2 + [rng.permutation(4)[: rng.integers(1, 5)] for _ in range(20)]
    steps = [[(int(i), rng.integers(5000, size=2)) for i in order] for order in orders]
    for ours in (True, False):
        with opened(path, ours=ours) as context:
            context.logits((0, range(20)))
            for fork in (1, 2):
                lib.llama_memory_seq_cp(context.memory, 0, fork, -1, -1)
            results.append(np.concatenate([context.logits(*runs) for runs in steps]))
    assert distance(*results) < 0.03


def test_an_engine_expands_codebook_types_only_for_few_threads(tmp_path, open_engine):
    """All the matrices in its layers are of such a type."""
    path, packed = written("small-gemma", tmp_path), []
    for threads in (1, 9):
        engine = open_engine(path, n_ctx=256, n_threads=threads, trial_run=False)
        packed.append(worker_of(engine).session.loaded.plan.needs[0].packed)
    heads = 5 * 256 + 512
    weights = 256 * (6 * (3 * 1024 + 2 * 256) + (8 + 4 + 4 + 8) * heads)
    assert packed[0] - packed[1] == weights // 256 * 138


def test_other_types_keep_their_copy_where_the_codebook_types_have_no_room(
    tmp_path, open_engine, monkeypatch
):
    path = written("small-gemma", tmp_path)
    monkeypatch.setattr(plan, "_RAM_RESERVE", 0)
    monkeypatch.setenv("LLAMAKV_FREE_RAM", str(int(path.stat().st_size * 1.48)))
    engine = open_engine(path, n_ctx=256, n_batch=16, n_seq_max=2, n_threads=1, trial_run=False)
    loaded = worker_of(engine).session.loaded
    assert loaded.model.code_path.packs
    assert not loaded.plan.expands
    assert loaded.model.kernels.packed_bytes() > 0


def test_the_experts_copy_gives_way_to_the_pool(tmp_path, open_engine, monkeypatch):
    """The longest context leaves the experts no room, though the weights alone would fit."""
    path, copies = written("half-qwen3.6", tmp_path), []
    monkeypatch.setattr(plan, "_RAM_RESERVE", 0)
    for fills, n_ctx in (0.5, 256), (0.8, 256), (0.8, 32768):
        monkeypatch.setenv("LLAMAKV_FREE_RAM", str(free := int(path.stat().st_size / fills)))
        engine = open_engine(path, n_ctx=n_ctx, n_batch=16, n_seq_max=2, trial_run=False)
        loaded = worker_of(engine).session.loaded
        copies.append(copy := loaded.model.kernels.packed_bytes())
        ram = loaded.plan.with_copy_of(copy).needs[0]
        assert loaded.plan.pages == (n_ctx > 256)
        assert copy * 0.96 < ram.packed <= copy < free - ram.kv - ram.buffers
        assert ram.total == loaded.plan.needs[0].total
        engine.close()
    assert copies[0] > copies[1] > 2 * copies[2]


def test_a_floor_counts_windows_and_skips_what_the_last_layer_can(tmp_path):
    work, heads = Work.of(written("small-gemma", tmp_path)), 5 * 256 + 512
    mixing, feed_forward = 256 * (24 * heads + 6 * 2 * 256), 3 * 256 * 1024
    last_queries_and_output = 2 * 256 * 8 * 512
    products = 10 * mixing - 9 * last_queries_and_output + (5 * 10 + 1) * feed_forward
    assert work.floor(Ceilings(math.inf, 1, math.inf), 10) == products
    assert work.floor(Ceilings(math.inf, math.inf, 1), 1, 999) == 2 * 8 * (
        5 * 256 * 512 + 512 * 1000
    )
