"""Every chat template that llama.cpp ships: what it writes is what we read, and what we allow."""

import json
import re
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from llamakv import InvalidRequestError, Reasoning, ReplyFormat
from llamakv.output.stream import ReplyStream
from tests.output.templates import FOLDER, NAMES, model

# These are no chat templates: they turn text into a speech model's phonemes or a translator's task.
NOT_CHAT = [name for name in NAMES if name.endswith("-tts") or "translategemma" in name]
CHAT = [name for name in NAMES if name not in NOT_CHAT]
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where.", "maxLength": 40},
        "code": {"type": "string", "description": "Its code.", "pattern": "^[0-9]{3}$"},
        "days": {"type": "integer", "description": "How long.", "minimum": 0, "maximum": 9},
        "extras": {
            "type": "array",
            "description": "More.",
            "maxItems": 2,
            "items": {
                "type": "object",
                "properties": {"on": {"type": "boolean"}},
                "required": ["on"],
            },
        },
        "unit": {"type": "string", "description": "Of what.", "enum": ["C", "F"]},
    },
    "required": ["city"],
}
TOOLS = [
    {"name": "get", "description": "Gets nothing."},
    {"name": "get_weather", "description": "Tells the weather.", "parameters": PARAMETERS},
]
ARGUMENTS = {
    "city": "a < b && Zürich",
    "code": "007",
    "days": 3,
    "extras": [{"on": True}],
    "unit": "C",
}


def calling(*calls, **fields):
    listed = [
        {"id": f"abcdefgh{n}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed, **fields}


def test_every_chat_template_takes_tools_and_the_manual_lists_the_rest():
    support = [model(name, True).builder.tool_support for name in CHAT]
    assert "unsupported" not in support
    manual = (Path(__file__).parents[2] / "docs/tools.md").read_text(encoding="utf-8")
    assert f"all {support.count('native')} " in manual
    assert [name for name in NOT_CHAT if name not in manual] == []


@pytest.mark.parametrize("tags", [True, False])
def test_only_a_trigger_begins_another_section(tags, monkeypatch):
    def checked(stream, token):
        triggers, section = stream.triggers, stream.section
        parts = push(stream, token)
        if triggers is not None and not {c.encode()[0] for c in triggers} & {*stream._piece(token)}:
            assert stream.section == section, name
            free.add(name)
        return parts

    push, free = ReplyStream.push, set()
    monkeypatch.setattr(ReplyStream, "push", checked)
    call = calling(("get_weather", ARGUMENTS), content="One moment.", reasoning_content="Hm, so.")
    for name in CHAT:
        subject = model(name, tags)
        for message in ({"role": "assistant", "content": "It is warm."}, call):
            subject.say(subject.reply_of(message, tools=TOOLS), tools=TOOLS, constrained=False)
    assert len(free) > 0.8 * len(CHAT)


def test_an_unsupported_format_says_so_and_the_generic_one_stands_in():
    source = (
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
        "<call>{{ call.function.name }}</call>{% endfor %}</s>{% endfor %}"
    )
    with pytest.raises(InvalidRequestError, match="unsupported format"):
        model("no arguments", True, None, source).render("Hi", tools=TOOLS)
    generic = model("no arguments", True, ReplyFormat(), source)
    assert "get_weather" in generic.render("Hi", tools=TOOLS)
    said = generic.say('<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>', tools=TOOLS)
    assert [call.name for call in said.calls()] == ["get"]


@pytest.mark.parametrize("name", NOT_CHAT)
def test_a_template_that_takes_no_chat_refuses_one_clearly(name):
    with pytest.raises(InvalidRequestError, match="template refused these messages"):
        model(name, True).render("Hi 12")


@pytest.mark.parametrize("name", CHAT)
def test_a_chat_renders_and_its_text_reads_back(name):
    text = model(name, True).reply_of({"role": "assistant", "content": "It is {all} <b>fine</b>."})
    for tags in (True, False):
        assert model(name, tags).say(text).text() == "It is {all} <b>fine</b>."


@pytest.mark.parametrize("name", CHAT)
def test_calls_read_back_as_tokens_and_byte_by_byte(name):
    calls = [("get_weather", ARGUMENTS), ("get", {})][
        : 1 + bool(model(name, True).form.call_separators)
    ]
    text = model(name, True).reply_of(calling(*calls), tools=TOOLS)
    for tags in (True, False):
        said = model(name, tags).say(text, tools=TOOLS, constrained=False)
        assert [(call.name, call.arguments) for call in said.calls()] == calls
        assert [call.index for call in said.calls()] == list(range(len(calls)))
        assert said.text() == said.text(Reasoning) == ""
        guided = model(name, tags).say(text, tools=TOOLS).calls()[0]
        assert (guided.name, guided.arguments["city"]) == ("get_weather", ARGUMENTS["city"])


@pytest.mark.parametrize("name", CHAT)
def test_a_history_of_calls_loses_nothing(name):
    history = [
        {"role": "user", "content": "Go."},
        calling(
            ("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Rome"}), content="Wait."
        ),
        {"role": "tool", "tool_call_id": "abcdefgh0", "content": "snow"},
        {"role": "tool", "tool_call_id": "abcdefgh1", "content": "heat"},
    ]
    text = model(name, True).render(history, tools=TOOLS)
    assert [
        w for w in ("Tells the weather", "Wait.", "Oslo", "Rome", "snow", "heat") if w not in text
    ] == []
    assert text.index("Wait.") < text.index("snow")
    without_first = model(name, True).render([*history[:2], history[3]], tools=TOOLS)
    assert without_first == text.replace("snow", "No result yet.")
    for unanswered in (history, history[:2]):
        assert "Never mind" in model(name, True).render(
            [*unanswered, {"role": "user", "content": "Never mind"}], tools=TOOLS
        )
    history[1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Osl'
    assert "Osl" in model(name, True).render(history, tools=TOOLS)


@pytest.mark.parametrize("name", CHAT)
def test_each_rounds_text_stands_with_its_own_call(name):
    history = [{"role": "user", "content": "Go."}]
    for n in range(3):
        history.append(calling(("get_weather", {"city": f"City{n}"}), content=f"Said{n}"))
        history.append({"role": "tool", "tool_call_id": "abcdefgh0", "content": f"Told{n}"})
    text = model(name, True).render(history, tools=TOOLS)
    rounds = [sorted(re.findall("(?:Said|City)[0-9]", part)) for part in text.split("Told")]
    assert rounds == [*([f"City{n}", f"Said{n}"] for n in range(3)), []]


@pytest.mark.parametrize("name", CHAT)
@pytest.mark.parametrize("sign", [{}, {"tool_call_id": ""}, {"tool_call_id": "same"}])
def test_results_without_ids_of_their_own_go_by_name_or_by_order(name, sign):
    def render(ids, *results):
        reply = calling(("get_weather", {"city": "Oslo"}), ("get_time", {}))
        for call, own in zip(reply["tool_calls"], ids, strict=True):
            call["id"] = own
        told = [{"role": "tool", **result} for result in results]
        return model(name, True).render([{"role": "user", "content": "Go."}, reply, *told])

    ids, same = ["call_0", "call_1"], [sign.get("tool_call_id")] * 2
    snow, noon = {"content": "snow"}, {"content": "noon"}
    wanted = render(ids, snow | {"tool_call_id": ids[0]}, noon | {"tool_call_id": ids[1]})
    assert render([own or "" for own in same], snow | sign, noon | sign) == wanted
    assert render(ids, noon | {"name": "get_time"}, snow) == wanted


@pytest.mark.parametrize("ids", [("a", "b"), ("", "")])
def test_results_keep_their_order_after_calls_that_have_a_message_each(ids):
    history = [{"role": "user", "content": "Go."}]
    for own in ids:
        history.append(calling(("get_weather", {"city": "Oslo"})))
        history[-1]["tool_calls"][0]["id"] = own
    history += [
        {"role": "tool", "tool_call_id": own, "content": f"Told{n}"} for n, own in enumerate(ids)
    ]
    text = model("Qwen-Qwen3-0.6B", True).render(history, tools=TOOLS)
    assert re.findall("Told.|No result", text) == ["Told0", "Told1"]


@pytest.mark.parametrize("name", CHAT)
def test_a_model_that_babbles_still_makes_valid_calls(name):
    subject, random = model(name, True), np.random.default_rng(0)

    def babble(_):
        logits = random.normal(size=subject.vocabulary.size).astype(np.float32)
        logits[list(b'"abc<>/\n')] += 1
        return logits

    for choice in ("get_weather", "required"):
        options = {"tool_choice": choice, "thinking_budget": 5, "parallel_tool_calls": False}
        feed, reason = subject.generate(babble, tools=TOOLS, **options)
        [call] = feed.calls()
        assert (reason, feed.text()) == ("stop", "")
        jsonschema.validate(
            call.arguments, PARAMETERS if call.name != "get" else {"maxProperties": 0}
        )


@pytest.mark.parametrize("name", [name for name in CHAT if model(name, True).form.reasoning])
def test_reasoning_is_split_off_and_a_schema_begins_after_it(name):
    subject = model(name, True)
    (opener, closer), wrapper = subject.form.reasoning, "".join(subject.form.text_openers[:1])
    assert re.split(r"\W+", closer.strip())[1] in (FOLDER / f"{name}.jinja").read_text("utf-8")
    opened = subject.render("Go.", thinking=True).rstrip().endswith(opener.strip())
    text = f'{"" if opened else opener}Hm {{"n": x{closer}{wrapper}{{"n": 1}}'
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    for tags in (True, False):
        said = model(name, tags).say(text, thinking=True, schema=schema)
        assert (said.text(Reasoning), said.text()) == ('Hm {"n": x', '{"n": 1}')


def xml(**values):
    listed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{listed}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "integer", "nullable": True}, "None", None),
        ({"type": "array", "items": {"$ref": "#/properties/n"}}, "[1]", [1]),
        ({"type": "string", "pattern": "^(a|b/)$"}, "b/", "b/"),
        ({"type": "string", "pattern": "^(a|b)$"}, "zzz", "a"),
        ({"type": "string", "format": "date"}, "tomorrow", "0000-01-01"),
    ],
)
def test_bare_values_follow_their_schema_in_any_order_even_inside_reasoning(schema, written, value):
    tools = [{"name": "f", "parameters": {"properties": {"n": {"type": "integer"}, "v": schema}}}]
    said = model("Qwen3.5-4B", True).say("Hm.\n" + xml(v=written, n=1), tools=tools)
    assert (said.text(Reasoning), said.calls()[0].arguments["v"]) == ("Hm.", value)


def test_optional_arguments_may_come_in_any_order_in_json():
    text = (
        '<tool_call>\n{"name": "get_weather", "arguments": {"unit": "C", "city": "a", "days": 1}}'
    )
    text += "\n</tool_call>"
    [call] = model("Qwen-Qwen3-0.6B", True).say(text, tools=TOOLS).calls()
    assert list(call.arguments) == ["unit", "city", "days"]


@pytest.mark.parametrize(
    ("name", "text", "shown"),
    [
        ("openai-gpt-oss-120b", '<|channel|>final <|constrain|>json<|message|>{"a":1}', '{"a":1}'),
        ("google-gemma-4-31B-it", "Hi<|channel>thought\nhm<channel|>Yo", "Hi\n\nYo"),
    ],
)
def test_headers_in_unusual_places_are_no_text(name, text, shown):
    assert model(name, True).say(text).text() == shown


@pytest.mark.parametrize("name", CHAT)
def test_a_tools_name_may_have_a_path_or_another_script(name):
    names = ["fs/read:all", "fs", "天气"]
    tools = [{"name": each} for each in names]
    for each in names[::2]:
        text = model(name, True).reply_of(calling((each, {})), tools=tools)
        said = model(name, True).say(text, tools=tools, parallel_tool_calls=False)
        assert [call.name for call in said.calls()] == [each]
