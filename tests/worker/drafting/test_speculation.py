import numpy as np
import pytest

from llamakv import ModelError
from llamakv.worker.drafting.lookup import Lookup
from llamakv.worker.drafting.speculation import Speculation
from tests.engines import (
    ENDLESS,
    assert_like_cold,
    drafting,
    forcing,
    held,
    random_tokens,
    with_costs,
    worker_of,
)
from tests.fakes import Rig
from tests.tiny_models import TOKENS

PENALIZED = {"temperature": 0.9, "repeat_penalty": 1.2, "frequency_penalty": 0.1, "seed": 3}


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    monkeypatch.setattr("llamakv.worker.drafting.draft_model._clock", lambda: 0.0)


def test_lookup_copies_what_followed_the_longest_match():
    assert Lookup().guess([1, 2, 3, 7, 8, 9, 0, 2, 3, 5, 5, 1, 2, 3], 3) == (3, [7, 8, 9])


def test_lookup_goes_round_a_loop():
    assert Lookup().guess([5, 1, 2, 1, 2], 5) == (2, [1, 2, 1, 2, 1])


def test_lookup_offers_nothing_without_a_match():
    assert Lookup().guess([1, 2, 3, 2], 5) == (0, [])


@pytest.mark.parametrize(("per_token", "fewest", "most"), [(0.02, 4, 40), (1.5, 200, 200)])
def test_draft_length_follows_the_measured_cost(per_token, fewest, most):
    rig = Rig()
    rig.stepper._speculation = with_costs(Speculation(rig.pool, 48), per_token)
    first = rig.run([0, 1, 2, 3, 0, 0], 200)
    rig.run([0, 1, 2, 3, 0, 0], 200)  # Every draft is right from here on, and sizes get timed.
    before = rig.stepper.work.steps
    assert rig.run([0, 1, 2, 3, 0, 0], 200).token_ids == first.token_ids
    assert fewest <= rig.stepper.work.steps - before <= most


def test_drafting_stops_where_drafts_fail():
    rig = Rig()
    rig.stepper._speculation = with_costs(Speculation(rig.pool, 48), 0.4)
    rig.run([0, 1], 400)  # Random tokens, from so few that short matches are everywhere.
    assert rig.stepper.work.drafted_tokens < 40


@pytest.mark.parametrize("kind", ["llama", "gemma3", "mamba", "qwen35"])
@pytest.mark.parametrize("options", [{"temperature": 0}, PENALIZED], ids=["greedy", "penalized"])
def test_drafts_change_neither_the_distribution_nor_the_draws(
    open_engine, tiny_model, kind, options
):
    """Over three tokens, drafts are often right and often wrong.

    The plain engine must arrive at the same logits, after bias and penalties, within rounding. It
    then samples from the other's, so that rounding cannot make the two replies part.
    """
    plain, fast = open_engine(tiny_model(kind), speculation=False), open_engine(tiny_model(kind))
    options = {**options, "max_tokens": 40, "logit_bias": dict.fromkeys(b"abc", 30)}
    seen = {}

    def record(tokens, logits):
        seen[tokens.tobytes()] = logits.copy()
        return logits

    def compare(tokens, logits):
        np.testing.assert_allclose(logits, seen[tokens.tobytes()], atol=0.1)
        return seen[tokens.tobytes()]

    for first in range(0, 24, 3):
        asked = [(random_tokens(9, n), {**options, "seed": n}) for n in range(first, first + 3)]
        with held(drafting(fast)):
            replies = [fast.complete(p, logits_processor=record, **o) for p, o in asked]
        for (prompt, each), ids in zip(asked, [r.result().token_ids for r in replies], strict=True):
            assert (
                plain.complete(prompt, logits_processor=compare, **each).result().token_ids == ids
            )
    assert 50 < fast.stats().accepted_tokens < fast.stats().drafted_tokens - 50
    assert plain.stats().drafted_tokens == 0


@pytest.mark.parametrize(
    ("options", "drafted"),
    [({}, True), ({"cache_salt": "b"}, False), ({"cache": False}, False), (None, False)],
)
def test_earlier_replies_are_drafted_only_within_their_salt(engine, options, drafted):
    said = list(range(100, 160))
    drafting(engine).complete("Go on", max_tokens=60, logits_processor=forcing(said)).result()
    if options is None:
        engine.reset()
    engine.complete(
        "Go on", max_tokens=60, logits_processor=forcing(said), **options or {}
    ).result()
    accepted = engine.stats().accepted_tokens
    assert accepted > 40 if drafted else accepted == 0


def test_a_stop_string_inside_an_accepted_draft_ends_the_reply(engine):
    text = "".join(map(chr, range(40, 100)))
    reply = drafting(engine).complete(text, stop="PQ", logits_processor=forcing(text.encode()))
    assert (reply.result().text, reply.token_count) == (text[:40], 42)
    assert engine.stats().drafted_tokens > engine.stats().accepted_tokens > 20
    assert engine.stats().used_cells == 60 + 41


@pytest.mark.parametrize("kind", ["mamba", "lfm2", "qwen35"])
def test_a_hybrid_copies_from_its_prompt_in_few_steps_and_resumes_at_the_end(
    open_engine, tiny_model, kind
):
    """The reply ends inside a draft, which leaves the state beyond its end."""
    engine, text = drafting(open_engine(tiny_model(kind))), random_tokens(150)
    said = [*text[:120], TOKENS.index("<|im_end|>")]
    engine.complete(text, logits_processor=forcing(said)).result()
    assert engine.stats().steps < 30
    assert engine.stats().drafted_tokens > engine.stats().accepted_tokens
    result = engine.complete([*text, *said], max_tokens=4, logprobs=True, **ENDLESS).result()
    assert result.usage.cached_tokens == 270
    assert_like_cold(engine, [*text, *said], result)


@pytest.mark.parametrize("sequences", [1, 2])
def test_a_hybrid_drafts_only_with_a_sequence_to_spare(open_engine, tiny_model, sequences):
    engine = drafting(open_engine(tiny_model("qwen35"), n_seq_max=sequences))
    engine.complete("ab" * 40, max_tokens=50, logit_bias={97: 99}, **ENDLESS).result()
    assert (engine.stats().accepted_tokens > 0) == (sequences == 2)


def test_a_draft_model_saves_steps_and_changes_no_token(open_engine, tiny_model):
    prompt, engine = random_tokens(300), drafting(open_engine(draft_model=tiny_model()))
    result = engine.complete(
        prompt, max_tokens=80, top_logprobs=1, temperature=0, ignore_eos=True
    ).result()
    assert_like_cold(open_engine(speculation=False), prompt, result)
    assert engine.stats().accepted_tokens > 50
    pool = worker_of(engine).session.speculation.drafters[-1]._pool
    engine.run(pool.check)
    engine.reset()
    assert engine.run(lambda: pool.used_cells) == 0


def test_a_draft_model_that_does_not_fit_is_refused(open_engine, tiny_model, real_model):
    with pytest.raises(ModelError, match="another vocabulary"):
        open_engine(draft_model=real_model)
    with pytest.raises(ModelError, match="recurrent"):
        open_engine(draft_model=tiny_model("mamba"))
