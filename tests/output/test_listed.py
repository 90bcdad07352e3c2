"""Whole values are compared where a grammar lists them, and nowhere else."""

import re
from collections import defaultdict

import numpy as np
import pytest

from llamakv.core.options import check_options, combine
from llamakv.output.choice import Choice
from llamakv.output.listed import Offer
from llamakv.output.walk import could_be_listed, listed_among
from tests.output.templates import model
from tests.output.test_templates import CHAT, calling


def listed(schema, written, texts):
    speaker = model("Qwen-Qwen2.5-7B-Instruct", False)
    grammars = speaker.compiler.grammars(speaker.form, combine(check_options({"schema": schema})))
    matcher = grammars.answer.deep_copy() if grammars.answer else grammars.start.deep_copy()
    assert matcher.consume_tokens(list(written.encode()))
    begun = re.split(rb'": "?', written.encode() + matcher.compute_ff_bytes())[-1]
    values = sorted(map(str.encode, texts))
    found = listed_among(values, begun, matcher, speaker.compiler._spelling.byte_tokens)
    forced, after = matcher.compute_ff_bytes(), matcher.deep_copy()
    assert after.consume_tokens(list(forced))
    seen = {bytes([byte]) for byte in range(256) if after.validate_tokens([byte])}
    assert len(found) < 2 or could_be_listed(values, begun, seen, forced=bool(forced))
    return [text.decode() for text in found]


def field(schema):
    properties = {"a": schema}
    return {"properties": properties, "required": ["a"], "additionalProperties": False}


def pattern(expression):
    return {"type": "string", "pattern": f"^{expression}$"}


@pytest.mark.parametrize(
    ("schema", "texts", "expected"),
    [
        ({"enum": ["ab", "cd"]}, ["ab", "cd", "xy"], ["ab", "cd"]),
        ({"enum": ["ab", "cd"]}, ["a", "ab", "abc", "cd"], ["ab", "cd"]),
        ({"enum": ["ab", "ac", "d"]}, ["a", "ab", "ac", "d"], ["ab", "ac", "d"]),
        ({"enum": ["a b", "c"]}, ["a", "a b", "c"], ["a b", "c"]),
        ({"enum": ["", "a", "ab"]}, ["", "a", "ab"], ["", "a", "ab"]),
        ({"enum": ["a", 'a"b']}, ["a", 'a"b', 'a\\"b'], ["a", 'a\\"b']),
        ({"enum": ["a\nb", "c"]}, ["a\nb", "a\\nb", "c"], ["a\\nb", "c"]),
        ({"enum": ["日本", "早"]}, ["日本", "早"], ["日本", "早"]),
        (pattern("(ab|cd)"), ["ab", "cd"], ["ab", "cd"]),
        ({"type": "string"}, ["ab", "cd"], []),
        ({"type": "string"}, ["", "ab", "cd"], []),
        ({"type": "string", "maxLength": 2}, ["ab", "cd"], []),
        (pattern("[ac][bd]"), ["ab", "cd"], []),
        (pattern("(ab|cd)[0-9]"), ["ab1", "cd2"], []),
        (pattern("(ab|cd)[-+]x"), ["ab-x", "cd+x"], []),
        (pattern("[ac][a-z]"), ["a", "c"], []),
        (pattern("(ab?|cd)"), ["ab", "cd"], []),
        (pattern("[日早旧]"), ["日", "早"], []),
    ],
)
@pytest.mark.parametrize("forced", ["", ' "'])
def test_strings_are_listed_only_if_nothing_else_is_allowed(schema, texts, expected, forced):
    assert listed(field(schema), '{"a": "'.removesuffix(forced), texts) == expected


@pytest.mark.parametrize(("seen", "forced"), [(b"123", False), (b"ax", True)])
def test_a_mask_spares_the_walk_at_a_number_and_at_a_free_string(seen, forced):
    assert not could_be_listed([b"ab", b"cd"], b"", {bytes([byte]) for byte in seen}, forced=forced)


def test_a_value_that_has_begun_is_among_those_that_begin_alike():
    texts = ["abc", "abd", "abe", "xc"]
    for written in ("a", "ab"):
        assert listed(field({"enum": texts[:2]}), '{"a": "' + written, texts) == texts[:2]


def test_a_long_list_is_told_from_another_and_from_a_pattern():
    codes = [f"{letter}{n:03}" for letter in "AT" for n in range(0, 1000, 3)]
    others = [f"{letter}{n:03}" for letter in "AT" for n in range(1, 1000, 3)]
    pooled = [*codes, *others, "Thailand", "Norway"]
    assert listed(field({"enum": codes}), '{"a": "', pooled) == codes
    assert listed(field({"enum": pooled[-2:]}), '{"a": "', pooled) == ["Norway", "Thailand"]
    assert listed(field(pattern("[AT][0-9]{3}")), '{"a": "', pooled) == []
    for missing in (0, 555, 9999):
        dense = [f"{n:04}" for n in range(10_000) if n != missing]
        assert listed(field(pattern("[0-9]{4}")), '{"a": "', dense) == []


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"enum": [1, 10, 20, 30]}, ["1", "10", "20", "30"]),
        ({"enum": [10, 20]}, ["10", "20"]),
        ({"type": "integer", "minimum": 10, "maximum": 39}, []),
    ],
)
def test_so_are_numbers(schema, expected):
    assert listed(field(schema), '{"a": ', ["1", "10", "20", "30"]) == expected
    assert listed(schema, "", ["1", "10", "20", "30"]) == expected


@pytest.mark.parametrize("name", CHAT)
def test_every_format_compares_an_enums_values_and_leaves_a_pattern_free(name):
    """The model would begin the enum with a Q, but gives little to the rest of that value."""
    speaker, arguments = model(name, False), {"code": "QK7", "unit": "ZK2"}
    properties = {"code": pattern("[QZ][JK][0-9]"), "unit": {"enum": ["QJ1", "ZK2"]}}
    tools = [{"name": "f", "parameters": {"properties": properties, "required": [*properties]}}]
    wanted = speaker.reply_of(calling(("f", arguments)), tools=tools).encode()

    def prefer(said):
        logits = np.zeros(speaker.vocabulary.size, np.float32)
        if wanted.startswith(said):
            rest = wanted[len(said) :]
            logits[rest[0] if rest else speaker.vocabulary.eos] = 20
            logits[ord("Q")] += 21 * rest.startswith(b"ZK2")
        return logits

    assert speaker.generate(prefer, tools=tools)[0].calls()[0].arguments == arguments


@pytest.mark.parametrize("wasted", [0, 90])
def test_values_that_are_left_unscored_keep_about_their_share(wasted):
    """The model is as likely to write any of 10,000 codes. So many other tokens compete."""
    codes = [[int(digit) for digit in f"{n:04}"] for n in range(10_000)]
    logits = np.zeros(10 + wasted, np.float32)
    choice = Choice(Offer(list(map(bytes, codes)), codes, []), logits, logits, {}, 1, 100, {})
    while (branch := next(choice.wanted(), None)) is not None:
        for node in branch.nodes[1:-1]:
            choice.read(node, logits)
    scored = np.array([branch.is_scored for branch in choice.branches])
    assert 0 < scored.mean() < 0.5
    shares = np.exp(choice.logprobs()[:-1].astype(float))
    assert shares[~scored].sum() / shares.sum() == pytest.approx(1 - scored.mean(), abs=0.1)
    assert scored[shares.argmax()]


@pytest.mark.parametrize("seed", range(10))
def test_the_likeliest_value_wins_though_values_begin_with_one_another(seed):
    rng = np.random.default_rng(seed)
    rows = defaultdict(lambda: rng.normal(0, 2, 4).astype(np.float32))

    def probability(tokens):
        odds = [np.exp(rows[tokens[:n]].astype(float)) for n in range(len(tokens))]
        return np.prod([row[token] / row.sum() for row, token in zip(odds, tokens, strict=True)])

    def parent(tokens):
        return next((tokens[:-n] for n in range(1, len(tokens)) if tokens[:-n] in values), None)

    usual = {}
    for _ in range(30):
        rows.clear()
        values = sorted({tuple(rng.integers(0, 2, rng.integers(1, 4)).tolist()) for _ in range(6)})
        offer = Offer(list(map(bytes, values)), list(map(list, values)), [])
        choice = Choice(offer, rows[()], rows[()], {}, 0, 100, usual)
        while (branch := next(choice.wanted(), None)) is not None:
            for n, node in enumerate(branch.nodes[1:-1], 1):
                choice.read(node, rows[tuple(branch.tokens[:n])])
        choice.learn()
        own = [
            probability(value) - sum(probability(v) for v in values if parent(v) == value)
            for value in values
        ]
        assert choice.logprobs().argmax() == np.argmax(own)
