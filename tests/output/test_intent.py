"""Models that want what their grammar forbids. `prefer` gives the logits after the bytes so far."""

from types import SimpleNamespace

import numpy as np
import pytest

from llamakv import ToolCall
from llamakv.output import intent
from tests.output.templates import model

TOOL = {"name": "f", "parameters": {"properties": {}}}


def wanting(speaker, *wishes):
    """Each wish gives the next byte, or None. The earlier ones are the likelier."""

    def prefer(said):
        logits = np.zeros(speaker.vocabulary.size, np.float32)
        for rank, wish in enumerate(reversed(wishes), 1):
            if byte := wish(said):
                logits[byte[0]] = rank
        return logits

    return prefer


def writing(text):
    return lambda said: text.encode()[len(said) :] if text.encode().startswith(said) else None


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("count", [1, 2])
def test_calls_end_where_the_model_would_go_on_with_text(choice, count):
    speaker = model("Qwen-Qwen2.5-7B-Instruct", False)
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>\n'
    prefer = wanting(speaker, writing(call * count + "The result is"), writing(call * 9))
    feed, outcome = speaker.generate(prefer, tools=[TOOL], tool_choice=choice, room=400)
    assert (outcome, sum(isinstance(event, ToolCall) for event in feed.events)) == ("stop", count)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (list[int], "[\n  -1,\n  2\n]"),
        (list[int], "[ ]"),
        (tuple[float, float], "[ -1.5, 2 ]"),
        (dict[str, list[str]], '{\n  "a": [\n    "b"\n  ]\n}'),
    ],
)
def test_a_line_may_break_inside_brackets(schema, text):
    assert model("Qwen-Qwen2.5-7B-Instruct", False).say(text, schema=schema).text() == text


def test_prose_after_a_bracket_gets_a_new_line():
    speaker = model("Qwen-Qwen2.5-7B-Instruct", False)
    prefer = wanting(speaker, writing("[Seven"), writing("[\n7"), lambda said: b"]")
    assert speaker.generate(prefer, schema=list[int], room=9)[0].text() == "[\n7]"


@pytest.mark.parametrize(("bias", "written"), [(0, "100"), (-100, "100000")])
def test_a_number_under_a_regex_ends_unless_the_end_is_banned(bias, written):
    speaker = model("Qwen-Qwen2.5-7B-Instruct", False)
    bias = dict.fromkeys(speaker.vocabulary.end_of_generation, bias)
    prefer = wanting(speaker, writing("100 cents"), lambda said: b"0")
    assert speaker.generate(prefer, regex="[0-9]+", logit_bias=bias, room=6)[0].text() == written


@pytest.mark.parametrize(
    ("wanted", "allowed", "winner"),
    [
        ('",', ['"', '"}'], '"}'),
        ('"],', ['"', '",', '"]'], '"]'),
        ('."}', ['."', '.",'], '.",'),
        ('"Dune', ['"', '"}'], " ("),
    ],
)
def test_a_value_ends_where_the_model_would_end_it_otherwise(wanted, allowed, winner):
    """Of the allowed tokens, the later are the likelier, and junk is the likeliest."""
    pieces = [*allowed, " (", wanted]
    logits = np.arange(len(pieces), dtype=np.float32)
    vocabulary = SimpleNamespace(piece=lambda token: pieces[token].encode())

    def encode(text):
        return [pieces.index(text)] if text in pieces else [0, 0]

    intent.end_value(logits, logits == logits[-1], vocabulary, encode)
    assert pieces[logits[:-1].argmax()] == winner
