"""Write calls as a model would, for a template that cannot write them."""

import json
import re
from collections.abc import Iterable
from typing import Any

from llamakv.core.reply_format import ReplyFormat, fill
from llamakv.output.layout import CDATA, FREE_KEY, type_of


def write_calls(form: ReplyFormat, calls: Iterable[dict[str, Any]]) -> str:
    """OpenAI-shaped calls in a format. Arguments that are no dict are written as they are."""
    text = ""
    slots = {}
    for n, call in enumerate(calls):
        given = call["function"]["arguments"]
        slots = {"name": call["function"]["name"], "id": call.get("id", ""), "index": n}
        following = (*form.call_separators, f"{form.call_closer}\n{form.call_openers[0]}")
        text += fill(following[0] if n else form.call_openers[0], **slots)
        if isinstance(given, dict) and form.argument is not None:
            text += _arguments(form, given.items())
        else:
            text += given if isinstance(given, str) else _literal(form, given)
    return text + fill(form.call_closer, **slots)


def _arguments(form: ReplyFormat, items: Iterable[tuple[str, Any]]) -> str:
    return form.argument_separator.join(_argument(form, *item) for item in items)


def _argument(form: ReplyFormat, key: str, value: Any) -> str:
    pattern = form.argument or ""
    if isinstance(value, str) and form.string_argument is not None:
        pattern = form.string_argument
        text = value.join(CDATA) if form.cdata and re.search("[<&\n]", value) else value
    elif isinstance(value, dict) and form.item_key is not None:
        text = _arguments(form, value.items())
    elif isinstance(value, list) and form.item_key is not None:
        text = _arguments(form, ((form.item_key, item) for item in value))
    else:
        text = _literal(form, value)
    return fill(pattern, key=_key(form, key), value=text, type=type_of(value))


def _key(form: ReplyFormat, key: str) -> str:
    plain = form.quote is None or re.fullmatch(FREE_KEY, key)
    return key if plain else json.dumps(key, ensure_ascii=False)


def _literal(form: ReplyFormat, value: Any) -> str:
    if form.quote is None or not isinstance(value, str | list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return form.quote + value + form.quote
    if isinstance(value, list):
        return f"[{','.join(_literal(form, item) for item in value)}]"
    return "{" + ",".join(f"{_key(form, k)}:{_literal(form, v)}" for k, v in value.items()) + "}"
