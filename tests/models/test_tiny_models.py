"""The tiny models must be able to expose a wrong cache."""

import numpy as np
import pytest

from tests.models.loaded import Loaded
from tests.models.resolving import get
from tests.tiny_models import KINDS, PLAIN, write_tiny


@pytest.mark.parametrize("kind", KINDS)
def test_logprobs_follow_distant_tokens_and_not_the_batch_size(kind, tmp_path):
    tokens = np.random.default_rng(1).integers(len(PLAIN), size=300).tolist()
    with Loaded(get(write_tiny(kind, tmp_path / "m.gguf"))) as model:
        expected = model.logprobs(tokens)
        assert np.abs(model.logprobs(tokens, step=7) - expected).max() < 0.02
        assert np.abs(model.logprobs([65] * 10 + tokens[10:]) - expected).max() > 0.2
