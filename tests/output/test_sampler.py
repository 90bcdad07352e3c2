import math
from collections import Counter

import numpy as np
import pytest

from llamakv import InvalidRequestError, WorkerError
from llamakv.core.options import Settings
from llamakv.output.sampler import Sampler


def logits_of(*probabilities):
    return np.log(np.array(probabilities, np.float32))


def shares(logits, **options):
    sampler = Sampler(Settings(**{"temperature": 1, "top_p": 1, "seed": 0, **options}), ())
    counts = Counter(sampler.sample(logits.copy(), []) for _ in range(3000))
    return [counts[token] / 3000 for token in range(len(logits))]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_p": 0.75, "top_k": 3}, [0, 4, 0, 3]),
        ({"top_p": 0.6, "temperature": 0.5}, [0, 16, 0, 9]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"min_p": 0.9, "min_keep": 3}, [0, 4, 2, 3]),
        ({"logit_bias": {1: -math.inf, 0: math.log(5)}}, [5, 0, 2, 3]),
    ],
)
def test_tokens_are_drawn_in_the_right_proportions(options, weights):
    drawn = shares(logits_of(0.1, 0.4, 0.2, 0.3), **options)
    assert drawn == pytest.approx([w / sum(weights) for w in weights], abs=0.03)
    assert [share == 0 for share in drawn] == [weight == 0 for weight in weights]


@pytest.mark.parametrize("last_n", [-1, 0, 1, 5])
def test_penalties_count_the_window_as_it_slides(last_n):
    penalties = {"repeat_penalty": 2, "frequency_penalty": 0.5, "presence_penalty": 0.25}
    sampler = Sampler(Settings(temperature=0, penalty_last_n=last_n, **penalties), ())
    rng, tokens = np.random.default_rng(0), [0, 0, 0, 1, 2, 2, 2]
    for _ in range(30):
        logits = rng.normal(size=6).astype(np.float32)
        expected = logits.copy()
        window = tokens if last_n < 0 else tokens[len(tokens) - last_n :]
        for token, count in Counter(window).items():
            expected[token] *= 0.5 if logits[token] > 0 else 2
            expected[token] -= 0.5 * count + 0.25
        tokens.append(sampler.sample(logits, tokens))
        np.testing.assert_allclose(logits, expected, atol=1e-6)


def test_a_seed_fixes_the_draws():
    def draws(seed):
        sampler = Sampler(Settings(seed=seed), ())
        return [sampler.sample(np.zeros(100, np.float32), []) for _ in range(20)]

    assert draws(7) == draws(7) != draws(-7)
    assert draws(None) != draws(None)


@pytest.mark.parametrize("count", [3, 16, 17, 90])
def test_a_bias_of_any_length_is_added(count):
    logits = np.ones(100, np.float32)
    Sampler(Settings(logit_bias={n: n / 2 for n in range(count)}), ()).sample(logits, [])
    assert logits.tolist() == [1 + n / 2 * (n < count) for n in range(100)]


def test_a_ban_beats_a_bias():
    sampler = Sampler(Settings(temperature=0, logit_bias={0: 100}), {0})
    assert sampler.sample(logits_of(0.9, 0.1), []) == 1


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_logits_with_no_winner_are_an_error(value):
    with pytest.raises(WorkerError, match="No token can be sampled"):
        Sampler(Settings(), ()).sample(np.full(3, value, np.float32), [])


def test_a_processor_that_returns_nothing_is_told_so():
    with pytest.raises(InvalidRequestError, match="must return the logits"):
        Sampler(Settings(logits_processor=lambda *_: None), ()).sample(logits_of(0.5, 0.5), [0])
