"""Who multiplies. No test here depends on which code path this machine finds faster."""

from collections import Counter

import gguf
import pytest

from llamakv.core.progress import LoadMonitor
from llamakv.models.shape import read_shape
from llamakv.models.trial import survey, timing
from llamakv.models.trial.stand_in import StandIn
from llamakv.native.code_path import CodePath
from llamakv.native.kernels import usable_isas
from llamakv.native.quantize import quantize
from tests.engines import ENDLESS, assert_like_cold, held, random_tokens, worker_of
from tests.tiny_models import KINDS

Q = gguf.GGMLQuantizationType
AMX, AVX512 = CodePath("amx", packs=True), CodePath("avx512", packs=True)
ATTENTION, THEIRS = CodePath("amx", repacks=True), CodePath(repacks=True)


@pytest.fixture(autouse=True)
def nothing_forced(monkeypatch):
    monkeypatch.delenv("LLAMAKV_ISA")


@pytest.fixture
def timed(monkeypatch):
    """The code paths of each timing that was started."""
    jobs, rehearse = [], timing.rehearse

    def spy(function, job, monitor):
        jobs.append([CodePath(*fields) for fields in job["code_paths"]])
        return rehearse(function, job, monitor)

    monkeypatch.setattr(timing, "rehearse", spy)
    return jobs


def look(weights=survey.Q4_K_M, experts=False):
    return survey.survey(weights, LoadMonitor(""), experts=experts, kernels=True, packs=True)


@pytest.mark.parametrize(
    ("seconds", "winner"),
    [
        ((1, 2, 3, 4), AMX),
        ((1.01, 1, 3, 4), AVX512),
        ((1.04, 2, 1, 1), AMX),
        ((1.2, 2, 1.04, 1), ATTENTION),
        ((1.2, 2, 1.2, 1), THEIRS),
    ],
)
def test_the_fastest_wins_and_a_near_tie_goes_to_ours(seconds, winner):
    rivals = [AMX, AVX512, ATTENTION, THEIRS]
    ranked = timing.fastest_first([CodePath(), *rivals], dict(zip(rivals, seconds, strict=True)))
    assert (ranked[0], ranked[-1]) == (winner, CodePath())


@pytest.mark.parametrize(("older_seconds", "winner"), [(0.95, "avx512"), (0.85, "avx512bw")])
def test_older_vectors_must_win_clearly(older_seconds, winner):
    seconds = {AVX512: 1, CodePath("avx512bw", packs=True): older_seconds}
    assert timing.fastest_first(list(seconds), seconds)[0].isa == winner


def test_one_quiet_moment_of_a_busy_host_decides_nothing():
    rounds = [[2, 3], [2, 1.5], [4, 6], [1.6, 2.4], [3, 4.5]]
    first, second = timing.usual_seconds([rounds, [[1, 1.5]] * 5])
    assert second / first == pytest.approx(1.5)


def test_a_clock_that_misses_a_step_gives_no_timings():
    assert timing.usual_seconds([[[1, 2]], [[0, 1]]]) == []


def test_ours_and_llama_cpps_are_timed_once_for_a_mix_of_types(timed):
    first = look()
    ours = [CodePath(isa, packs=True) for isa in usable_isas()[:2]]
    assert timed == [[*ours, CodePath(ours[0].isa, repacks=True), THEIRS]]
    assert all(seconds > 0 for seconds in first.seconds.values())
    assert look({kind: size * 2 for kind, size in survey.Q4_K_M.items()}) == first
    assert len(timed) == 1


def test_experts_and_types_that_we_do_not_multiply_are_timed_too(timed):
    found = look({Q.Q4_K.value: 1 << 30, Q.IQ1_S.value: 1 << 30}, experts=True)
    assert found.crashes == []
    assert CodePath(usable_isas()[0], packs=True, repacks=True) in found.seconds


def test_a_forced_isa_and_a_tiny_model_are_not_timed(timed, tiny, monkeypatch):
    assert look(read_shape(tiny).weights).code_paths[0].isa == usable_isas()[0]
    monkeypatch.setenv("LLAMAKV_ISA", oldest := usable_isas()[-1])
    assert look().code_paths[0] == CodePath(oldest, packs=True)
    assert timed == []


@pytest.mark.parametrize(
    ("index", "kernels"),
    [(0, ["activation", "attention", "copy", "matmul", "norm", "rope", "sum"]), (-1, [])],
)
def test_the_engine_runs_the_winner(real_model, open_engine, monkeypatch, index, kernels):
    def measure(stand_in, rivals, monitor):
        return dict.fromkeys(rivals, 2.0) | {rivals[index]: 1.0}, []

    monkeypatch.setattr(timing, "measure", measure)
    engine = open_engine(real_model, n_ctx=256, trial_run=False)
    assert sorted(name.partition(":")[0] for name in engine.stats().kernels) == kernels
    assert worker_of(engine).session.loaded.plan.packs == bool(kernels)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("quant", ["Q8_0", "F16"])
def test_llama_cpps_path_is_right_for_several_sequences_in_a_step(
    tiny_model, open_engine, tmp_path, kind, quant
):
    quantize(tiny_model(kind), tmp_path / "model.gguf", quant, 1)
    engine = open_engine(tmp_path / "model.gguf", kernels="llama.cpp", trial_run=False)
    prompts = [random_tokens(8, seed) for seed in range(3)]
    with held(engine):
        replies = [
            engine.complete(each, max_tokens=4, logprobs=True, **ENDLESS) for each in prompts
        ]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_like_cold(engine, prompt, reply.result(), tolerance=0.1)


@pytest.mark.parametrize("experts", [False, True])
def test_the_stand_in_has_the_models_shares_of_types(experts):
    weights = {Q.Q4_0.value: 18 * 3 << 25, Q.Q8_0.value: 34 << 25, Q.I32.value: 1 << 40}
    with StandIn.with_mix(weights, experts).written() as path:
        values = Counter()
        for tensor in gguf.GGUFReader(path).tensors:
            values[tensor.tensor_type] += tensor.n_elements
        assert read_shape(path).experts == experts
    assert values[Q.Q4_0] / values.total() == pytest.approx(0.75, abs=0.06)
    assert values[Q.Q8_0] / values.total() == pytest.approx(0.25, abs=0.06)


def test_a_sound_build_runs_a_stand_in_of_every_type():
    stand_in = StandIn.with_each(dict.fromkeys(map(int, Q), 1), experts=False)
    code_paths = [CodePath(usable_isas()[0], packs=True), THEIRS, CodePath()]
    assert survey.probe(stand_in, code_paths, LoadMonitor("")) == []
