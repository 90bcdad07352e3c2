"""Scores and choices on a trained model."""

import json
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field

from llamakv import BlockingEngine
from tests.engines import REAL_MODEL
from tests.evaluation.task import QUESTIONS, TEXT

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
ASKED = "The capital of France is"
# Their first tokens, " Par" and " the", are far likelier than " Lyon".
CITIES = [" Parxqzt", " the zqxj vwk", " Lyon"]


@pytest.fixture(scope="module")
def engine():
    with BlockingEngine(REAL_MODEL, n_ctx=512) as shared:
        yield shared


def test_scores_are_those_of_transformers_but_for_quantization(engine):
    for (context, choices), expected in zip(QUESTIONS, REFERENCE["choices"], strict=True):
        scores = engine.score(context, [f" {choice}" for choice in choices])
        np.testing.assert_allclose([score.logprob for score in scores], expected, 0.03, 0.5)
    assert engine.score("", [TEXT])[0].logprob == pytest.approx(REFERENCE["text"], rel=0.02)


def test_a_choice_is_the_likeliest_whole_value_in_its_own_tokens(engine):
    result = engine.complete(ASKED, choices=CITIES, temperature=0).result()
    assert result.token_ids == engine.tokenize(" Lyon")
    bit_by_bit = engine.complete(ASKED, regex="|".join(CITIES), temperature=0).result()
    assert bit_by_bit.text != result.text


def test_so_is_an_enum(engine):
    class Country(BaseModel):
        capital: Literal["Paris-xqzt-vwk", "Lyon", "the zqxj vwk"]

    result = engine.chat("What is the capital of France?", schema=Country, temperature=0).result()
    assert result.parsed.capital == "Lyon"


@pytest.mark.parametrize("longest", [None, 24])
def test_strings_beside_an_enum_are_what_they_would_be_without_it(engine, longest):
    """This tokenizer has tokens that open a string and close it, such as ` "",`."""

    class Order(BaseModel):
        customer: str = Field(max_length=longest)
        product: Literal["lamps", "kettles", "chairs"]
        city: str = Field(max_length=longest)

    note = "The customer Omar wants lamps sent to the city of Osaka. Write that as JSON."
    result = engine.chat(note, schema=Order, temperature=0).result()
    assert result.parsed == Order(customer="Omar", product="lamps", city="Osaka")


@pytest.mark.parametrize("count", [0, 300, 3000])
def test_more_choices_do_not_give_a_value_its_first_tokens_probability(engine, count):
    """The model would rather begin with "The"."""
    choices = ["Paris", "Theatre", *(f"zone{n}" for n in range(count))]
    reply = engine.chat("What is the capital of France? One word.", choices=choices, temperature=0)
    assert reply.result().text == "Paris"


@pytest.mark.parametrize(
    "first", [["Thailand", "Norway", "Iceland"], ["<18", "18-30", ">65"], None]
)
def test_a_field_does_not_depend_on_the_size_of_the_next_ones_enum(engine, first):
    def answer(count):
        codes = [f"{letter}{n:03}" for letter in "AT" for n in range(count)]
        own = {"enum": first} if first else {"type": "string", "maxLength": 12}
        schema = {"properties": {"x": own, "y": {"enum": codes}}, "required": ["x", "y"]}
        asked = "The illness is chronic. Is it Acute or Chronic? Answer in JSON."
        reply = engine.chat(asked, schema={"type": "object", **schema}, temperature=0, cache=False)
        return reply.result().parsed["x"]

    assert answer(1) == answer(300)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("Review: I loved it, wonderful! Sentiment?", "positive"),
        ('Repeat exactly: {"sentiment": ""}', ""),
    ],
)
@pytest.mark.parametrize("values", [["", "positive", "negative"], ["", "positive"]])
def test_an_empty_value_wins_only_if_the_model_would_write_it(engine, asked, expected, values):
    fields = {"sentiment": {"enum": values}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    assert engine.chat(asked, schema=schema, temperature=0).result().parsed["sentiment"] == expected
