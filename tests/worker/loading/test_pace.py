from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from llamakv.worker.drafting.costs import StepCosts
from llamakv.worker.loading.pace import Pace, measure_pace
from llamakv.worker.step import PromptBudget
from tests.engines import worker_of


class Device:
    """A context with a clock of its own."""

    def __init__(self, step, token, *, on_gpu):
        self.step, self.token, self.on_gpu = step, token, on_gpu
        self.now, self.widths = 0.0, []
        self.sizes = SimpleNamespace(n_batch=512, micro_batch=512)
        self.model = SimpleNamespace(uploads=False, vocabulary=SimpleNamespace(size=100))
        self.memory = SimpleNamespace(truncate=lambda *_: None)

    def cost(self, tokens):
        return self.step + (tokens - 1) * self.token

    def decode(self, runs):
        width = len(runs[0].tokens)
        compiling = self.on_gpu and width not in self.widths
        self.now += self.cost(width) + compiling
        self.widths.append(width)

    def pace(self):
        with mock.patch("llamakv.worker.loading.pace._clock", side_effect=lambda: self.now):
            return measure_pace(self, self.model, lambda: None)


class Offloading(Device):
    """From 32 tokens on, a step copies weights to the GPU for a second, and is then quick."""

    def __init__(self):
        super().__init__(0.050, 0.010, on_gpu=True)
        self.model.uploads = True

    def cost(self, tokens):
        return super().cost(tokens) if tokens < 32 else 1 + tokens * 0.001


def cpu():
    return Device(0.010, 0.002, on_gpu=False)


def gpu():
    return Device(0.060, 0.0005, on_gpu=True)


@pytest.mark.parametrize(("device", "widest"), [(cpu(), 16), (gpu(), 256)])
def test_the_warm_up_finds_both_costs_with_as_few_tokens_as_tell(device, widest):
    pace = device.pace()
    assert (pace.step_seconds, pace.token_seconds) == pytest.approx((device.step, device.token))
    assert max(device.widths) == widest


def test_steps_that_are_too_short_to_time_leave_the_defaults():
    assert Device(0.0001, 0.00001, on_gpu=False).pace() is None


@pytest.mark.parametrize(("device", "shared", "lone"), [(cpu(), 32, 480), (gpu(), 112, 880)])
def test_budgets_start_at_the_devices_size_and_stay_there(device, shared, lone):
    budget = PromptBudget()
    budget.seed(device.pace())
    for _ in range(10):
        assert (budget.shared(), budget.lone()) == pytest.approx((shared, lone), abs=16)
        budget.learn(budget.shared(), device.cost(budget.shared()))


@pytest.mark.parametrize(("knows", "least", "most"), [(True, 512, 512), (False, 64, 80)])
def test_an_upload_is_charged_to_the_step_and_not_to_its_tokens(knows, least, most):
    device, budget = Offloading(), PromptBudget()
    pace = device.pace()
    assert pace.token_seconds == pytest.approx(device.token)  # Drafts are narrow.
    budget.seed(pace if knows else replace(pace, wide=None))
    for _ in range(10):
        for tokens in (min(budget.lone(), 512), 20, min(budget.lone(), 512)):
            budget.learn(tokens, device.cost(tokens))
    assert least <= min(budget.lone(), 512) <= most


def test_a_gpus_budget_recovers_from_slow_steps():
    device, budget = gpu(), PromptBudget()
    budget.seed(device.pace())
    budget.learn(112, 10)
    assert budget.shared() == 16
    for _ in range(8):
        budget.learn(budget.shared(), device.cost(budget.shared()))
    assert budget.shared() >= 96


@pytest.mark.parametrize(("device", "least", "most"), [(cpu(), 2, 4), (gpu(), 1, 1.4)])
def test_an_untried_draft_is_priced_by_the_device(device, least, most):
    costs = StepCosts()
    costs.seed(device.pace())
    assert least < costs.estimate({0: 1.0}, 31) < most


def test_an_engine_starts_from_what_its_warm_up_measured(open_engine, monkeypatch):
    monkeypatch.setattr("llamakv.worker.loading.load.measure_pace", lambda *_: Pace(0.06, 0.0005))
    session = worker_of(open_engine()).session
    assert session.scheduler.budget.shared() == 112
    assert session.speculation.costs.estimate({0: 1.0}, 31) < 1.4


def test_few_sequences_stay_where_every_cell_costs_attention(open_engine, monkeypatch):
    def sequences(**options):
        engine = open_engine(kernels="llama.cpp", **options)
        return worker_of(engine).session.loaded.context.sizes.n_seq_max

    assert sequences() == 64
    monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")  # As on Vulkan.
    assert (sequences(), sequences(parallel=12), sequences(n_seq_max=40)) == (8, 12, 40)
