"""A bounded number may be written in any usual way that is within its bounds, and in no other."""

import itertools
import json
import operator
from fractions import Fraction

import pytest

from llamakv.core.options import check_options, combine
from tests.fuzz.hard_grammars import FORMATS, one
from tests.output.templates import model

HOLDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not value % step,
}
EDGES = [-90, -0.5, 0, 1e-05, 1, 9.99, 100.0]
NUMBERS = [
    f"{sign}{whole}{fraction}"
    for sign in ("", "-")
    for whole in (0, 1, 9, 10, 89, 90, 91, 99, 100, 101, 1000)
    for fraction in ("", ".0", ".00001", ".01", ".010", ".5", ".50", ".51", ".9", ".99", ".991")
]
SCIENTIFIC = [
    f"{sign}{mantissa}{power}"
    for sign in ("", "-")
    for mantissa in ("1", "1.0", "1.5", "5", "9", "9.99", "9.991")
    for power in ("e-120", "e-6", "e-05", "E-2", "e-1", "e-0", "e0", "e1", "e+02", "e3", "e100")
]


def accepted(keywords, texts):
    speaker = model(FORMATS[0], False)
    settings = combine(check_options({"schema": {"type": "number", **keywords}, "thinking": False}))
    start = speaker.compiler.grammars(speaker.form, settings).start
    matchers = {text: start.deep_copy() for text in texts}
    return [t for t, m in matchers.items() if m.consume_tokens([*t.encode()]) and m.is_accepting()]


def fits(text, keywords):
    """A mantissa must fit too."""
    values = Fraction(text), Fraction(text.lower().partition("e")[0])
    return not (text[0] == "-" and keywords.get("minimum") == 0) and all(
        HOLDS[key](value, Fraction(str(bound)))
        for key, bound in keywords.items()
        for value in values
    )


@pytest.mark.parametrize("lower", ["minimum", "exclusiveMinimum"])
@pytest.mark.parametrize("upper", ["maximum", "exclusiveMaximum"])
def test_exactly_the_numbers_within_the_bounds_can_be_written(lower, upper):
    ranges = [{lower: low, upper: high} for low, high in itertools.combinations(EDGES, 2)]
    for keywords in ranges + [{key: edge} for key in (lower, upper) for edge in EDGES]:
        texts = NUMBERS + SCIENTIFIC
        assert accepted(keywords, texts) == [t for t in texts if fits(t, keywords)], keywords


def test_a_step_of_cents_allows_two_decimals():
    keywords = {"exclusiveMinimum": 0, "maximum": 9.99, "multipleOf": 0.01}
    wanted = [text for text in NUMBERS if fits(text, keywords) and not text.endswith(".010")]
    assert accepted(keywords, NUMBERS) == wanted


def test_any_mantissa_will_do_where_only_the_sign_is_bounded():
    texts = ["12e3", "0.5e-3", "0e5", "-0.0e-1", "-25e1"]
    assert accepted({"exclusiveMinimum": 0}, texts) == texts[:2]
    assert accepted({"maximum": 0}, texts) == texts[2:]
    assert accepted({"minimum": 0, "maximum": 100}, texts) == []


@pytest.mark.parametrize("name", FORMATS)
def test_a_price_that_ends_in_a_zero_ends_in_an_answer_and_in_a_call(name):
    speaker, schema = model(name, True), one({"type": "number", "exclusiveMinimum": 0})
    opener = "".join(speaker.form.text_openers[:1])
    answer = speaker.say(opener + '{"a": 0.50}', schema=schema, thinking=False, room=60).text()
    assert json.loads(answer) == {"a": 0.5}
    call = {"id": "abcdefghi", "function": {"name": "f", "arguments": {"a": 0.57}}}
    tools = [{"name": "f", "parameters": schema}]
    text = speaker.reply_of({"role": "assistant", "tool_calls": [call]}, tools=tools)
    [made] = speaker.say(text.replace("0.57", "0.50"), tools=tools, room=300).calls()
    assert made.arguments == {"a": 0.5}
