"""No tool refuses a request: what can be enforced is, and the rest is checked afterwards."""

import enum
import itertools
import json
import logging
import random
import re
from collections import Counter, OrderedDict
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, Field
from typing_extensions import TypeAliasType

from llamakv import Tool
from llamakv.core.json_schema.patterns import Pattern
from llamakv.core.options import check_options, combine
from llamakv.core.schema import Schema
from llamakv.core.tools import checked_tools
from llamakv.output import relaxing
from llamakv.output.partial import Partials
from tests.fuzz.hard_grammars import FORMATS, one
from tests.output.templates import model

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
CITY = {"properties": {"city": TEXT}, "required": ["city"]}


def called(name, parameters, arguments):
    """The arguments that arrive when the model tries to write these."""
    subject, tools = model(name, True), [{"name": "f", "parameters": parameters}]
    call = {"id": "abcdefghi", "function": {"name": "f", "arguments": arguments}}
    text = subject.reply_of({"role": "assistant", "tool_calls": [call]}, tools=[{"name": "f"}])
    return [call.arguments for call in subject.say(text, tools=tools).calls()]


@pytest.fixture
def warnings(caplog):
    relaxing._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "llamakv"):
        yield caplog


@pytest.mark.parametrize(
    ("source", "exact", "matching", "others"),
    [
        (r"^(?!_)[\w.]+$", False, ["a.b"], ["_a", "a b", "é"]),
        (r"^[a-z[\]]+$", True, ["a[b]"], ["A"]),
        (r"^[\w-.]+$", True, ["a-b.c"], ["a,b"]),
        (r"^[^]{2}$", True, ["a\n"], ["a"]),
        (r"^[^]]+$", True, ["a["], ["]"]),
        (r"^[\s\S][^\W_]$", True, ["\na"], ["a_"]),
        (r"^\/a\-\:{b}$", True, ["/a-:{b}"], ["/a-:b"]),
        (r"^[a&&b~~]+$", True, ["a&~"], ["c"]),
        (r"^\ud83e\udd99\u{e9}\x41\cJ$", True, ["🦙éA\n"], ["🦙"]),
        (r"^[\u0000-\uffff]\p{Lu}$", True, ["aÉ"], ["aé"]),
        (r"^$|^\d{2}$", True, ["", "12"], ["1", "\u0661\u0662", "12\n"]),
        (r"(^|/)src($|/)", True, ["src", "a/src/b"], ["asrc"]),
        (r"a+?b", True, ["xaabx"], ["b"]),
        (r"/^ab$/i", True, ["AB"], ["/ab/"]),
        (r"(?i)\Aab\Z", True, ["Ab"], ["abc"]),
        (r"^(?<q>['x])a\k<q>$", False, ["xax"], ["xa'"]),
        (r"^(?=.*\d)(?=.*[a-z]).{3,}$", False, ["ab1"], ["abc"]),
        (r"\bcat\b(?<!x)", False, ["a cat."], ["cats"]),
    ],
)
def test_a_pattern_keeps_its_meaning(source, exact, matching, others):
    pattern = Pattern(source)
    assert pattern.exact == exact
    assert [text for text in matching + others if pattern.matches(text)] == matching
    schema = {"type": "string", "pattern": source}
    for text in matching:
        written = json.dumps(text, ensure_ascii=False)
        assert model(FORMATS[0], True).say(written, schema=schema).text() == written


def test_a_pattern_that_backtracks_for_ever_is_given_up(monkeypatch):
    monkeypatch.setattr("llamakv.core.json_schema.patterns._SECONDS", 0.02)
    with pytest.raises(ValueError, match="too long"):
        Pattern(r"^(?!b)(a|aa)+\1$").matches("a" * 200 + "!")


ARRIVING = [
    *(
        (one(TEXT | {"pattern": p}), {"a": "ab"})
        for p in (r"^(?!_)[\w.]+$", r"^[\w-.]+$", "(", "[")
    ),
    (one({"type": ["string", "null"], "enum": ["km", "mi"]}), {"a": "km"}),
    (one({"type": "integer", "enum": ["1", "2"]}), {"a": 1}),
    (one({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}), {"a": 1.5}),
    (one({"type": "integer", "maximum": 2**64 - 1, "minimum": "0"}), {"a": 2**63}),
    (one({"type": "number", "multipleOf": 1e12}), {"a": 0}),
    (one({"type": "string", "maxLength": 2**53, "format": "a colour"}), {"a": "x"}),
    (one({"type": "array", "items": NUMBER, "maxItems": 2**31}), {"a": [1]}),
    (one({"type": "dict", "properties": {"b": {"type": "Float"}}}), {"a": {"b": 0.5}}),
    (one({"type": "a thing"}), {"a": "x"}),
    (one({"$ref": "#/nowhere"}), {"a": "x"}),
    (one({"$ref": "other.json#/a"}), {"a": "x"}),
    (one({"type": "integer", "minimum": 2, "maximum": 1}), {"a": 1}),
    (one({"anyOf": [{"not": {}}, TEXT]}), {"a": "7"}),
    (one({"$ref": "#/definitions/a~1b%20c"}) | {"definitions": {"a/b c": TEXT}}, {"a": "7"}),
    (one({"$ref": "#it"}) | {"$defs": {"b": TEXT | {"$anchor": "it"}}}, {"a": "7"}),
    ({"properties": {"a": NUMBER, "b": {"$ref": "#"}}}, {"a": 1, "b": {"a": 2}}),
    ({"properties": {"a": TEXT | {"required": True}}, "required": None}, {"a": "7"}),
    ({"type": ["object"], "properties": None}, {}),
    ({"allOf": [CITY]}, {"city": "123"}),
    ({"allOf": [{"$ref": "#/$defs/c"}], "$defs": {"c": CITY}} | one(NUMBER), {"city": "1", "a": 1}),
    ({"oneOf": [CITY, one(NUMBER)]}, {"city": "123"}),
    (one(NUMBER) | {"if": one({"const": 1}), "then": CITY}, {"a": 1, "city": "123"}),
]


@pytest.mark.parametrize("name", FORMATS)
def test_a_valid_call_arrives_whatever_its_schema(name):
    assert [case for case in ARRIVING if called(name, *case) != [case[1]]] == []


def test_a_root_made_of_parts_keeps_their_types_and_requirements():
    parameters = Tool({"name": "f", "parameters": {"allOf": [CITY, one(NUMBER)]}}).parameters
    assert parameters == {
        "type": "object",
        "properties": {"city": TEXT, "a": NUMBER},
        "required": ["city", "a"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("schema", "part", "valid", "invalid"),
    [
        ({"type": "object", "dependencies": {"a": ["b"]}}, "dependentRequired", {}, {"a": "x"}),
        (TEXT | {"pattern": "^(?!_)"}, "pattern", "a", "_a"),
        ({"type": "number", "maximum": 1e20}, "maximum", 1, 1e21),
        ({"oneOf": [NUMBER, {"type": "number"}]}, "oneOf", 0.5, 1),
        (NUMBER | {"not": {"const": 3}}, "not", 1, 3),
    ],
)
def test_what_is_loosened_is_named_and_checked_afterwards(schema, part, valid, invalid):
    subject = Schema.of(schema)
    [loosened] = subject.loosened
    assert part in loosened
    subject.check(valid)
    with pytest.raises(ValueError, match=r"^\$"):
        subject.check(invalid)


def test_decimal_multiples_and_tagged_unions_are_exact():
    assert Schema.of({"type": "number", "multipleOf": 0.01}).parse("0.07") == 0.07
    assert Schema.of({"oneOf": [one({"const": "x"}), one({"const": "y"}), TEXT]}).loosened == ()


@pytest.mark.parametrize("name", FORMATS)
def test_only_the_part_that_does_not_compile_gives_way_and_the_log_says_so_once(name, warnings):
    properties = {
        "a": TEXT | {"pattern": r"^\p{NoSuchScript}$"},
        "b": TEXT | {"pattern": "^x$"},
    }
    parameters = {"properties": properties, "required": ["a", "b"]}
    for _ in range(2):
        assert called(name, parameters, {"a": "any", "b": "y"}) == [{"a": "any", "b": "x"}]
    [message] = warnings.messages
    assert re.search("tool 'f'.*checked afterwards.*NoSuchScript", message)


def test_an_answers_schema_gives_way_like_a_tools(warnings):
    schema = one(TEXT | {"pattern": r"^\p{NoSuchScript}$"})
    assert model(FORMATS[0], True).say('{"a": "x"}', schema=schema).text() == '{"a": "x"}'
    assert "The schema has parts" in warnings.text


Size = enum.IntEnum("Size", {"S": 1, "L": 2})
Rate = enum.Enum("Rate", {"HALF": 0.5, "TWICE": 2.0}, type=float)


@pytest.mark.parametrize(
    ("kind", "key", "expected"),
    [
        (Size, "2", Size.L),
        (Rate, "2.0", Rate.TWICE),
        (int, "-7", -7),
        (float, "1.5", 1.5),
        (bool, "false", False),
        (int | float, "1.5", 1.5),
        (int | bool, "true", True),
        (int | None, "-7", -7),
        (int | Literal["a b.c"], "a b.c", "a b.c"),
        (Rate | Literal["any"], "0.5", Rate.HALF),
        (Decimal, "1.5", Decimal("1.5")),
        (Annotated[int, AfterValidator(abs)], "-7", 7),
        (Annotated[str, Field(pattern="^[a-c]{2}$")], "ab", "ab"),
    ],
)
def test_a_dict_takes_the_keys_that_spell_its_type_and_no_others(kind, key, expected):
    subject, schema = model(FORMATS[0], True), Schema.of(dict[kind, int])
    assert schema.parse(subject.say(f'{{"{key}": 3}}', schema=schema).text()) == {expected: 3}
    assert "x" not in subject.force('{"x": 3}', schema=schema, cut=True)[1]

    def f(counts: dict[kind, int]):
        return counts

    parameters, arguments = checked_tools([f])[0].schema, {"counts": {key: 3}}
    assert called(FORMATS[0], parameters.json, arguments) == [arguments]
    with pytest.raises(ValueError, match="'x'"):
        parameters.check({"counts": {"x": 3}})


Id = TypeAliasType("Id", int)


@pytest.mark.parametrize("mapping", [dict[Id, int], OrderedDict[int, int], Counter[int]])
def test_so_does_any_mapping_and_an_alias_that_is_used_twice(mapping):
    subject, schema = model(FORMATS[0], True), Schema.of(tuple[mapping, mapping])
    written = subject.say('[{"1": 2}, {"-3": 4}]', schema=schema).text()
    assert schema.parse(written) == ({1: 2}, {-3: 4})
    assert "x" not in subject.force('[{"x": 3}', schema=schema, cut=True)[1]


def test_a_key_that_is_one_boolean_cannot_be_the_other():
    assert list(Schema.of(dict[Literal[False], int]).normal["properties"]) == ["false"]


@pytest.mark.parametrize("seed", range(12))
def test_a_long_number_changes_nothing_else_that_an_answer_may_be(seed):
    """Key order and spacing among them. The other side is llguidance's own JSON."""
    pick, subject = random.Random(seed), model(FORMATS[0], True)
    required = [key for key in "dbca" if seed % 3 == 0 or pick.random() < 0.4]
    rules = {"required": required, "additionalProperties": seed % 2 == 0}
    if seed % 6 == 0:
        rules |= {"minProperties": 5, "maxProperties": 6}
    matchers = []
    for other in (2, 2**60 + 1):
        items = {"type": "array", "items": {"enum": [1, other]}}
        schema = {"type": "object", "properties": dict.fromkeys("dbca", items), **rules}
        settings = combine(check_options({"schema": schema}))
        matchers.append(subject.compiler.grammars(subject.form, settings).answer)
    verdicts = set()
    for count in range(8):
        orders = [*itertools.combinations("dbcaxyz", count), pick.sample("dbcaxyz", count)]
        for keys, separators in itertools.product(orders, [(", ", ": "), (",", ": "), (", ", ":")]):
            text = json.dumps({key: [1, 1] for key in keys}, separators=separators).encode()
            short, long = (each.validate_tokens(list(text)) == len(text) for each in matchers)
            assert long == short, text
            verdicts.add(long)
    assert verdicts == {True, False}


def test_a_long_number_in_the_widest_object_is_written():
    properties = {f"k{n}": {"const": 2**60 + n} for n in range(2048)}
    value = {"k7": 2**60 + 7, "k2047": 2**60 + 2047}
    schema = {"type": "object", "properties": properties}
    assert json.loads(model(FORMATS[0], True).say(json.dumps(value), schema=schema).text()) == value


@pytest.mark.parametrize(
    "number", [1234567890123456789, -(2**53) - 1, 10**21, 123456789.12345679, 1e15 + 0.5, 1e-7]
)
def test_a_long_number_in_an_enum_is_written_exactly(number):
    subject = model(FORMATS[0], True)
    for schema, value in [
        ({"enum": [number]}, number),
        (one({"const": number}), {"a": number}),
        ({"type": "array", "items": {"const": {"a": [number]}}}, [{"a": [number]}]),
    ]:
        assert json.loads(subject.say(json.dumps(value), schema=schema).text()) == value
    rounded = json.dumps([float(number)])
    assert json.loads(subject.say(rounded, schema={"const": [number]}).text()) == [number]


def test_a_partial_value_never_loses_a_number():
    partials = Partials()
    values = [new.value for piece in '[1.5, 2e+1, "3.x"]' if (new := partials.push(piece))]
    assert values[:5] == [[], [1], [1.5], [1.5, 2], [1.5, 20.0]]
    assert values[5:] == [[1.5, 20.0, text] for text in ("", "3", "3.x")]
