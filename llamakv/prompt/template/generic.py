"""Tools as ordinary messages, for a template that does not know them."""

import json
from collections.abc import Iterable
from typing import Any

from llamakv.core.reply_format import ReplyFormat, fill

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


def write_calls(form: ReplyFormat, calls: Iterable[dict[str, Any]]) -> str:
    """OpenAI-shaped calls in a format, for a template that cannot write them."""

    def value(given: Any) -> str:
        if form.quote is None or not isinstance(given, str | list | dict):
            return json.dumps(given, ensure_ascii=False)
        if isinstance(given, dict):
            return "{" + ",".join(f"{key}:{value(given[key])}" for key in sorted(given)) + "}"
        return (
            form.quote + given + form.quote
            if isinstance(given, str)
            else f"[{','.join(map(value, given))}]"
        )

    def argument(key: str, given: Any) -> str:
        if isinstance(given, str) and form.string_argument is not None:
            return fill(form.string_argument, key=key, value=given, type="string")
        return fill(form.argument or "", key=key, value=value(given), type="object")

    text = ""
    slots = {}
    for n, call in enumerate(calls):
        given = call["function"]["arguments"]
        slots = {"name": call["function"]["name"], "id": call.get("id", ""), "index": n}
        following = (*form.call_separators, f"{form.call_closer}\n{form.call_openers[0]}")
        text += fill(following[0] if n else form.call_openers[0], **slots)
        if isinstance(given, dict) and form.argument is not None:
            text += form.argument_separator.join(argument(*item) for item in given.items())
        else:
            text += given if isinstance(given, str) else value(given)
    return text + fill(form.call_closer, **slots)
