"""A call that a template writes anew keeps its sampled ids, unless the client has edited it."""

import json

import pytest

from llamakv import Reasoning
from llamakv.core.options import check_options, combine
from llamakv.prompt.messages import normalize
from llamakv.prompt.sampled import Rewritten
from tests.output.templates import model
from tests.output.test_templates import CHAT, calling

PROPERTIES = {"text": {"type": "string"}, "price": {"type": "number"}, "note": {"type": "string"}}
FUNCTION = {"name": "write", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
SETTINGS = combine(check_options({"tools": TOOLS}))
FAMILIES = ["Qwen-Qwen3-0.6B", "Qwen3-Coder", "GLM-4.7-Flash", "google-gemma-4-31B-it"]


def writing(text, **fields):
    return calling(("write", {"note": "A note", "price": 19.9, "text": text}), **fields)


def ids_of(feed):
    return [token for event in feed.events for token in getattr(event, "token_ids", ())]


def said_for(subject, message):
    return subject.reply_of(message, tools=TOOLS).removeprefix("<think>\n\n</think>\n\n")


def shown(subject, message, said=None):
    """The prompt after the message's result. `said` is how the model had written the message."""
    result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": "Done."}
    history = normalize([{"role": "user", "content": "Go."}, message, result], None)
    known = said and {1: ids_of(subject.say(said, tools=TOOLS, constrained=False))}
    tokens = subject.builder.unchecked(history, SETTINGS, "reply", known).tokens
    return subject.builder.tokenizer.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize("name", CHAT)
def test_a_reply_as_it_was_returned_is_not_taken_for_an_edit(name):
    subject = model(name, True)
    said = subject.reply_of(writing("a, b", content="Wait.", reasoning_content="Hm"), tools=TOOLS)
    if "a, b" not in said:  # The template gives text a turn of its own.
        said = subject.reply_of(writing("a, b"), tools=TOOLS)
    feed = subject.say(said, tools=TOOLS, constrained=False)
    calls = [(call.name, call.arguments) for call in feed.calls()]
    returned = calling(*calls, content=feed.text(), reasoning_content=feed.text(Reasoning))
    edited = json.loads(json.dumps(returned).replace("a, b", "a,b"))
    replies = (
        Rewritten(message, ids_of(feed), subject.form, SETTINGS.tools)
        for message in normalize([returned, edited], None)
    )
    assert [reply.is_edited(subject.builder.tokenizer) for reply in replies] == [False, True]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("before", "after"),
    [("    <li>x</li>", "<li>x</li>"), ("<a>x</a>\n\n", "<a>x</a>"), ("3.10 up", "3.1 up")],
)
def test_an_edit_that_only_shortens_an_argument_wins(name, before, after):
    subject = model(name, True)
    said = said_for(subject, writing(before))
    assert shown(subject, writing(after), said) == shown(subject, writing(after))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_numbers_last_zero_is_kept_in_any_format(name):
    subject = model(name, True)
    said = said_for(subject, writing(", ")).replace("19.9", "19.90")
    assert "19.90" in shown(subject, writing(", "), said)
