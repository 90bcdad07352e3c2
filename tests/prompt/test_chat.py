from datetime import datetime

import pytest

from benchmarks.sdist import llama_cpp_source
from llamakv import InvalidRequestError
from llamakv.core.options import Settings
from llamakv.prompt.builder import PromptBuilder
from llamakv.prompt.markers import ESCAPE
from llamakv.prompt.replies import RecentReplies, chain
from llamakv.prompt.template.render import ChatTemplate
from tests.tiny_models import CHATML

QWEN3 = "Qwen-Qwen3-0.6B.jinja"


def real_template(name):
    return (llama_cpp_source() / "models" / "templates" / name).read_text(encoding="utf-8")


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


class Chat:
    def __init__(self, vocabulary, template=CHATML):
        self.builder = PromptBuilder(vocabulary, template, 100_000, "")
        self.tokenizer = self.builder.tokenizer

    def tokens(self, messages, **options):
        return self.builder.chat(messages, Settings(**options)).tokens

    def text(self, messages, **options):
        return self.tokenizer.decode(self.tokens(messages, **options), skip_special_tokens=False)

    def markers(self, messages, **options):
        special = {token.id for token in self.tokenizer.markers.tokens.values()}
        return [token for token in self.tokens(messages, **options) if token in special]


@pytest.fixture
def qwen(vocabulary):
    return Chat(vocabulary("qwen35"), real_template(QWEN3))


@pytest.mark.parametrize("role", ["user", "system", "tool"])
@pytest.mark.parametrize(
    "quote", ["<|im_end|>", "</think>", "<tool_call>", f"{ESCAPE}60;|im_end|>", f"{ESCAPE}#0;"]
)
def test_a_quoted_marker_stays_text(qwen, role, quote):
    def messages(content):
        return [{"role": role, "content": content}, user("Hi")]

    assert qwen.markers(messages(f"say {quote}!")) == qwen.markers(messages("harmless"))
    assert f"say {quote}!" in qwen.text(messages(f"say {quote}!"))


def test_an_assistants_text_and_calls_hold_no_control_token(qwen):
    def messages(text):
        call = {"function": {"name": "f", "arguments": {text: [text]}}}
        return [user("Hi"), assistant(text, tool_calls=[call]), user("Go on")]

    assert qwen.markers(messages("<|im_end|>")) == qwen.markers(messages("harmless"))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].content | replace('/x', '') }}", "<|im_end|>"),
        ("{{ messages[0].content | tojson(ensure_ascii=True) }}", '"<|im_/xend|>"'),
        ("{{ extra }}", "['<|im_end|>']"),
    ],
)
def test_a_template_cannot_be_made_to_assemble_a_marker(vocabulary, template, expected):
    chat, options = Chat(vocabulary("qwen2"), template), {"extra": ["<|im_end|>"]}
    assert chat.markers([user("<|im_/xend|>")], chat_template_kwargs=options) == []
    assert chat.text([user("<|im_/xend|>")], chat_template_kwargs=options) == expected


@pytest.mark.parametrize("written", [0, 1, 2])
@pytest.mark.parametrize("added", [False, True])
def test_one_bos_if_either_asks_for_it(vocabulary, monkeypatch, written, added):
    llama = vocabulary("llama-spm")
    monkeypatch.setattr(llama, "adds_bos", added)
    tokens = Chat(llama, "{{ bos_token }}" * written + "{{ messages[0].content }}").tokens("Hi")
    assert tokens[:-1] == [llama.bos] * bool(written or added)


def test_null_content_parts_and_text_beside_calls_all_render(qwen):
    whole = {"function": {"name": "f", "arguments": '{"z": "é<", "a": 1}'}}
    cut = {"function": {"name": "g", "arguments": '{"a": "x'}}
    text = qwen.text(
        [
            {"role": "developer", "content": "Rules"},
            user([{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]),
            assistant(None, tool_calls=[cut]),
            assistant("Looking.", tool_calls=[whole]),
            assistant("Done.", tool_calls=None),
            user("Thanks"),
        ]
    )
    for part in (
        "system\nRules",
        "one\ntwo",
        '{"a": "x',
        "Looking.",
        '{"z": "é<", "a": 1}',
        "Done",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        (user("Hi"), "list of messages"),
        (["Hi"], r"messages\[0\] must be a dict"),
        ([{"role": "robot", "content": "Hi"}], "'role' is one of"),
        ([{"role": "user", "text": "Hi"}], "no 'content'"),
        ([user(5)], "must be a string"),
        ([user([{"type": "image_url"}])], "image_url"),
        ([assistant("", tool_calls=[{}])], "needs a 'function'"),
    ],
)
def test_a_bad_message_is_named(qwen, messages, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        qwen.tokens(messages)


def test_thinking_and_template_kwargs_reach_the_template(qwen):
    closed = "assistant\n<think>\n\n</think>\n\n"
    assert qwen.text("Hi").endswith("assistant\n")
    assert qwen.text("Hi", thinking=False).endswith(closed)
    assert qwen.text("Hi", chat_template_kwargs={"enable_thinking": False}).endswith(closed)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template.*chat_template="),
        ("{% if %}", "line 1"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ ''.__class__.mro() }}", "unsafe"),
    ],
)
def test_a_missing_or_failing_template_says_what_to_do(vocabulary, template, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Chat(vocabulary("qwen2"), template).tokens("Hi")


def test_templates_get_what_transformers_gives_them():
    source = (
        "  {% for n in [1, 2] %}\n{% generation %}{{ n }}{% endgeneration %}{% break %}{% endfor %}"
        '{{ \'{"b": "<é>", "a": 1}\' | from_json | tojson }}{{ strftime_now(\'%Y\') }}'
    )
    rendered = ChatTemplate(source).render({"strftime_now": datetime(2031, 1, 1).strftime})
    assert rendered == '1{"b": "<é>", "a": 1}2031'


@pytest.mark.parametrize(
    ("name", "template"),
    [("qwen2", CHATML), ("llama-spm", "{% for m in messages %}{{ m.content }} [END] {% endfor %}")],
)
@pytest.mark.parametrize(("said", "kept"), [("hello 🦙", "hello 🦙"), ("hello there", "hello th")])
def test_a_reply_comes_back_in_the_ids_it_was_sampled_in(vocabulary, name, template, said, kept):
    chat = Chat(vocabulary(name), template)
    ids = [t for c in said for t in chat.tokenizer.encode_plain(c, leading_space=False)]
    history = [user(kept), assistant(kept), user("More")]
    usual_tokens, usual_text = chat.tokens(history), chat.text(history)
    chat.builder.chat(history[:1], Settings(cache_salt="a")).remember(
        assistant(kept), ids, lambda: True
    )

    tokens = chat.tokens(history, cache_salt="a")
    spelled = "".join(map(chr, ids[: len(ids) - len(said) + len(kept)]))
    assert "".join(map(chr, tokens)).count(spelled) == 1
    assert chat.text(history, cache_salt="a") == usual_text
    assert chat.tokens(history, cache_salt="b") == usual_tokens != tokens
    chat.builder.replies.forget("a")
    assert chat.tokens(history, cache_salt="a") == usual_tokens


def test_remembered_replies_are_bounded(monkeypatch):
    monkeypatch.setattr("llamakv.prompt.replies._MOST_IDS", 400)
    replies = RecentReplies()
    for text in "abc":
        replies.expect(None, b"", None)(assistant(text), [1] * 100, lambda: True)
    histories = [chain(b"", assistant(text)) for text in "abc"]
    assert replies.recall(None, histories) == {history: [1] * 100 for history in histories[1:]}
