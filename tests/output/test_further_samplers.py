"""DRY, typical sampling and XTC, against llama.cpp's own samplers."""

import ctypes
import itertools

import numpy as np
import pytest

from llamakv import BlockingEngine, InvalidRequestError
from llamakv.core.options import Settings
from llamakv.native.library import lib
from llamakv.output.filters import survivors
from llamakv.output.repetition import Dry
from tests.engines import ENDLESS, forcing, worker_of
from tests.tiny_models import TOKENS

START = TOKENS.index("<|im_start|>")


@pytest.fixture(scope="module")
def engine(tiny_model):
    with BlockingEngine(tiny_model(), n_threads=1) as shared:
        yield shared


def natively(samplers, logits, tokens=()):
    """The ids that are left, with their logits."""
    data = (lib.llama_token_data * len(logits))(*((n, x, 0) for n, x in enumerate(logits)))
    array = lib.llama_token_data_array(data, len(logits), -1, False)
    for sampler in samplers:
        for token in tokens:
            lib.llama_sampler_accept(sampler, token)
        lib.llama_sampler_apply(sampler, ctypes.byref(array))
        lib.llama_sampler_free(sampler)
    return {array.data[n].id: array.data[n].logit for n in range(array.size)}


def test_the_filters_leave_what_llama_cpps_chain_leaves():
    rng = np.random.default_rng(0)
    cases = itertools.product([0, 20], [0.3, 0.9, 1], [0.8, 1], [0, 0.05], [0.02, 0.1, 1], [1, 6])
    for top_k, typical, top_p, min_p, threshold, keep in cases:
        logits = rng.normal(0, 2, 100).astype(np.float32)
        chain = [
            lib.llama_sampler_init_top_k(top_k),
            lib.llama_sampler_init_typical(typical, keep),
            lib.llama_sampler_init_top_p(top_p, keep),
            lib.llama_sampler_init_min_p(min_p, keep),
            lib.llama_sampler_init_xtc(1, threshold, keep, 0),
        ]
        limits = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "min_keep": keep}
        settings = Settings(typical_p=typical, xtc_threshold=threshold, **limits)
        assert set(survivors(logits, settings, excludes_top=True)) == set(natively(chain, logits))


@pytest.mark.parametrize("breakers", [[], ["\n", ":"], ["ab", " "]])
def test_dry_takes_from_each_logit_what_llama_cpp_takes(engine, breakers):
    vocabulary = worker_of(engine).session.loaded.model.vocabulary
    rng, penalized = np.random.default_rng(0), 0
    texts = (ctypes.c_char_p * len(breakers))(*(breaker.encode() for breaker in breakers))
    for allowed, last_n, _ in itertools.product([0, 2, 4], [12, 999], range(12)):
        phrase = rng.choice([*b"aaabbcc:", TOKENS.index("Ġt")], 7).tolist()
        tokens = [*phrase, *rng.choice(phrase, 9).tolist(), *phrase, 10, *phrase[: rng.integers(7)]]
        native = lib.llama_sampler_init_dry(
            vocabulary._pointer, 0.8, 1.5, allowed, last_n, texts, len(texts)
        )
        logits = np.zeros(vocabulary.size, np.float32)
        expected = natively([native], logits, tokens)
        options = {"dry_allowed_length": allowed, "dry_penalty_last_n": last_n}
        settings = Settings(
            dry_multiplier=0.8, dry_base=1.5, dry_sequence_breakers=breakers, **options
        )
        Dry(settings, vocabulary.piece).penalize(logits, tokens)
        np.testing.assert_allclose(logits, [*expected.values()], 1e-5)
        penalized += logits.any()
    assert penalized > 5


def test_dry_breaks_a_loop(engine):
    options = {"logit_bias": {65: 40}, "max_tokens": 30, **ENDLESS}
    assert engine.complete("Go", **options).result().text == "A" * 30
    assert "A" * 15 not in engine.complete("Go", dry_multiplier=1, **options).result().text


@pytest.mark.parametrize(
    ("options", "drawn"),
    [
        ({"xtc_probability": 1}, "C"),
        ({"xtc_probability": 0.5, "temperature": 0}, "AC"),
        ({"xtc_probability": 1, "xtc_threshold": 0.6}, "ABC"),
        ({"typical_p": 0.1}, "B"),
    ],
)
def test_the_options_reach_the_draw(engine, options, drawn):
    def three(_, logits):
        logits[:] = -np.inf
        logits[65:68] = np.log([0.5, 0.3, 0.2])
        return logits

    reply = engine.complete("Go", logits_processor=three, max_tokens=60, seed=0, top_p=1, **options)
    assert set(reply.result().text) == set(drawn)


@pytest.mark.parametrize("seed", [-1, 2**32 - 1])
def test_llama_cpps_random_seeds_are_random(engine, seed):
    options = {"seed": seed, "max_tokens": 30, "ignore_eos": True, "temperature": 2}
    assert len({engine.complete("Go", **options).result().text for _ in "ab"}) == 2


@pytest.mark.parametrize("options", [{"logprobs": True}, {"top_logprobs": 2}])
def test_a_prefill_says_where_to_get_logprobs(engine, options):
    with pytest.raises(InvalidRequestError, match="call score"):
        engine.prefill("Go", **options)


@pytest.mark.parametrize("method", ["chat", "complete"])
@pytest.mark.parametrize(
    ("stop", "said", "text", "stops"),
    [
        ("<|im_start|>", [65, START, 66], "A", True),
        ("<|im_start|>", [START, 66], "", True),
        ("<|im_start|>", [65, *b"<|im_start|>", 66], "A", True),
        ("<|im_start|>Q", [START, 81, 66], "", True),
        ("\n<|im_start|>Q", [65, START, 66, 10, START, 81, 67], "AB", True),
        ("<|im_start|>Q", [65, START, 66, START], "AB", False),
        ("start", [65, START, 66], "AB", False),
    ],
)
def test_a_stop_string_may_spell_a_control_token(engine, method, stop, said, text, stops):
    start = getattr(engine, method)
    result = start("Go", stop=stop, logits_processor=forcing(said), max_tokens=len(said)).result()
    assert (result.text, result.stop_string) == (text, stop if stops else None)
    assert len(result.token_ids) == len(said) - stops
