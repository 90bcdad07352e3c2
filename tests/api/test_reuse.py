"""Prefix reuse on real llama.cpp memories, checked against cold runs."""

import random

import pytest

from tests.engines import (
    ENDLESS,
    assert_like_cold,
    check_cache,
    forcing,
    held,
    random_tokens,
    until,
    worker_of,
)
from tests.prompt.test_chat import QWEN3, real_template, user
from tests.tiny_models import KINDS, SLIDING_WINDOW, TOKENS

END = TOKENS.index("<|im_end|>")
SCORED = {"max_tokens": 4, "logprobs": True, **ENDLESS}


def say(engine, messages, text, **options):
    processor = forcing([*text.encode(), END])
    return engine.chat(messages, logits_processor=processor, **options).result()


@pytest.mark.parametrize("prompt", [[65], random_tokens(50)], ids=["one token", "fifty"])
def test_the_same_request_decodes_only_its_last_token_again(engine, prompt):
    first, *again = [engine.complete(prompt, **SCORED).result() for _ in range(3)]
    assert [r.token_ids for r in again] == [first.token_ids] * 2
    assert [r.usage.cached_tokens for r in (first, *again)] == [0, len(prompt) - 1, len(prompt) - 1]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_memory_goes_on_from_a_prompt_and_its_output(open_engine, tiny_model, kind):
    engine, prompt = open_engine(tiny_model(kind)), random_tokens(100)
    prompt += engine.complete(prompt, **SCORED).result().token_ids
    result = engine.complete(prompt, **SCORED).result()
    assert result.usage.cached_tokens == len(prompt) - 1
    assert_like_cold(engine, prompt, result)


@pytest.mark.parametrize("kind", KINDS)
def test_five_questions_after_one_prefix_match_cold_runs(open_engine, tiny_model, kind):
    engine, prefix = open_engine(tiny_model(kind)), random_tokens(2 * SLIDING_WINDOW)
    assert engine.prefill(prefix).result().token_ids == []
    prompts = [[*prefix, n, *random_tokens(9, n)] for n in range(5)]
    with held(engine):
        replies = [engine.complete(prompt, **SCORED) for prompt in prompts]
    for prompt, result in zip(prompts, [reply.result() for reply in replies], strict=True):
        assert result.usage.cached_tokens == len(prefix)
        assert_like_cold(engine, prompt, result)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("back", [1, 50])
def test_an_edit_keeps_the_common_part_or_is_recomputed(open_engine, tiny_model, kind, back):
    engine, prompt = open_engine(tiny_model(kind)), random_tokens(100)
    engine.prefill(prompt).result()
    edited = [*prompt[:-back], 1, 2, 3]
    result = engine.complete(edited, **SCORED).result()
    assert result.usage.cached_tokens == (100 - back if kind in ("llama", "gemma3") else 0)
    assert result.cache.matched_tokens == 100 - back
    assert_like_cold(engine, edited, result)


@pytest.mark.parametrize("kind", KINDS)
def test_random_traffic_through_a_small_pool_matches_cold_runs(open_engine, tiny_model, kind):
    engine = open_engine(tiny_model(kind), n_ctx=256, n_seq_max=4, parallel=3, n_batch=48)
    reference, rng, seen = open_engine(tiny_model(kind), speculation=False), random.Random(1), [[]]
    for _ in range(25):
        prompts = []
        for _ in range(4):
            kept = rng.choice(seen[-6:])[: rng.choice([rng.randrange(150), 999])]
            prompts.append((kept + random_tokens(rng.randint(1, 40), rng.randrange(999)))[:200])
        with held(engine):
            replies = [
                engine.complete(prompt, **{**SCORED, "max_tokens": rng.choice([2, 50])})
                for prompt in prompts
            ]
        victim = rng.choice(replies)
        next(victim.events())
        victim.cancel()
        for prompt, reply in zip(prompts, replies, strict=True):
            result = reply.result()
            assert_like_cold(reference, prompt, result, tolerance=0.05)
            seen.append(prompt + result.token_ids)
            check_cache(engine)
    assert engine.stats().cached_tokens > 0


def test_eight_callers_compute_a_new_system_prompt_once(open_engine):
    engine, system = open_engine(speculation=False), "".join(map(chr, random_tokens(700)))
    with held(engine):
        replies = [engine.chat(f"{n}?", system=system, max_tokens=1) for n in range(8)]
    usages = [reply.result().usage for reply in replies]
    computed = sorted(usage.prompt_tokens - usage.cached_tokens for usage in usages)
    assert computed[-1] == usages[0].prompt_tokens
    assert computed[-2] < 20
    assert engine.stats().decoded_tokens == sum(computed)


def test_a_running_requests_generated_tokens_are_matched(engine):
    running = engine.complete([65], **ENDLESS)
    events = running.events()
    while running.token_count < 30:
        next(events)
    result = engine.complete([65, *running.token_ids[:20], 7], max_tokens=1).result()
    assert result.usage.cached_tokens == 21
    assert [request.id for request in engine.stats().requests] == [running.id]


def test_more_conversations_than_sequences_still_share_their_system_text(open_engine):
    engine = open_engine(n_seq_max=3)
    histories = [[*random_tokens(60), n] for n in range(10)]
    engine.prefill(random_tokens(60)).result()
    for history in histories * 2:
        result = engine.complete(history, **SCORED).result()
        assert result.usage.cached_tokens >= 60
        assert_like_cold(engine, history, result)
        history += result.token_ids


def test_salts_share_nothing_and_reset_alone(engine):
    def cached(salt):
        result = engine.complete(random_tokens(30), max_tokens=1, cache_salt=salt).result()
        return result.usage.cached_tokens, result.cache.matched_tokens

    assert [cached(salt) for salt in ("a", "b", None)] == [(0, 0)] * 3
    engine.reset(cache_salt="a")
    assert [cached(salt) for salt in ("a", "b", None)] == [(0, 0), (29, 30), (29, 30)]
    engine.reset(cache_salt=None)
    assert [cached(salt) for salt in ("a", "b", None)] == [(29, 30), (29, 30), (0, 0)]
    engine.reset()
    assert engine.stats().used_cells == 0


def test_a_prefill_goes_on_when_nobody_holds_its_reply(engine):
    with held(engine):
        engine.prefill(random_tokens(30))
    until(lambda: not engine.stats().requests)
    assert engine.stats().used_cells == 30


def test_a_request_from_before_a_reset_finishes_and_keeps_nothing(engine):
    reply = engine.complete(random_tokens(30), max_tokens=600, **ENDLESS)
    stalled = iter(reply)
    engine.reset()
    assert reply.result().usage.completion_tokens == 600
    assert engine.stats().used_cells == 0
    assert "".join(stalled) == reply.result().text


@pytest.mark.parametrize(("salt", "is_kept"), [("a", False), ("b", True)])
def test_a_reset_in_mid_reply_covers_the_warming_and_the_replys_ids(engine, salt, is_kept):
    chat, options = engine.conversation(cache_salt=salt), {"max_tokens": 400, **ENDLESS}
    replies = [chat.send("Hi", **options), engine.chat("Ho", cache_salt=salt, **options)]
    stalled = [iter(reply) for reply in replies]
    engine.reset(cache_salt="a")
    assert all("".join(pieces) for pieces in stalled)
    replies[0].truncate(9)
    until(lambda: not engine.stats().requests)
    assert bool(engine.stats().used_cells) is is_kept
    assert bool(worker_of(engine).session.prompts.replies._ids._entries) is is_kept
    chat.warm("And")
    until(lambda: engine.stats().used_cells)


def test_without_the_cache_nothing_is_reused_or_kept(engine):
    engine.prefill(random_tokens(30)).result()
    result = engine.complete(random_tokens(40), cache=False, **SCORED).result()
    assert (result.usage.cached_tokens, engine.stats().used_cells) == (0, 30)


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
@pytest.mark.parametrize("said", ["hello the user", " hello <think> 🦙\n"])
def test_a_reply_in_unusual_tokens_is_reused_as_history(open_engine, tiny_model, kind, said):
    engine = open_engine(tiny_model(kind))
    first = say(engine, [user("Hi")], said)
    second = say(engine, [user("Hi"), *first.messages, user("More")], "ok")
    assert second.usage.cached_tokens == first.usage.total_tokens - 1


def test_qwen3_without_thinking_recomputes_only_the_last_answer_and_new_message(open_engine):
    engine = open_engine(chat_template=real_template(QWEN3), defaults={"thinking": False})
    messages, before = [], 0
    for turn in range(3):
        messages.append(user(f"Question {turn}"))
        result = say(engine, messages, "hello there")
        assert result.usage.cached_tokens == before
        messages += result.messages
        before = result.usage.prompt_tokens - len(engine.tokenize("<think>\n\n</think>\n\n"))


def test_a_prefilled_system_message_serves_a_hybrid_models_chats(open_engine, tiny_model):
    engine = open_engine(tiny_model("lfm2"))
    prefilled = engine.prefill([{"role": "system", "content": "Be brief."}]).result()
    for question in ("One?", "Two?"):
        result = engine.chat(question, system="Be brief.", max_tokens=1).result()
        assert result.usage.cached_tokens >= prefilled.usage.prompt_tokens


def test_the_report_shows_where_prompts_part_and_their_text_only_on_request(engine):
    start = "0123456789 012345678"
    engine.prefill(f"{start}10:00 go").result()
    quiet = engine.complete(f"{start}10:05 go", max_tokens=1).result().cache
    assert (quiet.tier, quiet.matched_tokens, quiet.cached_text) == ("pool", 24, None)
    report = engine.complete(f"{start}10:07 go", max_tokens=1, explain_cache=True).result().cache
    assert (report.prompt_text, report.cached_text) == ("7 go", "0 go")
