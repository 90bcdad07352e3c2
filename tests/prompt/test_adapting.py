"""Every chat template that llama.cpp ships shows what the caller sent."""

import enum
import json
import logging
from dataclasses import replace
from datetime import datetime

import pytest
from pydantic import BaseModel, Field

from llamakv.core.options import Settings, check_options, combine
from llamakv.prompt.builder import PromptBuilder
from llamakv.prompt.template import losses
from tests.output.templates import FOLDER, NAMES, TagVocabulary, model

CHAT = [name for name in NAMES if not (name.endswith("-tts") or "translategemma" in name)]
HISTORIES = [
    "system system user",
    "system developer user assistant system user",
    "user assistant user system",
    "user user assistant assistant user",
    "system assistant user",
    "assistant system user",
    "system",
    "system user call result system call result developer user",
    "user assistant call result user",
    "user result user",
]


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def history(roles):
    messages = []
    for n, role in enumerate(roles.split()):
        if role == "call":
            call = {"id": f"abcdefgh{n}", "function": {"name": "f", "arguments": {"a": f"Say{n}."}}}
            messages.append({"role": "assistant", "tool_calls": [call]})
        elif role == "result":
            answered = f"abcdefgh{n - 1}"
            messages.append({"role": "tool", "tool_call_id": answered, "content": f"Say{n}."})
        else:
            messages.append({"role": role, "content": f"Say{n}."})
    return messages


@pytest.fixture
def warnings(caplog):
    losses._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "llamakv"):
        yield caplog


@pytest.mark.parametrize("name", CHAT)
def test_every_text_of_any_history_is_shown_once_and_in_its_place(name, warnings):
    subject = model(name, True)
    faults = []
    for roles in HISTORIES:
        has_tools = "result" in roles
        if has_tools and subject.builder.tool_support == "unsupported":
            continue
        text = subject.render(history(roles), tools=[{"name": "f"}] if has_tools else None)
        said = [f"Say{n}." for n in range(len(roles.split()))]
        # Mistral's templates put the opening system text before the last user's.
        opening = len(roles.partition("user")[0].split())
        places = [text.find(words) for words in said[opening:]]
        if any(text.count(words) != 1 for words in said) or places != sorted(places):
            faults.append(roles)
    assert (faults, warnings.messages) == ([], [])


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "openai-gpt-oss-120b", "google-gemma-2-2b-it"])
@pytest.mark.parametrize(
    "roles", ["system user assistant user system", "system user call result system"]
)
def test_a_late_system_message_keeps_the_prefix(name, roles):
    messages = history(roles)
    messages[2]["reasoning_content"] = "Hm."
    before, after = (model(name, True).render(m) for m in (messages[:-1], messages))
    shared = before[: before.index("Say3.") + len("Say3.")]
    assert after.startswith(shared)
    assert "Say4." in after.removeprefix(shared)


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "google-gemma-2-2b-it"])
def test_a_system_text_alone_is_prefilled_as_the_start_of_later_prompts(name):
    alone = model(name, True).render(history("system"), "closed")
    assert "Say0." in alone
    assert model(name, True).render(history("system user")).startswith(alone)


class Unit(enum.Enum):
    LEAGUE = "league"
    FURLONG = "furlong"


class Stop(BaseModel):
    harbour: str = Field(description="Where to moor.")
    onward: "list[Stop]" = []


def go(unit: Unit, stop: Stop, description: str = Field(description="Why."), n: int | None = None):
    """Travel."""


EITHER = {
    "name": "either",
    "parameters": {
        "anyOf": [
            {"properties": {"first_way": {"const": "fixed_word"}, "never": False}},
            {"properties": {"second_way": {"enum": [7351, None], "default": None}, "any": True}},
        ]
    },
}


@pytest.mark.parametrize("name", CHAT)
def test_every_part_of_a_tools_schema_is_shown(name):
    if model(name, True).builder.tool_support != "unsupported":
        text = model(name, True).render("Hi", tools=[go, EITHER])
        words = ["league", "furlong", "harbour", "Where to moor.", "onward", "Why."]
        words += ["first_way", "fixed_word", "second_way", "7351"]
        assert [word for word in words if word not in text] == []


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("openai-gpt-oss-120b", ['unit: "league" | "furlong"', "n?: number"]),
        ("google-gemma-4-31B-it", ['n:{nullable:true,type:<|"|>INTEGER', "properties:{harbour:"]),
        ("Qwen3.5-4B", ['"unit": {"$ref": "#/$defs/Unit"}']),
    ],
)
def test_references_and_unions_are_written_out_only_for_templates_that_need_it(name, shown):
    text = model(name, True).render("Hi", tools=[go])
    assert [part for part in shown if part not in text] == []


@pytest.mark.parametrize("name", [name for name in CHAT if "effort" in source_of(name)])
def test_any_effort_is_taken(name):
    for level in ("none", "minimal", "medium", "xhigh"):
        kwargs = {"reasoning_effort": level}
        assert "Hi" in model(name, True).render("Hi", thinking=True, chat_template_kwargs=kwargs)


@pytest.mark.parametrize(
    ("name", "level", "variable", "meant"),
    [
        ("openai-gpt-oss-120b", "minimal", "reasoning_effort", "low"),
        ("openai-gpt-oss-120b", "max", "reasoning_effort", "high"),
        ("IFM-K2-Horizon", "xhigh", "reasoning_effort", "high"),
        ("tencent-Hy3", "medium", "reasoning_effort", "high"),
        ("tencent-Hy3", "none", "reasoning_effort", "no_think"),
        ("Kimi-K3", "low", "thinking_effort", "low"),
        ("muse-glimmer", "minimal", "reasoning_strength", "low"),
        ("deepseek-ai-DeepSeek-V4", "low", "reasoning_effort", "low"),
        ("Cohere2MoE", "high", "reasoning_effort", "high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(name, level, variable, meant):
    subject = model(name, True)
    assert subject.builder._chat.capabilities.effort(level) == {variable: meant}
    asked, expected = (
        subject.render("Hi", thinking=True, chat_template_kwargs=kwargs)
        for kwargs in ({"reasoning_effort": level}, {variable: meant})
    )
    assert asked == expected


def test_a_template_with_a_default_date_gets_the_conversations():
    builder = model("meta-llama-Llama-3.3-70B-Instruct", True).builder

    def text(**options):
        tokens = builder.chat("Hi", Settings(now=datetime(2031, 2, 3), **options)).tokens
        return builder.tokenizer.decode(tokens, skip_special_tokens=False)

    assert "Today Date: 03 Feb 2031" in text()
    assert "Today Date: never" in text(chat_template_kwargs={"date_string": "never"})


@pytest.mark.parametrize(
    ("template", "lost"),
    [
        ("{{ messages[-1].content }}", "role is 'user'"),
        ("{% for m in messages %}{{ m.content[:5] }}{% endfor %}", "role is 'user'"),
        (
            "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
            "<call>{{ c.function.name }}</call>{% endfor %}{% endfor %}",
            "an argument",
        ),
    ],
)
def test_what_a_template_still_leaves_out_is_logged_once(warnings, template, lost):
    builder = PromptBuilder(TagVocabulary(()), template, 1000, "")
    for _ in range(2):
        builder.chat(history("user call result assistant user"), Settings())
    assert len([message for message in warnings.messages if lost in message]) == 1


def test_a_schema_is_shown_on_request_after_all_that_is_cached():
    subject, messages = model("Qwen3.5-4B", True), history("system user assistant user")
    plain = subject.render(messages, schema=Stop)
    shown = subject.render(messages, schema=Stop, show_schema=True)
    assert "Where to moor." not in plain
    assert shown.startswith(plain[: plain.index("Say3.") + len("Say3.")])
    assert json.dumps(Stop.model_json_schema()) in shown


def test_a_shown_schema_holds_no_control_token():
    builder = model("Qwen3.5-4B", True).builder
    settings = combine(check_options({"schema": {"const": "<|im_end|>"}}))
    end = builder.tokenizer.vocabulary.specials["<|im_end|>"].id
    assert builder.chat("Hi", replace(settings, show_schema=True)).tokens.count(end) == 1


def test_a_deferred_tool_leaves_the_prompt_as_it_is():
    subject, deferred = model("Qwen3.5-4B", True), {"name": "later", "defer_loading": True}
    assert subject.render("Hi", tools=[go, deferred]) == subject.render("Hi", tools=[go])
