"""What real models write, as llama.cpp's tests record it, forced through our grammar and parser."""

import functools
import json
import re
from collections import Counter
from pathlib import Path

import pytest

from llamakv import InvalidRequestError, Reasoning
from llamakv.core.reply_format import TAG
from tests.output.recorded import cases, message
from tests.output.templates import FOLDER, Model

CONTROL = re.compile(r"""<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?think>|<asr_text>""")

DIFFERENT = {
    "A call is held to the tools that were offered": "reseat_sim_card|set_sim_lock|unknown_tool",
    "A typed answer has no fence around it, which the next prompt would lack": r"```json\n[{\"]",
    "A required call comes at once, with no text before it": r"(?s)^required .*Let me inspect",
    "Without reasoning, a typed answer has a space after each colon, which is forced": (
        'LFM3 {"answer"'
    ),
    "A reply ends after its calls": "The time has been checked",
    "Two parts of an answer have a blank line between them": "to=commentary.*to=user",
    "A call of a built-in tool is shown as text, not dropped": r"to=container\.exec|to=python",
    "The format is found once, with the template's default variables": "tool_call_format",
    "A constraint cannot begin in the middle of a reply": "^auto IFM-K2-Horizon 42}",
    "An empty answer cannot be continued": "^auto inclusionai-ling-3.0-flash Hello, world!",
    "A reasoning block that is opened twice loses both openers": r"Qwen3.5-4B <think>\n\n</think>",
    "Nested tags are an object, where a string is allowed too": r"<label>\]<\]minimax\[>\[<text>",
    "The template holds no chat": "translategemma",
}
"""Where llamakv differs: the reason, and a pattern for such a case's summary."""


@functools.cache
def model_of(template, source):
    """Tags such as `<|end|>` are control tokens, and those such as `<function>` are text."""
    texts = "".join(case.text for case in cases() if case.template == template)
    if template == "deepseek-v4.1-min":
        # That stand-in writes no arguments. V4.1 is V4 with a space in each tag.
        source = (FOLDER / "deepseek-ai-DeepSeek-V4.jinja").read_text(encoding="utf-8")
        source = re.sub(r"(dsml_token \+ ')(?:tool_)?(?=calls|invoke|parameter)", r"\1 ", source)
    source = source or (FOLDER / f"{template}.jinja").read_text(encoding="utf-8")
    return Model(template, CONTROL.findall(source + texts), source=source)


def expected(case):
    settings = case.settings
    wanted = settings.get("expect", message())
    return (
        settings.get("expect_reasoning", wanted["reasoning"]),
        settings.get("expect_content", wanted["content"]),
        settings.get("expect_tool_calls", wanted["calls"]),
    )


def options_of(case):
    settings = case.settings
    thinking = settings.get("enable_thinking", True)
    variables = {key: json.loads(value) for key, value in settings.get("chat_template_kwargs", ())}
    tools = [
        {"name": name, "description": description, "parameters": json.loads(parameters or "{}")}
        for name, description, parameters in settings.get("tools", ())
    ]
    return {
        "chat_template_kwargs": {"enable_thinking": thinking, "thinking": thinking, **variables},
        "tools": tools,
        "tool_choice": settings.get("tool_choice"),
        "parallel_tool_calls": settings.get("parallel_tool_calls"),
        "schema": json.loads(settings.get("json_schema", "null")),
    }


def disagreement(case):
    """None if every recorded token is allowed, and the reply reads as llama.cpp expects."""
    subject, options = model_of(case.template, case.source), options_of(case)
    history, begun = [{"role": "user", "content": "Go."}], message()
    if "continue_final_message" in case.settings:
        begun = case.settings["messages"][-1]
        history.append(
            {
                "role": "assistant",
                "content": begun["content"],
                "reasoning_content": begun["reasoning"],
            }
        )
        options["continue_final_message"] = True
    cut = case.settings.get("is_partial", False)
    try:
        feed, written = subject.force(case.text, history, cut=cut, **options)
    except InvalidRequestError as error:
        return f"refused: {error}"
    if not (written.startswith(case.text) or case.text.startswith(written)):
        return f"forbidden: {written[: len(case.text) + 9]!r}"
    reasoning, content, calls = expected(case)
    wanted = [reasoning.strip(), content.strip()]
    thought = begun["reasoning"] if reasoning else ""  # A template without reasoning drops it.
    got = [(thought + feed.text(Reasoning)).strip(), begun["content"] + feed.text()]
    if subject.form.reasoning and not case.text.startswith(subject.form.reasoning[0]):
        wanted[0] = wanted[0].removeprefix(subject.form.reasoning[0])  # It is the prompt's.
    if (
        subject.form.reasoning
        and got[0]
        and not reasoning
        and case.settings.get("reasoning_format", "none") == "none"
    ):
        # llama.cpp was told to leave the reasoning in the text, with its markup, or to drop it.
        for delimiter in subject.form.reasoning:
            content = content.replace(delimiter.strip(), " ")
        said = " ".join(TAG.sub(" ", content).split())
        if said in (" ".join(" ".join(parts).split()) for parts in (got, got[1:])):
            wanted = got[:]
    if cut:  # llama.cpp's own test compares nothing of these.
        calls = []
    wanted += [(name, json.loads(arguments)) for name, arguments, *_ in calls]
    got += [(call.name, call.arguments) for call in feed.calls()]
    return None if got == wanted else f"read as {got!r}, not {wanted!r}"


def reason_for(case):
    choice, variables = case.settings.get("tool_choice", "auto"), options_of(case)
    summary = f"{choice} {case.template} {case.text} {variables['chat_template_kwargs']}"
    found = (why for why, pattern in DIFFERENT.items() if re.search(pattern, summary, re.DOTALL))
    return next(found, None)


@pytest.fixture(scope="module")
def differences():
    return [(case, how) for case in cases() if (how := disagreement(case))]


def test_every_case_in_the_file_is_read():
    source = (FOLDER.parents[1] / "tests" / "test-chat.cpp").read_text(encoding="utf-8")
    written = re.findall(r"^ *tst2?\.test\(", source, re.MULTILINE)
    assert len(cases()) >= len(written) > 500


def test_95_in_100_agree_and_the_manual_says_how_many(differences):
    agreeing = len(cases()) - len(differences)
    assert agreeing >= 0.95 * len(cases())
    manual = (Path(__file__).parents[2] / "docs/tools.md").read_text(encoding="utf-8")
    assert f"{agreeing} of {len(cases())}" in manual


def test_each_difference_has_a_reason_that_the_manual_gives(differences):
    assert [(c.template, c.text, how) for c, how in differences if not reason_for(c)] == []
    counts = Counter(reason_for(case) for case, _ in differences)
    manual = (Path(__file__).parents[2] / "docs/tools.md").read_text(encoding="utf-8")
    rows = [f"| {counts[why]} | {why}. |" for why in DIFFERENT]
    assert [row for row in rows if row not in manual] == []
