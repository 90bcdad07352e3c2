import gc
import json
import math
import re
import threading
import weakref
from typing import Literal

import llguidance
import pytest
from pydantic import BaseModel, Field, field_validator

from llamakv import BlockingEngine, Done, InvalidRequestError, OutputError, Partial, Reasoning, Text
from llamakv.output.compiler import Compiler
from tests.engines import ENDLESS, assert_like_cold, saying, until, worker_of
from tests.tiny_models import CHATML

OPENED = CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}"


class Part(BaseModel):
    count: int = Field(ge=0, le=99)


class Order(BaseModel):
    customer_full_name: str = Field(max_length=6)
    shipping_method: Literal["overnight_courier", "standard_ground"]
    parts: list[Part] = Field(max_length=2)


@pytest.fixture
def engine(open_engine):
    """Random weights would never end their reasoning."""
    return open_engine(reply_format={})


@pytest.mark.parametrize("kind", ["llama", "mamba", "gemma3"])
def test_random_weights_write_valid_values_in_far_fewer_steps_than_tokens(
    open_engine, tiny_model, kind
):
    engine = open_engine(tiny_model(kind), reply_format={})
    results = [r.result() for r in [engine.chat("a", schema=Order, seed=n) for n in range(6)]]
    assert all(r.parsed == Order.model_validate_json(r.text) for r in results)
    before = engine.stats().steps
    result = engine.chat("a", schema=Order, seed=9).result()
    assert engine.stats().steps - before < result.usage.completion_tokens / 2


def test_forced_tokens_leave_the_same_kv_as_sampled_ones(engine):
    prompt = engine.tokenize("Go")
    fast = engine.complete(prompt, schema=Order, temperature=0).result()
    whole = prompt + fast.token_ids
    after = engine.complete(whole, logprobs=True, max_tokens=4, **ENDLESS).result()
    assert after.usage.cached_tokens > len(whole) - 20
    assert_like_cold(engine, whole, after)
    slow = engine.complete(prompt, schema=Order, temperature=0, logprobs=True, cache=False).result()
    assert [entry.token_id for entry in slow.logprobs] == fast.token_ids


@pytest.mark.parametrize(
    ("schema", "kind"),
    [
        (bool, bool),
        (tuple[bool, bool], tuple),
        (Literal["a", "b"] | None, str | None),
        ({"enum": [1]}, int),
        (dict[Literal["a", "b"], bool], dict),
        ({"type": "array", "items": [{"const": 1}], "additionalItems": False}, list),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 1}, int),
        (
            {
                "allOf": [
                    {"$ref": "#/$defs/A"},
                    {
                        "properties": {"b": {"const": 1}},
                        "required": ["b"],
                        "additionalProperties": {"const": 1},
                        "maxProperties": 2,
                    },
                ],
                "$defs": {"A": {"type": "object", "properties": {"a": {"const": 1}}}},
            },
            dict,
        ),
    ],
)
def test_any_type_or_json_schema_will_do(engine, schema, kind):
    assert isinstance(engine.chat("a", schema=schema, seed=1).result().parsed, kind)


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"regex": r" [0-9]{3}/é"}, r" [0-9]{3}/é"),
        ({"choices": ["yes", 'n"o\n']}, 'yes|n"o\n'),
        ({"grammar": 'start: "(" /[a-c]/ ")"'}, r"\([a-c]\)"),
        ({"grammar": 'root ::= "x" [0-1] [0-1]'}, "x[01][01]"),
    ],
)
def test_the_constraint_wins_over_a_bias(open_engine, option, pattern):
    engine = open_engine(defaults={"thinking": False})
    for ask in (engine.chat, engine.complete):
        result = ask("a", logit_bias={ord("Z"): 1000}, seed=0, **option).result()
        assert re.fullmatch(pattern, result.text)
        assert result.finish_reason == "stop"


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"grammar": "root ::= ("}, "grammar cannot be compiled"),
        ({"regex": "(a"}, "regex cannot be compiled"),
        ({"schema": {"type": "text"}}, "schema cannot be compiled"),
        ({"schema": {"$ref": "http://127.0.0.1:9/x"}}, "schema cannot be compiled"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "schema cannot be compiled"),
        ({"schema": {"enum": ["x" * 300_000]}}, "Shorten it"),
        ({"schema": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, "nested over"),
        ({"schema": threading.Event}, "cannot describe"),
        ({"schema": {"name": "string"}}, "constrain nothing"),
        ({"schema": "{}"}, "Pass a type"),
        ({"schema": int, "regex": "a"}, "Pass one"),
        ({"choices": "ab"}, "Bad choices"),
    ],
)
def test_a_bad_constraint_fails_before_any_token_is_computed(engine, option, cause):
    with pytest.raises(InvalidRequestError, match=cause), engine.chat("a", **option):
        pass
    assert engine.stats().decoded_tokens == 0
    assert engine.chat("a", choices=["b"]).result().text == "b"


def test_compiling_stalls_no_other_request_and_a_reset_keeps_its_place(engine, monkeypatch):
    compiler, go_on = worker_of(engine).session.compiler, threading.Event()
    real = compiler._matcher
    monkeypatch.setattr(compiler, "_matcher", lambda text: go_on.wait() and real(text))
    slow = engine.chat("a", choices=["b"])
    assert engine.chat("c", max_tokens=3, **ENDLESS).result().usage.completion_tokens == 3
    engine.reset()
    go_on.set()
    assert slow.result().text == "b"
    assert engine.stats().used_cells == 0


def test_output_that_is_cut_or_invalid_raises_with_the_result(engine):
    class Picky(BaseModel):
        n: Literal[1]

        @field_validator("n")
        @classmethod
        def refuse(cls, _):
            raise ValueError(f"refused on {threading.current_thread().name}")

    with pytest.raises(OutputError, match="cut off after 5 tokens") as cut:
        list(engine.chat("a", schema=Order, max_tokens=5))
    assert (cut.value.result.finish_reason, len(cut.value.result.token_ids)) == ("length", 5)
    with pytest.raises(OutputError, match="max_context or n_ctx"):
        engine.complete("a", schema=Order, max_context=16).result()
    with pytest.raises(OutputError, match="refused on llamakv-run"):
        engine.chat("a", schema=Picky, logprobs=True).result()
    unique = {
        "type": "array",
        "items": {"const": 1},
        "minItems": 2,
        "maxItems": 2,
        "uniqueItems": True,
    }
    with pytest.raises(OutputError, match="non-unique"):
        engine.chat("a", schema=unique).result()


def test_partial_values_grow_into_the_whole(engine):
    reply = engine.chat("a", schema=Order, seed=1)
    values, events = list(reply.partials()), list(reply.events())
    assert values[0] == {}
    assert len(values) > 4
    assert values[-1] == reply.result().parsed.model_dump()
    assert [e.value for e in events if isinstance(e, Partial)] == values
    assert isinstance(events[-1], Done)


@pytest.mark.parametrize("template", [CHATML, OPENED])
def test_reasoning_is_free_and_apart_and_the_answer_is_not(open_engine, template):
    say = saying("<think>\nHm, so.\n</think>\n\nno")
    reply = open_engine(chat_template=template).chat("a", schema=bool, logits_processor=say)
    result, events = reply.result(), list(reply.events())
    assert (result.reasoning, type(result.parsed)) == ("Hm, so.", bool)
    assert "".join(e.text for e in events if isinstance(e, Reasoning)) == result.reasoning
    tokens = [t for e in events if isinstance(e, Text | Reasoning) for t in e.token_ids]
    assert tokens == result.token_ids
    assert result.messages[0]["reasoning_content"] == "Hm, so."


@pytest.mark.parametrize("template", [CHATML, OPENED])
@pytest.mark.parametrize(
    ("option", "thought"), [({"thinking": False}, ""), ({"thinking_budget": 4}, "abc")]
)
def test_reasoning_is_closed_for_the_model(open_engine, template, option, thought):
    say = saying("<think>\nabcdefghijklmnop\n</think>\n\nYes.")
    result = open_engine(chat_template=template).chat("a", logits_processor=say, **option).result()
    assert result.text == "Yes."
    assert result.reasoning in (thought, thought and "abcd")


def test_reasoning_that_never_closes_is_no_text_and_stops_do_not_apply_to_it(open_engine):
    engine = open_engine()
    result = engine.chat("a", logits_processor=saying("<think>a. b"), stop=".").result()
    assert (result.reasoning, result.text) == ("a. b", "")
    result = engine.chat("a", logits_processor=saying("x. y"), stop=["!", "."]).result()
    assert (result.text, result.stop_string) == ("x", ".")


def test_a_final_message_is_continued(engine):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "It is"}]
    say = saying("It is so.")
    assert (
        engine.chat(messages, continue_final_message=True, logits_processor=say).result().text
        == " so."
    )
    assert engine.detokenize(engine.tokenize(messages, continue_final_message=True)).endswith(
        "\nIt is"
    )


def test_a_constraint_that_a_bias_leaves_no_way_through_fails_alone(engine):
    banned = dict.fromkeys(b"ab", -math.inf)
    with pytest.raises(Exception, match="No token can be sampled"):
        engine.chat("a", regex="[ab]", logit_bias=banned, thinking=False).result()
    assert engine.health()


BANANAS = [
    {"choices": ['"banana"']},
    {"regex": '"banana"'},
    {"grammar": 'root ::= "\\"banana\\""'},
    {"schema": Literal["banana"]},
]


@pytest.mark.parametrize("constraint", BANANAS)
def test_a_stop_string_does_not_cut_a_constrained_answer(engine, constraint):
    result = engine.conversation(stop="a").send("a", **constraint).result()
    assert (result.text, result.finish_reason, result.stop_string) == ('"banana"', "stop", None)


@pytest.mark.parametrize("constraint", BANANAS)
def test_any_constrained_answer_that_is_cut_off_raises(engine, constraint):
    with pytest.raises(OutputError, match="cut off after 3 tokens") as caught:
        engine.complete("a", max_tokens=3, **constraint).result()
    assert caught.value.result.text.startswith('"b')


@pytest.mark.parametrize("ending", ["closed", "dropped without closing its compiler"])
def test_llguidance_lets_go_of_the_vocabulary_with_the_engine(tiny_model, monkeypatch, ending):
    made = weakref.WeakSet()
    wrap = llguidance.TokenizerWrapper
    monkeypatch.setattr(llguidance, "TokenizerWrapper", lambda s: (made.add(s), wrap(s))[1])
    if ending != "closed":
        monkeypatch.setattr(Compiler, "close", lambda _: None)
    with BlockingEngine(tiny_model(), n_threads=1) as engine:
        assert engine.complete("a", regex="b").result().text == "b"
        assert len(made) == 1
    if ending != "closed":
        del engine
    until(lambda: (gc.collect(), not made)[1])
