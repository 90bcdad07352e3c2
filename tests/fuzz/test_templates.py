"""Templates that would run for ever or fill the memory, and real ones on long histories."""

import pytest

from llamakv import InvalidRequestError
from llamakv.prompt.markers import ESCAPE, Markers, unescape
from llamakv.prompt.template.render import ChatTemplate
from tests.fuzz.generated import SCALE
from tests.output.templates import NAMES, TagVocabulary, model

ASKED = {"role": "user", "content": "Hi"}
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


def repeated(start, step, end=""):
    return (
        f"{{% set n = namespace(v={start}) %}}"
        f"{{% for i in range(200) %}}{{% set n.v = {step} %}}{{% endfor %}}{end}"
    )


ENDLESS = [
    LOOPS.replace("BODY", ""),
    LOOPS.replace("BODY", "text " * 999),
    "{% set t %}" + LOOPS.replace("BODY", "text " * 999) + "{% endset %}",
    LOOPS.replace("%}BODY", "if false %}"),
    "{% for m in messages %}{{ messages.append(m) or '' }}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for n in [0] recursive %}{{ loop([0, 0]) if loop.depth < 60 }}{% endfor %}",
    "{% set l = [] %}{{ l.append(l) }}{{ l | tojson }}",
    repeated("'ab'", "n.v + n.v"),
    repeated("'ab'", "n.v ~ n.v"),
    repeated("'ab'", "'%s%s' % (n.v, n.v)"),
    repeated("'ab'", "'{0}{0}'.format(n.v)"),
    repeated("'aa'", "n.v | replace('a', n.v)"),
    repeated("'aa'", "n.v.join(n.v)"),
    repeated("'\"'", "n.v | tojson"),
    repeated("[1]", "n.v + n.v"),
    repeated("[1]", "[n.v, n.v]", "{{ n.v }}"),
    repeated("1", "namespace(a=n.v, b=n.v)", "{{ n.v }}"),
    repeated("3", "n.v * n.v"),
    "{{ 'a' * 10 ** 12 }}",
    "{{ ['a' * 99999] * 99999 }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ 'a' | center(99999999999) }}",
    "{{ 'a'.ljust(99999999999) }}",
    "{{ ['a'] | map('center', 99999999999) | list }}",
    "{{ 'a\\nb' | indent(99999999999) }}",
    "{{ [1] | tojson(indent=99999999999) }}",
    "{{ [1] | batch(99999999999, 0) | list }}",
    "{{ 1 | round(-99999999999) }}",
    "{{ '%99999999999d' % 1 }}",
    "{{ '%*d' | format(99999999999, 1) }}",
    "{{ '{:{}}'.format(1, '99999999999') }}",
    "{{ strftime_now('%999999999Y') }}",
    "{% set s = 'a' * 999999 %}" + LOOPS.replace("BODY", "{% set t = s | max %}"),
]


@pytest.mark.parametrize("source", ENDLESS, ids=range(len(ENDLESS)))
def test_a_template_that_would_never_end_is_stopped(source):
    with pytest.raises(InvalidRequestError, match="so it was stopped"):
        ChatTemplate(source).render({"messages": [ASKED]})


@pytest.mark.parametrize(
    "source",
    [
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
        "{% for a in messages %}" * 30 + "{% endfor %}" * 30,
        "{{ " + "9" * 5000 + " }}",
        "{{ lipsum(99999999) }}",
        "{{ 1 }}" + " " * (1 << 20),
    ],
    ids=range(6),
)
def test_a_template_that_is_too_deep_or_too_long_is_refused(source):
    with pytest.raises(InvalidRequestError, match="chat_template="):
        ChatTemplate(source).render({"messages": [ASKED]})


def test_an_engine_with_an_endless_template_loads_and_goes_on_serving(open_engine):
    engine = open_engine(chat_template=ENDLESS[1])
    with pytest.raises(InvalidRequestError, match="so it was stopped"):
        engine.chat("Hi").result()
    assert engine.complete("Hi", max_tokens=1, ignore_eos=True).result().finish_reason == "length"


def test_an_escape_that_names_no_character_is_text():
    assert unescape(f"{ESCAPE}9999999;{ESCAPE}60;") == f"{ESCAPE}9999999;<"


def test_a_marker_may_be_long():
    marker = f"<{'a' * 2000}>"
    assert Markers(TagVocabulary([marker])).pattern.split(f"x{marker}y") == ["x", marker, "y"]


def history(turns):
    messages = []
    for n in range(turns):
        call = {"id": f"call{n:05}", "function": {"name": "f0", "arguments": {"a": f"x{n}"}}}
        messages += [
            {"role": "user", "content": f"Question {n}. " * 8},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": f"Result {n}.", "tool_call_id": call["id"]},
            {"role": "assistant", "content": f"Answer {n}. " * 8},
        ]
    return [*messages, {"role": "user", "content": "The end."}]


# The others take text to speak or to translate, and no history.
CHATS = [name for name in NAMES if not name.endswith("-tts") and "translategemma" not in name]


@pytest.mark.parametrize("name", CHATS if SCALE > 1 else ["google-gemma-4-31B-it"])
def test_a_real_template_renders_a_long_history(name):
    own, messages = model(name, False), history(500 if SCALE > 1 else 100)
    parameters = {"properties": {"a": {"type": "string", "description": "Some text."}}}
    tools = [{"name": f"f{n}", "parameters": parameters} for n in range(128)]
    if own.builder.tool_support == "unsupported":
        messages, tools = [m for n, m in enumerate(messages) if n % 4 in (0, 3)], []
    assert "The end." in own.render(messages, tools=tools)
