"""Each client's opening request and second step, in the shapes of the versions in docs/clients.md.

The texts are our own, and short. `python -m tests.clients` runs the clients themselves.
"""

import pytest

from llamakv.server.ignoring import HEADER
from tests.engines import saying
from tests.server.conftest import _script, http, script, served, url  # noqa: F401
from tests.server.serving import CITY, call, events

RULES = "You are an agent."
TASK = "Weather?"
SCHEMA = {"$schema": "http://json-schema.org/draft-07/schema#", **CITY}
FUNCTION = {"name": "weather", "description": "Today's.", "parameters": SCHEMA}
USAGE = {"stream_options": {"include_usage": True}}
MARK = {"cache_control": {"type": "ephemeral"}}


def text(words, kind="text", **more):
    return [{"type": kind, "text": words, **more}]


def item(role, words):
    return {"type": "message", "id": "msg_1", "role": role, "content": text(words, "input_text")}


def chat(**fields):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": TASK}]
    return {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}], **fields}


def after_chat(body, seen, content=""):
    pieces = [each for e in seen for c in e["choices"] for each in c["delta"].get("tool_calls", ())]
    arguments = "".join(piece["function"]["arguments"] for piece in pieces).replace(": ", ":")
    function = {"name": pieces[0]["function"]["name"], "arguments": arguments}
    calls = [{"id": pieces[0]["id"], "type": "function", "function": function}]
    return body | {
        "messages": [
            *body["messages"],
            {"role": "assistant", "content": content, "tool_calls": calls},
            {"role": "tool", "tool_call_id": pieces[0]["id"], "content": "Snow"},
        ]
    }


def after_chat_with_null(body, seen):
    return after_chat(body, seen, None)


def after_items(body, seen):
    (called,) = seen[-1]["response"]["output"]
    result = {"type": "function_call_output", "call_id": called["call_id"], "output": "Snow"}
    return body | {"input": [*body["input"], called, result]}


def after_references(body, seen):
    *opening, called, result = after_items(body, seen)["input"]
    return body | {"input": [*opening, {"type": "item_reference", "id": called["id"]}, result]}


def after_blocks(body, seen):
    (block,) = (event["content_block"] for event in seen if "content_block" in event)
    result = {"type": "tool_result", "tool_use_id": block["id"], "content": "Snow", **MARK}
    turns = [
        {"role": "assistant", "content": [block | {"input": {"city": "Oslo"}}]},
        {"role": "user", "content": [result]},
    ]
    return body | {"messages": body["messages"] + turns}


FLAT = {"type": "function", "strict": False, **FUNCTION}
CODEX = {
    "input": [item("developer", RULES), item("developer", "Be safe."), *[item("user", TASK)] * 2],
    "tool_choice": "auto",
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "client_metadata": {"thread_id": "thread"},
}
CODEX_TOOLS = [
    FLAT,
    {"type": "namespace", "name": "goals", "description": "", "tools": [FLAT]},
    {"type": "web_search", "external_web_access": False},
]
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CODEX_ADDED = {
    "type": "additional_tools",
    "role": "developer",
    "tools": [
        {
            "type": "namespace",
            "name": "functions",
            "tools": [{"type": "custom", "name": "exec", "format": GRAMMAR}, FLAT],
        }
    ],
}
ANTHROPIC_TOOL = {"name": "weather", "description": "Today's.", "input_schema": SCHEMA}
CLAUDE_CODE = {
    "system": text("x-anthropic-billing-header: cc_version=2;") + text(RULES, **MARK),
    "messages": [
        {"role": "user", "content": text("A reminder.") + text(TASK)},
        {
            "role": "system",
            "content": text("On Linux.", **MARK),
            "output_config": {"effort": "low"},
        },
    ],
    "tools": [ANTHROPIC_TOOL, ANTHROPIC_TOOL | {"name": "Placeholder", "defer_loading": True}],
    "metadata": {"user_id": "{}"},
    "max_tokens": 128_000,
    "thinking": {"type": "adaptive", "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "medium"},
}
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
CLIENTS = {
    "codex": (
        RESPONSES,
        CODEX | {"tools": CODEX_TOOLS, "reasoning": {"summary": "auto"}},
        after_items,
        "tools.web_search",
    ),
    "codex-default-model": (
        RESPONSES,
        CODEX
        | {"input": [CODEX_ADDED, *CODEX["input"]], "parallel_tool_calls": False}
        | {"reasoning": {"effort": "low", "context": "all_turns"}, "text": {"verbosity": "low"}},
        after_items,
        "reasoning.context, text.verbosity, input.tools.tools.format.syntax",
    ),
    "claude-code": ("/v1/messages?beta=true", CLAUDE_CODE, after_blocks, None),
    "opencode": (CHAT, chat(max_tokens=32_000, tool_choice="auto", **USAGE), after_chat, None),
    "cline": (CHAT, chat(tool_choice="auto", **USAGE), after_chat_with_null, None),
    "continue": (CHAT, chat(**USAGE), after_chat, None),
    # With advanced parameters set, among them Ollama's, which it passes on as they are.
    "open-webui": (CHAT, chat(top_k=40, seed=1, num_ctx=4096, **USAGE), after_chat, "num_ctx"),
    "ai-sdk-compatible": (CHAT, chat(tool_choice="auto", **USAGE), after_chat_with_null, None),
    "ai-sdk-responses": (
        RESPONSES,
        {"input": [{"role": "user", "content": text(TASK, "input_text")}], "tools": [FLAT]},
        after_references,
        None,
    ),
    "ai-sdk-anthropic": (
        "/v1/messages",
        {
            "max_tokens": 4096,
            "messages": [{"role": "user", "content": text(TASK)}],
            "tools": [ANTHROPIC_TOOL | {"eager_input_streaming": True}],
            "tool_choice": {"type": "auto"},
        },
        after_blocks,
        None,
    ),
}


@pytest.mark.parametrize("name", CLIENTS)
def test_the_second_step_is_answered_from_the_first_ones_cache(http, served, script, name):  # noqa: F811
    path, opening, follow, ignored = CLIENTS[name]
    script.processor = saying(call("Oslo"), "Cold.")
    opening = opening | {"model": "any", "stream": True, "cache_salt": name}
    before = served.stats()
    first = http.post(path, json=opening)
    assert (first.status_code, first.headers.get(HEADER)) == (200, ignored), first.text
    between = served.stats()
    second = http.post(path, json=follow(opening, events(first)))
    assert second.status_code == 200, second.text
    assert ('"C"' in second.text, '"weather"' in first.text) == (True, True)
    cached = served.stats().cached_tokens - between.cached_tokens
    assert cached >= between.prompt_tokens - before.prompt_tokens
