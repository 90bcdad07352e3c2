import itertools

import numpy as np
import pytest

from llamakv.native.sampling import (
    NO_WINNER,
    Chain,
    draw_in_numpy,
    fastest_draw,
    log_total,
    log_total_in_numpy,
)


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
        chain, key = Chain(*values), int(rng.integers(2**32))
        assert compiled(logits, chain, key) == draw_in_numpy(logits, chain, key), values


@pytest.mark.parametrize("top_k", [0, 40])
def test_tokens_are_drawn_as_often_as_they_are_likely(top_k):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, 150).astype(np.float32)
    ids = (-logits).argsort()[: top_k or None]
    draw, chain, keys = fastest_draw(), Chain(1, 1, 0, top_k, 1), rng.integers(2**32, size=60_000)
    counts = np.bincount([draw(logits, chain, key) for key in keys.tolist()], minlength=150)[ids]
    expected = len(keys) * np.exp(logits[ids]) / np.exp(logits[ids]).sum()
    assert counts.sum() == len(keys)
    assert ((counts - expected) ** 2 / expected).sum() < len(ids) + 4 * np.sqrt(2 * len(ids))


@pytest.mark.parametrize("min_keep", [1, 2])
def test_top_p_keeps_the_first_of_equal_tokens(min_keep):
    draw, chain = fastest_draw(), Chain(1, 0.349, 0, 0, min_keep)
    logits = np.zeros(200, np.float32)
    assert {draw(logits, chain, key) for key in range(2000)} == set(range(70))


@pytest.mark.parametrize("top_k", [0, 40])
def test_a_slight_change_in_the_logits_seldom_changes_the_token(top_k):
    rng, draw, chain = np.random.default_rng(0), fastest_draw(), Chain(1, 1, 0, top_k, 1)
    changed = 0
    for key in rng.integers(2**32, size=400).tolist():
        logits = rng.normal(0, 1.5, 2000).astype(np.float32)
        nudged = logits + rng.normal(0, 0.05, 2000).astype(np.float32)
        changed += draw(logits, chain, key) != draw(nudged, chain, key)
    assert changed < 40


@pytest.mark.parametrize("key", [0, 2**32 - 1])
@pytest.mark.parametrize("top_p", [0.999999, 1])
def test_no_random_number_draws_a_banned_token(key, top_p):
    logits = np.full(2000, -np.inf, np.float32)
    logits[500:900] = np.linspace(-3, 0, 400)
    for draw in (fastest_draw(), draw_in_numpy):
        assert 500 <= draw(logits, Chain(1, top_p, 0, 0, 999), key) < 900


@pytest.mark.parametrize("at", [0, 70, 199])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_bad_logit_anywhere_means_no_winner(at, value):
    logits = np.zeros(200, np.float32)
    logits[at] = value
    for draw in (fastest_draw(), draw_in_numpy):
        assert draw(logits, Chain(1, 0.9, 0, 0, 1), 5) == NO_WINNER


@pytest.mark.parametrize("total", [log_total, log_total_in_numpy])
@pytest.mark.parametrize("size", [1, 63, 262_144])
@pytest.mark.parametrize(("mean", "spread"), [(0, 0.01), (-100, 4), (30, 40)])
def test_a_rows_total_is_that_of_float64(total, size, mean, spread):
    logits = np.random.default_rng(size).normal(mean, spread, size).astype(np.float32)
    logits[1::7] = -np.inf
    for row in (logits, logits[::3]):
        assert total(row) == pytest.approx(np.logaddexp.reduce(row.astype(np.float64)), abs=1e-5)
        assert total(row) >= row.max()


@pytest.mark.parametrize("total", [log_total, log_total_in_numpy])
@pytest.mark.parametrize("best", [np.nan, np.inf, -np.inf])
def test_a_row_with_no_finite_best_logit_has_that_as_its_total(total, best):
    logits = np.full(200, -np.inf, np.float32)
    logits[70] = best
    np.testing.assert_equal(total(logits), best)


def test_the_total_is_compiled(monkeypatch):
    monkeypatch.delattr("llamakv.native.sampling.log_total_in_numpy")
    assert log_total(np.zeros(8, np.float32)) == pytest.approx(np.log(8))
