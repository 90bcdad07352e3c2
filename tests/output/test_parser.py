import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamakv import ReplyFormat, ToolCall
from llamakv.core.tools import checked_tools
from llamakv.output.parser import Parser
from llamakv.output.writing import write_calls
from tests.output.templates import model

TOOLS = checked_tools(
    [
        {
            "name": "f",
            "parameters": {"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}},
        }
    ]
)
JSON, XML, GLM, GEMMA, PYTHON, HARMONY, LLAMA = FORMATS = [
    model(name, False).form
    for name in (
        "Qwen-Qwen3-0.6B",
        "Qwen3.5-4B",
        "GLM-4.7-Flash",
        "google-gemma-4-31B-it",
        "LFM2.5-8B-A1B",
        "openai-gpt-oss-120b",
        "meta-llama-Llama-3.1-8B-Instruct",
    )
]


def parse(form, text, size, section="start", cut=False):
    parser = Parser(form, TOOLS, section)
    parts = [p for at in range(0, len(text), size) for p in parser.push(text[at : at + size])]
    parts += parser.finish(cut=cut)
    said = (
        "".join(p[1] for p in parts if type(p) is tuple and p[0] == k)
        for k in ("reasoning", "text")
    )
    return *map(str.strip, said), [p.arguments for p in parts if isinstance(p, ToolCall)]


def read(form, text, **options):
    whole = parse(form, text, len(text) + 1, **options)
    assert parse(form, text, 1, **options) == parse(form, text, 3, **options) == whole
    return whole


def xml(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (JSON, "<think>\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        (JSON, "<think>Hm, and so", ("Hm, and so", "", [])),
        (JSON, "Use <think> or <tool_", ("", "Use <think> or <tool_", [])),
        (
            JSON,
            'Wait.<tool_call>{"name":"f","arguments":{"n":1}}</tool_call>',
            ("", "Wait.", [{"n": 1}]),
        ),
        (JSON, '<tool_call>\n{"name": "f", "arguments": "{\\"n\\": 1}"}', ("", "", [{"n": 1}])),
        (JSON, "<tool_call>no</tool_call>", ("", "<tool_call>no</tool_call>", [])),
        (XML, xml("<parameter=a>\n007\n</parameter>\n"), ("", "", [{"a": "007"}])),
        (XML, xml("<parameter=a>\n x\n\n</parameter>\n"), ("", "", [{"a": " x\n"}])),
        (
            XML,
            xml("<parameter=a>\nx\n<parameter=n>\n7\n</parameter>\n"),
            ("", "", [{"a": "x", "n": 7}]),
        ),
        (XML, xml("<parameter=a>\na < b && c\n"), ("", "", [{"a": "a < b && c"}])),
        (XML, "<function=f>\n<parameter=n>\n7\n</parameter>\n</function>", ("", "", [{"n": 7}])),
        (
            PYTHON,
            "<|tool_call_start|>[f(a='x\\'), ', n=-1)]<|tool_call_end|>",
            ("", "", [{"a": "x'), ", "n": -1}]),
        ),
        (LLAMA, '{"name": "Ann", "parameters": {}}', ("", '{"name": "Ann", "parameters": {}}', [])),
        (LLAMA, '<|python_tag|>{"name": "f", "parameters": {"n": 1}}', ("", "", [{"n": 1}])),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.f "
            '<|constrain|>json<|message|>{"n": 1}',
            ("Hm.", "Wait.", [{"n": 1}]),
        ),
    ],
)
def test_what_models_write_is_read_however_it_is_cut(form, text, expected):
    assert read(form, text) == expected


def test_a_block_that_the_template_opened_is_reasoning_even_if_the_model_opens_it_again():
    for text in ("Hm.</think>Yes.", "<think>Hm.</think>Yes."):
        assert read(JSON, text, section="reasoning") == ("Hm.", "Yes.", [])


@pytest.mark.parametrize("form", FORMATS)
def test_a_call_that_is_cut_anywhere_is_whole_or_absent(form):
    arguments = {"a": "x y", "n": 12}
    text = write_calls(form, [{"function": {"name": "f", "arguments": arguments}}])
    for end in range(4, len(text)):
        assert read(form, text[:end], cut=True) in (("", "", []), ("", "", [arguments]))


PIECES = ["</tool_call>", "</parameter>", "<tool_call>", "</think>", *'"\\\n }{<é,)', "a"]


@pytest.mark.parametrize("form", FORMATS)
@settings(max_examples=40)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_a_string_argument_may_hold_markup(form, value):
    call = {"function": {"name": "f", "arguments": {"a": value, "n": 1}}}
    assert read(form, write_calls(form, [call])) == ("", "", [{"a": value, "n": 1}])


@pytest.mark.parametrize("form", FORMATS)
@settings(max_examples=60)
@given(st.data())
def test_scrambled_markup_never_raises_and_reads_the_same_however_it_is_cut(form, data):
    whole = write_calls(form, [{"function": {"name": "f", "arguments": {"a": "x", "n": [1]}}}])
    pieces = [
        *(whole[:n] for n in range(0, len(whole), 5)),
        whole[-20:],
        *form.markup().split("\0"),
        *PIECES,
    ]
    json.dumps(read(form, "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=6)))))


@pytest.mark.parametrize(
    "fields", [{"call_openers": ("<call>",)}, {"argument": "{value}"}, {"reasoning": ("", "x")}]
)
def test_a_format_that_cannot_be_read_is_refused(fields):
    with pytest.raises(ValueError, match=r"needs|blank"):
        ReplyFormat(**fields)
