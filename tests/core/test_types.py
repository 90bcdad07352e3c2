"""A type's grammar allows the usual spellings of its values, and none that pydantic refuses."""

import json
from datetime import time, timedelta
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import (
    UUID4,
    AnyUrl,
    BaseModel,
    Field,
    HttpUrl,
    NaiveDatetime,
    TypeAdapter,
    UrlConstraints,
)

from llamakv.core.options import check_options, combine
from llamakv.core.schema import Schema
from tests.core.test_schemas import called
from tests.fuzz.hard_grammars import FORMATS
from tests.output.templates import model


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Money = Annotated[Decimal, Field(max_digits=5, decimal_places=2)]
UUID = "123e4567-e89b-{}2d3-a456-426614174000"
CASES = [
    (Decimal, [12.5, "-0.125", "1.5E+3"], ["$12.50", "", "NaN"]),
    (Money, [999.99, "-999.90"], [1000, 0.125, "1000", "0.125"]),
    (Annotated[Money, Field(gt=0, lt=10**6)], [0.01, 999], [0, "0", 1000]),
    (Annotated[Decimal, Field(decimal_places=0)], [12, "12"], [1.5, "1.5"]),
    (Annotated[Decimal, Field(ge=0, le=100)], [99.5], [100.5, "100.5"]),
    (Annotated[Decimal, Field(ge=0)], [1.5, "1.50"], [-1, "-1"]),
    (Annotated[Decimal, Field(gt=0, decimal_places=2)], [0.5], [0, "0.00"]),
    (Annotated[int | float, Field(ge=0, lt=10)], [0, 9.5], [-1, 10, 10.5]),
    (time, ["09:00:00", "09:00:00Z"], ["25:00:00"]),
    (timedelta, ["PT1H30S", "P1Y2D", "PT2.5H", "-PT5M", "P2W", "P1.5D"], ["P", "PT1.5H2M", "P1H"]),
    (NaiveDatetime, ["2024-05-03T15:00:00"], ["2024-05-03T15:00:00Z", "tomorrow"]),
    (UUID4, [UUID.format(4)], [UUID.format(1), "an id"]),
    (
        HttpUrl,
        ["https://example.com/a?b=c", "http://example.com"],
        ["ftp://example.com", "a:b", "http:"],
    ),
    (Annotated[AnyUrl, UrlConstraints(allowed_schemes=["tel"])], ["tel:+123"], ["http://a.b"]),
    (Pet, [{"kind": "cat", "lives": 9}, {"kind": "dog"}], [{"lives": 9}, {}]),
    (Pet | None, [{"kind": "dog"}, None], [{}]),
]


def allows(schema, value):
    speaker = model(FORMATS[0], False)
    settings = combine(check_options({"schema": schema, "thinking": False}))
    matcher = speaker.compiler.grammars(speaker.form, settings).start.deep_copy()
    return matcher.consume_tokens([*json.dumps(value).encode()]) and matcher.is_accepting()


@pytest.mark.parametrize(("kind", "valid", "invalid"), CASES)
def test_the_grammar_agrees_with_pydantic(kind, valid, invalid):
    schema = Schema.of(kind)
    assert schema.loosened == ()
    for value in valid:
        assert allows(schema, value), value
        schema.parse(json.dumps(value))
    for value in invalid:
        assert not allows(schema, value), value
        with pytest.raises(ValueError, match="validation error"):
            schema.parse(json.dumps(value))


@pytest.mark.parametrize("name", FORMATS)
def test_their_values_arrive_as_arguments(name):
    for kind, valid, _ in CASES:
        schema = Schema.of(kind).json
        parameters = {"properties": {"a": schema}, "$defs": schema.get("$defs", {})}
        for value in valid:
            [arguments] = called(name, parameters, {"a": value})
            read = TypeAdapter(kind).validate_python
            assert read(arguments["a"]) == read(value)


@pytest.mark.parametrize("kind", [Decimal, Annotated[Decimal, Field(gt=0, decimal_places=20)]])
def test_a_decimal_can_have_more_digits_than_a_float(kind):
    assert allows(kind, "1.12345678901234567891")


def test_pydantics_names_for_bounds_yield_to_a_schemas_own():
    assert not allows({"anyOf": [{"type": "integer"}], "minimum": 5, "ge": 1}, 2)
    assert allows({"type": "integer", "lt": 3}, 4)


def test_a_duration_is_one_even_under_a_pattern():
    schema = {"type": "string", "format": "duration", "pattern": "^P"}
    assert [allows(schema, text) for text in ("P1D", "Pizza")] == [True, False]


def test_a_clients_own_schema_of_a_tagged_union_needs_its_tag_too():
    schema = TypeAdapter(Pet).json_schema()
    assert allows(schema, {"kind": "dog"})
    assert not allows(schema, {"lives": 9})


def test_a_discriminator_asks_nothing_of_members_that_do_not_list_it():
    member = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    schema = {"anyOf": [member, {"type": "null"}], "discriminator": {"propertyName": "kind"}}
    assert allows(schema, {"a": 1})
    assert not allows(schema, {"a": 1, "kind": 2})
    assert Schema.of(schema).parse('{"a": 1}') == {"a": 1}


def test_a_model_that_describes_its_output_may_have_a_decimal():
    class Price(BaseModel, json_schema_mode_override="serialization"):
        amount: Decimal

    assert allows(Price, {"amount": "1.5"})
