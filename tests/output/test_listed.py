"""Whole values are compared where a grammar lists them, and nowhere else."""

import numpy as np
import pytest

from llamakv.core.options import check_options, combine
from llamakv.output.walk import listed_among
from tests.output.templates import model
from tests.output.test_templates import CHAT, calling


def listed(schema, written, texts):
    speaker = model("Qwen-Qwen2.5-7B-Instruct", False)
    grammars = speaker.compiler.grammars(speaker.form, combine(check_options({"schema": schema})))
    matcher = grammars.answer.deep_copy() if grammars.answer else grammars.start.deep_copy()
    assert matcher.consume_tokens(list(written.encode()))
    found = listed_among(map(str.encode, texts), matcher, grammars.spelling.byte_tokens)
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
    written = '{"a": "'.removesuffix(forced)
    found = listed(field(schema), written, [forced + text for text in texts])
    assert found == [forced + text for text in expected]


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
