"""Schemas, tools and grammars are followed or refused, and never end the process."""

import contextlib
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakv import InvalidRequestError
from llamakv.core.schema import Schema
from llamakv.core.tools import checked_tools
from llamakv.output.writing import write_calls
from tests.fuzz.generated import SCALE, examples, mutated
from tests.fuzz.hard_grammars import CASES, FORMATS, SCHEMAS, follow
from tests.output.templates import model

SCHEMA = {
    "type": "object",
    "properties": {
        "s": {"type": "string", "minLength": 1, "maxLength": 4, "description": "x"},
        "p": {"type": "string", "pattern": "^[a-c]+$", "format": "date"},
        "n": {"type": ["integer", "null"], "minimum": 0, "exclusiveMinimum": True},
        "e": {"anyOf": [{"enum": ["a", 1]}, {"const": "b"}, {"$ref": "#/$defs/t"}]},
    },
    "required": ["s", "e"],
    "$defs": {
        "t": {"type": "array", "items": {"$ref": "#/$defs/o"}, "minItems": 1, "maxItems": 2},
        "o": {"type": "object", "propertyNames": {"enum": ["k"]}, "additionalProperties": {}},
    },
}
SAMPLES = [SCHEMA, {"$ref": "#/$defs/m", "$defs": SCHEMA["$defs"] | {"m": SCHEMA}}]
CHANGED = mutated(SAMPLES, extra=["#", "#/$defs/t", "object", "string", {"anyOf": []}])
ENDS = (None, "stop", "length", "tool_calls")


@examples(40)
@given(CHANGED)
def test_a_changed_schema_is_followed_and_checked_or_refused(schema):
    assert follow(FORMATS[0], {"schema": schema}) in ENDS
    with contextlib.suppress(InvalidRequestError, ValueError):
        assert Schema.of(schema).parse('{"s": "a", "e": [{"k": 1}]}')["s"] == "a"


@pytest.mark.parametrize("name", FORMATS)
@examples(15)
@given(CHANGED)
def test_a_changed_tool_is_called_or_refused(name, schema):
    tools = [{"name": "f", "parameters": schema}]
    assert follow(name, {"tools": tools, "tool_choice": "required"}) in ENDS
    with contextlib.suppress(InvalidRequestError):
        form = model(name, False).form
        call = write_calls(
            form, [{"function": {"name": "f", "arguments": dict.fromkeys("spne", 1)}}]
        )
        assert len(model(name, False).say(call, tools=tools, constrained=False).calls()) <= 1


def test_an_enum_that_is_no_list_says_nothing_about_an_arguments_type():
    tools = [{"name": "f", "parameters": {"properties": {"n": {"enum": 1}}}}]
    subject = model("Qwen3-Coder", False)
    call = write_calls(subject.form, [{"function": {"name": "f", "arguments": {"n": 7}}}])
    assert subject.say(call, tools=tools).calls()[0].arguments == {"n": 7}


def test_parameters_that_refer_to_a_faulty_object_take_any_arguments():
    parameters = {"$ref": "#/$defs/m", "$defs": {"m": {"properties": "a"}}}
    [tool] = checked_tools([{"name": "f", "parameters": parameters}])
    assert (tool.parameters["type"], tool.parameters["additionalProperties"]) == ("object", {})


PIECES = [*'()[]{}|*+?\\"/^$.-<>@% \n\0\ud800', "a", "1,", "root ::= ", "start: ", "root", "%json"]


@pytest.mark.parametrize("kind", ["regex", "grammar"])
@examples(40)
@given(st.sampled_from(["", "root ::= ", "start: "]), st.lists(st.sampled_from(PIECES), max_size=8))
def test_scrambled_source_is_followed_or_refused(kind, start, pieces):
    assert follow(FORMATS[0], {kind: start + "".join(pieces)}) in ENDS


QUICK = ["schema references", "tool empty anyOf", "tool backslashes", "lark rules"]


@pytest.mark.parametrize(
    ("case", "limit"),
    [
        ("gbnf chain", "2,048"),
        ("regex options", "4,096"),
    ],
)
def test_a_constraint_that_would_compile_for_long_is_refused_with_its_limit(case, limit):
    with pytest.raises(InvalidRequestError, match=limit):
        model(FORMATS[0], False).say("a", **CASES[case])


@pytest.mark.parametrize("case", ["schema wide", "tool options"])
def test_a_schema_that_would_compile_for_long_is_loosened(case):
    assert follow(FORMATS[0], CASES[case]) is not None


def test_a_deep_wide_or_exponential_constraint_ends():
    command = [sys.executable, "-m", "tests.fuzz.hard_grammars", *(CASES if SCALE > 1 else QUICK)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, (done.stdout.splitlines()[-1:], done.stderr[-2000:])


def test_checking_a_value_against_an_exponential_schema_ends():
    with pytest.raises(ValueError, match="too many steps"):
        Schema.of(SCHEMAS["allOf"]).parse('{"a": 1}')


def test_a_pattern_for_keys_takes_linear_time():
    keyed = {"patternProperties": {"^(a+)+$": {"type": "null"}}, "additionalProperties": False}
    schema = Schema.of({"type": "object", **keyed})
    assert schema.parse('{"aa": null}') == {"aa": None}
    for text in (f'{{"{"a" * 99}!": null}}', '{"aa": 1}'):
        with pytest.raises(ValueError, match=r"^\$"):
            schema.parse(text)
