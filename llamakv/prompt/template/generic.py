"""Tools as ordinary messages, for a template that does not know them."""

import json
from typing import Any

from llamakv.core.reply_format import ReplyFormat
from llamakv.output.writing import write_calls

Messages = list[dict[str, Any]]


def with_tools_listed(messages: Messages, tools: list[Any], form: ReplyFormat) -> Messages:
    example = {"function": {"name": "TOOL_NAME", "arguments": {"ARGUMENT": "VALUE"}}}
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = (
        f"You can call these tools:\n{listed}\n\nTo call one, write:\n"
        f"{write_calls(form, [example]).strip()}\nYou will then be given its result."
    )
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def with_calls_as_text(messages: Messages, form: ReplyFormat) -> Messages:
    """Results become a user's message, and only one, as roles may have to alternate."""
    folded: Messages = []
    after_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := message.get("tool_calls"):
            content = "\n".join(filter(None, (content, write_calls(form, calls))))
        elif role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
        if after_result and role in ("tool", "user"):
            content = f"{folded.pop()['content']}\n{content}"
        rest = {key: value for key, value in message.items() if not key.startswith("tool_call")}
        folded.append({**rest, "role": "user" if role == "tool" else role, "content": content})
        after_result = role == "tool"
    return folded
