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
