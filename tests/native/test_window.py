"""A sliding-window model that keeps only its windows."""

import random

import pytest

from llamakv import DropMiddle
from tests.api.test_reuse import SCORED
from tests.engines import assert_like_cold, check_cache, drafting, forcing, held, random_tokens

SMALL = {"swa_full": False, "n_ctx": 2048, "n_batch": 32, "n_seq_max": 6}
"""Seven windows of 32 and a step are just the 256 sliding cells that llama.cpp then has."""


@pytest.fixture
def open_window(open_engine, tiny_model):
    return lambda **options: open_engine(tiny_model("gemma3"), **SMALL | options)


@pytest.fixture
def full(open_engine, tiny_model):
    return open_engine(tiny_model("gemma3"), speculation=False)


def test_every_sequence_can_run_on_from_shared_checkpoints(open_window, full):
    """Shared cells that have left a window would fill the sliding layers, were they kept."""
    engine, rng, seen = drafting(open_window(parallel=5)), random.Random(0), [[]]
    for _ in range(12):
        prompts = [
            (rng.choice(seen[-6:]) + random_tokens(rng.randint(1, 90), rng.randrange(999)))[:330]
            for _ in range(5)
        ]
        with held(engine):
            replies = [
                engine.complete(prompt, **{**SCORED, "max_tokens": rng.choice([2, 50])})
                for prompt in prompts
            ]
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_like_cold(full, prompt, reply.result(), tolerance=0.05)
            seen.append(prompt + reply.token_ids)
        check_cache(engine)
    assert [(tier.hits > 0, tier.faults) for tier in engine.stats().tiers.values()] == [
        (True, 0)
    ] * 2


def test_a_wrong_draft_is_cut_off_with_no_replay(open_window, full):
    engine, text = drafting(open_window()), random_tokens(100)
    said = [*text[:40], 1, *text[41:]]
    options = {"max_tokens": len(said), "logprobs": True, "logits_processor": forcing(said)}
    assert_like_cold(full, text, engine.complete(text, **options).result())
    stats = engine.stats()
    assert stats.decoded_tokens == 199 + stats.drafted_tokens - stats.accepted_tokens > 199


def test_the_tiers_hold_one_window_and_no_chunk_of_the_other_layout(open_window, tmp_path):
    prompt, sizes = random_tokens(640), []
    for swa_full, cached in ((False, 0), (False, 640), (True, 0)):
        with open_window(cache_dir=tmp_path, swa_full=swa_full) as engine:
            assert engine.prefill(prompt).result().usage.cached_tokens == cached
        sizes.append(engine.stats().tiers["disk"].bytes)
    assert sizes[0] == sizes[1] < 0.56 * (sizes[2] - sizes[1])


def test_a_drop_computes_what_is_kept_again(open_window):
    options = {**SCORED, "max_tokens": 150, "max_context": 128, "overflow": DropMiddle()}
    result = open_window().complete(random_tokens(100), **options).result()
    assert (len(result.token_ids), result.usage.dropped_tokens > 0) == (150, True)


def test_a_pool_no_larger_than_its_windows_keeps_every_cell(open_window):
    engine, prompt = open_window(n_ctx=256), random_tokens(200)
    engine.prefill(prompt).result()
    assert engine.complete(prompt[:60], **SCORED).result().usage.cached_tokens == 59
