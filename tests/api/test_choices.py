"""Choices and enums follow the probabilities of whole values, which `classify` also gives."""

import json
import math
from collections import Counter

import pytest

from llamakv import BlockingEngine
from tests.engines import ENDLESS, assert_like_cold, check_cache, drafting, held, random_tokens
from tests.tiny_models import KINDS

WORDS = ["negative", "neutral", "positive", "the other", "hello", "né", "日本", "早"]
SAME_LENGTH = [a + b + c for a in "QZ" for b in "JKX" for c in "VW"]


@pytest.fixture(scope="module")
def engine(tiny_model):
    with BlockingEngine(tiny_model(), n_threads=1, reply_format={}) as shared:
        yield drafting(shared)
        check_cache(shared)


def assert_likeliest(engine, prompt, values, chosen):
    shares = engine.classify(prompt, values, cache=False).probabilities
    assert shares[chosen] > 0.9 * max(shares.values())


@pytest.mark.parametrize("values", [WORDS, SAME_LENGTH, ["QJ", "Q", "QK", "ZV"], ["日本", "早"]])
def test_the_likeliest_whole_choice_wins(engine, values):
    for prompt in (random_tokens(9, seed) for seed in range(8)):
        chosen = engine.complete(prompt, choices=values, temperature=0).result().text
        assert_likeliest(engine, prompt, values, chosen)


def test_token_by_token_the_same_prompts_get_other_answers(engine):
    def answers(**constraint):
        prompts = (random_tokens(9, seed) for seed in range(8))
        return [engine.complete(p, temperature=0, **constraint).result().text for p in prompts]

    as_gbnf = "root ::= " + " | ".join(map(json.dumps, SAME_LENGTH))
    assert answers(grammar=as_gbnf) == answers(choices=SAME_LENGTH)
    assert answers(regex="|".join(SAME_LENGTH)) != answers(choices=SAME_LENGTH)


def test_choices_are_drawn_by_their_probabilities_and_the_temperature(engine):
    prompt, values = random_tokens(9), ["QJ", "QK", "ZJ", "ZK"]
    weights = [p**0.5 for p in engine.classify(prompt, values).probabilities.values()]
    options = {"choices": values, "temperature": 2, "top_p": 1}
    counts = Counter(engine.complete(prompt, seed=n, **options).result().text for n in range(100))
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[value] / 100 for value in values] == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    "listed",
    [
        {"enum": SAME_LENGTH},
        {"$ref": "#/$defs/word"},
        {"anyOf": [{"const": value} for value in SAME_LENGTH]},
        {"enum": [100 + 37 * n for n in range(20)]},
    ],
)
def test_each_enum_in_a_schema_takes_its_likeliest_value(engine, listed):
    schema = {"type": "object", "required": ["a", "b"], "additionalProperties": False}
    schema |= {"properties": {"a": listed, "b": listed}, "$defs": {"word": {"enum": SAME_LENGTH}}}
    values = [*map(str, listed.get("enum", SAME_LENGTH))]
    for prompt in (random_tokens(9, seed) for seed in range(4)):
        result = engine.complete(prompt, schema=schema, temperature=0).result()
        for key, chosen in result.parsed.items():
            start = result.text.index(str(chosen), result.text.index(f'"{key}"'))
            before = engine.tokenize(result.text[:start], add_bos=False)
            assert_likeliest(engine, prompt + before, values, str(chosen))


def test_so_does_one_in_a_tools_arguments(engine):
    parameters = {"properties": {"code": {"enum": SAME_LENGTH}}, "required": ["code"]}
    options = {"tools": [{"name": "f", "parameters": parameters | {"additionalProperties": False}}]}
    for question in "abcd":
        result = engine.chat(question, tool_choice="f", temperature=0, **options).result()
        chosen = result.tool_calls[0].arguments["code"]
        start = max(n for n, token in enumerate(result.token_ids) if token == ord(chosen[0]))
        prompt = engine.tokenize([{"role": "user", "content": question}], **options)
        assert_likeliest(engine, prompt + result.token_ids[:start], SAME_LENGTH, chosen)


def test_a_free_string_is_not_held_to_another_fields_values(engine):
    fields = {"a": {"type": "string", "pattern": "^[QZY]{2}$"}, "b": {"enum": ["QQ", "ZZ"]}}
    schema = {"type": "object", "properties": fields, "required": ["a"], "maxProperties": 2}
    schema["additionalProperties"] = False
    replies = (engine.complete("Go", schema=schema, seed=n, temperature=9) for n in range(20))
    assert {reply.result().parsed["a"] for reply in replies} - {"QQ", "ZZ"}


def test_a_model_may_still_think_first_and_then_chooses_whole(open_engine):
    engine = open_engine()
    opener, closer = engine.reply_format.reasoning
    think = engine.tokenize(opener.strip(), add_bos=False)[0]
    options = {"choices": SAME_LENGTH, "temperature": 0, "thinking_budget": 4}
    result = engine.chat("a", logit_bias={think: 9}, **options).result()
    assert result.token_ids[0] == think
    prompt = engine.tokenize([{"role": "user", "content": "a"}])
    assert engine.detokenize(result.token_ids).count(closer.strip()) == 1
    assert_likeliest(engine, prompt + result.token_ids[:-3], SAME_LENGTH, result.text)


def test_a_bias_counts_on_any_token_of_a_value(engine):
    for bias, allowed in ({ord("V"): 60}, "V"), ({ord("V"): -math.inf}, "W"):
        for prompt in "abc":
            result = engine.complete(prompt, choices=SAME_LENGTH, logit_bias=bias).result()
            assert result.text[-1] == allowed
    banned = {engine.tokenize(word)[-1]: -math.inf for word in ("hello", "user")}
    result = engine.complete("a", choices=["hello", "user"], logit_bias=banned).result()
    assert result.text in ("hello", "user")


def test_logprobs_are_still_the_models_own(engine):
    prompt = random_tokens(9)
    result = engine.complete(prompt, choices=SAME_LENGTH, logprobs=True).result()
    assert len(result.logprobs) == 3
    assert_like_cold(engine, prompt, result)


def test_values_of_one_token_cost_no_step_and_thousands_a_few_hundred_tokens(engine):
    before = engine.stats()
    engine.complete([1, 2], choices=["A", "B", "hello"], cache=False).result()
    assert engine.stats().steps - before.steps == 1
    many = [f"{n:04}" for n in range(2000)]
    chosen = engine.complete([1, 2], choices=many, temperature=0).result().text
    assert engine.stats().decoded_tokens - before.decoded_tokens < 300
    assert_likeliest(engine, [1, 2], many, chosen)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS),
        ("gemma3", {"swa_full": False}),
        ("qwen35", {"n_seq_max": 1}),
        ("llama", {"n_ctx": 64, "n_seq_max": 4}),
    ],
)
def test_replies_go_on_rightly_after_looking_ahead_in_a_crowd(
    open_engine, tiny_model, kind, options
):
    engine = drafting(open_engine(tiny_model(kind), reply_format={}, **options))
    schema = {"type": "array", "items": {"enum": SAME_LENGTH}, "minItems": 4, "maxItems": 4}
    prompts = [random_tokens(9, seed) for seed in range(4)]
    with held(engine):
        replies = [engine.complete(p, schema=schema, temperature=0) for p in prompts]
    for prompt, result in zip(prompts, [reply.result() for reply in replies], strict=True):
        start = max(n for n, token in enumerate(result.token_ids) if token in [*b"QZ"])
        assert_likeliest(engine, prompt + result.token_ids[:start], SAME_LENGTH, result.parsed[-1])
        whole = prompt + result.token_ids
        after = engine.complete(whole, logprobs=True, max_tokens=2, **ENDLESS).result()
        assert_like_cold(engine, whole, after)


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in KINDS), ("gemma3", {"swa_full": False})]
)
def test_an_object_of_clear_choices_takes_a_step_for_each_and_no_token_twice(
    open_engine, tiny_model, kind, options
):
    engine, prompt = open_engine(tiny_model(kind), reply_format={}, **options), random_tokens(40)
    schema = {"type": "object", "required": [*"abc"], "additionalProperties": False}
    schema["properties"] = {key: {"enum": ["QJK", "ZVW"]} for key in "abc"}
    result = engine.complete(prompt, schema=schema, logit_bias={ord("Q"): 60}).result()
    assert result.parsed == dict.fromkeys("abc", "QJK")
    stats, whole = engine.stats(), prompt + result.token_ids
    for_prompt = 1 if kind in ("llama", "gemma3") and not options else 2  # For a checkpoint.
    assert stats.steps == for_prompt + 3
    assert stats.decoded_tokens == stats.used_cells == len(whole) - len('K"}')
    after = engine.complete(whole, logprobs=True, max_tokens=2, **ENDLESS).result()
    assert after.usage.cached_tokens == stats.used_cells
    assert_like_cold(engine, whole, after)


def test_a_favourite_that_lost_is_not_guessed_again_under_the_same_salt(open_engine, monkeypatch):
    """If later tokens are expected to cost nothing, the long value looks best, and always loses."""
    monkeypatch.setattr("llamakv.output.choice._UNREAD_LOSS", 0)
    engine = open_engine(reply_format={}, speculation=False)
    schema = {"type": "object", "required": [*"ab"], "additionalProperties": False}
    schema["properties"] = {"a": {"enum": ["QJKXVWJKXV", "ZV"]}, "b": {"type": "boolean"}}
    options = {"schema": schema, "temperature": 0, "logit_bias": {ord("Q"): 6, ord("t"): 60}}

    def steps(salt):
        before = engine.stats().steps
        assert engine.complete([65], cache_salt=salt, **options).result().parsed["a"] == "ZV"
        return engine.stats().steps - before

    first = steps("one")
    assert steps("one") < steps("two") == first
    engine.reset(cache_salt="one")
    assert steps("one") == first


def test_a_number_ends_where_the_model_wants_something_that_is_forbidden(engine):
    one, two, zero, comma = (engine.tokenize(text)[-1] for text in "120,")
    schema = {"properties": {"total": {"type": "integer"}}, "required": ["total"]}

    def prefers(tokens, logits):
        logits[:] = 0
        logits[zero] = 5
        logits[{one: two, two: comma, zero: comma}.get(tokens[-1], one)] = 20
        return logits

    options = {"logits_processor": prefers, "temperature": 0, "max_tokens": 40}
    reply = engine.complete([1], schema={"type": "object", **schema}, **options)
    assert reply.result().parsed == {"total": 12}


def test_a_value_that_may_not_end_goes_on_to_a_longer_one(engine):
    result = engine.complete([1, 2], choices=["Q", "QJKXV"], **ENDLESS).result()
    assert result.text == "QJKXV"
