import itertools

import numpy as np
import pytest

from llamakv.native.sampling import NO_WINNER, Chain, draw_in_numpy, fastest_draw


@pytest.mark.parametrize("size", [1, 63, 1500])
@pytest.mark.parametrize("spread", [0.5, 4, 40])
def test_the_compiled_draw_picks_what_a_full_sort_in_float64_picks(size, spread):
    compiled, rng = fastest_draw(), np.random.default_rng(size)
    assert compiled is not draw_in_numpy
    chains = itertools.product(
        [0, 1e-9, 0.7, 5], [0, 0.3, 0.99, 1], [0, 1e-6, 0.05, 1], [0, 1, 40, 9999], [0, 50]
    )
    for values in chains:
        logits = rng.normal(0, spread, size).astype(np.float32)
        logits[1::7] = -np.inf
        chain, uniform = Chain(*values), rng.random()
        # Rounding may move a boundary between two tokens past the random number.
        nearby = {draw_in_numpy(logits, chain, uniform * f) for f in (1 - 1e-5, 1, 1 + 1e-5)}
        assert compiled(logits, chain, uniform) in nearby, values


@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
@pytest.mark.parametrize("top_p", [0.999999, 1])
def test_no_random_number_draws_a_banned_token(uniform, top_p):
    logits = np.full(2000, -np.inf, np.float32)
    logits[500:900] = np.linspace(-3, 0, 400)
    for draw in (fastest_draw(), draw_in_numpy):
        assert 500 <= draw(logits, Chain(1, top_p, 0, 0, 999), uniform) < 900


@pytest.mark.parametrize("at", [0, 70, 199])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_bad_logit_anywhere_means_no_winner(at, value):
    logits = np.zeros(200, np.float32)
    logits[at] = value
    for draw in (fastest_draw(), draw_in_numpy):
        assert draw(logits, Chain(1, 0.9, 0, 0, 1), 0.5) == NO_WINNER
