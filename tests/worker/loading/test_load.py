import contextlib

import pytest

from llamakv import EngineConfig
from llamakv.core.progress import LoadMonitor
from llamakv.native.kernels import packing
from llamakv.worker.loading import load


@pytest.mark.parametrize("taken", [False, True])
def test_memory_that_is_taken_during_the_trial_is_not_packed_into(real_model, monkeypatch, taken):
    choose = load.choose_code_path

    def choose_and_take(*arguments):
        survey = choose(*arguments)
        if taken:
            monkeypatch.setattr(packing, "free_memory", lambda: 1 << 20)
        return survey

    monkeypatch.setattr(load, "choose_code_path", choose_and_take)
    config = EngineConfig(n_threads=1, n_ctx=512, trial_run=False)
    with contextlib.closing(load.load(real_model, config, LoadMonitor("model"))) as loaded:
        kernels = loaded.model.kernels
        assert (kernels is not None and kernels.packed_bytes() > 0) != taken
