"""Drafts from MTP layers, against those of llama-server."""

import json

import pytest

from tests.engines import assert_like_cold, forcing, held, random_tokens, with_costs, worker_of
from tests.tiny_drafters import LAYOUTS, write_with_drafter
from tests.worker.drafting.make_mtp_reference import DRAFT_TOKENS, PROMPT, REFERENCE

SCORED = {"max_tokens": 40, "logprobs": True, "temperature": 0}


def always_drafting(engine):
    """With the MTP layers alone. Returns the drafts, by prompt and by the reply's length so far."""
    speculation = worker_of(engine).session.speculation
    (drafter,) = speculation.drafters = speculation.drafters[1:]
    chances, draft, drafts = drafter.chances, drafter.draft, {}

    def sure(request, most):
        chances(request, most)
        return [1.0] * min(most, DRAFT_TOKENS) * (request in drafter._states)

    def record(request, count):
        own = drafts.setdefault(tuple(request.prompt.tokens), {})
        own[str(len(request.sampled))] = tokens = draft(request, count)
        return tokens

    drafter.chances, drafter.draft = sure, record
    speculation._best_size = lambda _, offers: len(offers)
    return drafts


@pytest.mark.parametrize("company", [0, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_drafts_are_those_of_llama_server(open_engine, tmp_path, layout, company):
    expected = json.loads(REFERENCE.read_text())[layout]
    engine = open_engine(write_with_drafter(layout, tmp_path), n_batch=64)
    drafts, said = always_drafting(engine), expected["reply"]
    with held(engine):
        others = [engine.complete(random_tokens(70, n + 1), **SCORED) for n in range(company)]
        reply = engine.complete(PROMPT, max_tokens=len(said), logits_processor=forcing(said))
    for each in (*others, reply):
        each.result()
    ours, theirs = drafts[tuple(PROMPT)], expected["drafts"]
    both = ours.keys() & theirs.keys()
    assert len(both) > 20
    assert len({tuple(draft) for draft in theirs.values()}) > 5
    # Another CPU's rounding may tip a near tie.
    assert sum(ours[position] != theirs[position] for position in both) <= 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_drafts_change_no_token_from_the_pool_or_after_a_restart(open_engine, tmp_path, layout):
    model, history = write_with_drafter(layout, tmp_path), random_tokens(100)
    plain = open_engine(model, speculation=False)
    for turn, tier in enumerate((None, "pool", "disk", "pool")):
        if tier != "pool":
            engine = open_engine(model, cache_dir=tmp_path, swa_full=not turn, n_seq_max=6)
            always_drafting(engine)
        before = engine.stats().accepted_tokens
        result = engine.complete(history, **SCORED).result()
        assert engine.stats().accepted_tokens > before
        assert_like_cold(plain, history, result)
        history += [*result.token_ids, 10]
        if turn == 1:
            engine.close()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_drafts_after_a_choice_are_those_after_the_same_prompt(open_engine, tmp_path, layout):
    """The value and the key after it are computed in a fork, behind another reply's token."""
    model = write_with_drafter(layout, tmp_path)
    typed, plain = open_engine(model, reply_format={}), open_engine(model)
    found = [always_drafting(engine) for engine in (typed, plain)]
    fields = {"a": {"enum": ["QJK", "ZVW"]}, "b": {"type": "string", "pattern": "^[a-z]{12}$"}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    schema["type"] = "object"
    with held(typed):
        other = typed.complete(random_tokens(9, 1), ignore_eos=True, **SCORED)
        reply = typed.complete(PROMPT, schema=schema, logit_bias={ord("Q"): 60}, temperature=0)
    said, _ = reply.result().token_ids, other.result()
    length = len('{"a": "QJK", "b": "')
    prompt = PROMPT + said[:length]
    plain.complete(prompt, max_tokens=9, logits_processor=forcing(said[length:])).result()
    assert found[0][tuple(PROMPT)][str(length + 1)] == found[1][tuple(prompt)]["1"]


def test_a_next_turn_has_the_drafts_of_a_cold_run_and_a_reset_clears_them(open_engine, tmp_path):
    model = write_with_drafter("qwen35", tmp_path)
    warm, cold = open_engine(model), open_engine(model)
    found = [always_drafting(engine) for engine in (warm, cold)]
    history = [*PROMPT, *warm.complete(PROMPT, **SCORED).result().token_ids, 10]
    drafter = worker_of(warm).session.speculation.drafters[0]
    cells = drafter._pool.used_cells
    for engine in (warm, cold):
        engine.complete(history, **SCORED).result()
    assert drafter._pool.used_cells - cells < 45
    ours, theirs = (drafts[tuple(history)] for drafts in found)
    assert sum(ours[position] != theirs.get(position) for position in ours) <= 2
    warm.run(drafter._pool.check)
    warm.reset()
    assert warm.run(lambda: drafter._pool.used_cells) == 0


@pytest.mark.parametrize(("per_token", "drafts"), [(0.01, True), (1.5, False)])
def test_mtp_drafts_only_where_that_pays(open_engine, tmp_path, monkeypatch, per_token, drafts):
    monkeypatch.setattr("llamakv.worker.drafting.mtp._clock", lambda: 0.0)
    engine = open_engine(write_with_drafter("qwen35", tmp_path))
    speculation = with_costs(worker_of(engine).session.speculation, per_token)
    del speculation.drafters[0]
    engine.complete(PROMPT, **{**SCORED, "max_tokens": 100}).result()  # Sizes get timed.
    before = engine.stats().drafted_tokens
    engine.complete(PROMPT, **SCORED).result()
    assert (engine.stats().drafted_tokens > before) is drafts


@pytest.mark.parametrize("fault", ["cut", "of another model"])
def test_a_bad_drafter_file_costs_a_warning(open_engine, tmp_path, caplog, fault):
    model, drafter = write_with_drafter("gemma4 and a file", tmp_path), tmp_path / "mtp-tiny.gguf"
    if fault == "cut":
        drafter.write_bytes(drafter.read_bytes()[:-5000])
    else:
        (other := tmp_path / "other").mkdir()
        write_with_drafter("qwen35 and a file", other)
        (other / drafter.name).replace(drafter)
    assert len(open_engine(model).complete(PROMPT, **SCORED).result().token_ids) == 40
    assert "mtp-tiny.gguf are not used" in caplog.text
