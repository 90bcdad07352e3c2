"""The values of a call's arguments, in JSON, in Python's notation, or bare."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

from llamakv.core.schema import alternatives

# One that is never closed matches too, or each quote in it would start another search.
_STRINGS = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""
_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {dict: "object", list: "array", bool: "boolean", type(None): "null", float: "number"}


def read_literal(text: str, quote: str | None = None) -> Any:
    """Raises ValueError, unless the text is one value."""

    def as_json(found: re.Match[str]) -> str:
        if found["word"] is not None:
            word = found["word"].strip()
            return f"{json.dumps(word)}:" if found["colon"] else _WORDS.get(word, word)
        if quote:
            return json.dumps(found[0][len(quote) : -len(quote)])
        with warnings.catch_warnings(action="ignore"):
            return json.dumps(ast.literal_eval(found[0].replace("\n", "\\n")))

    strings = f"{re.escape(quote)}.*?{re.escape(quote)}" if quote else _STRINGS
    parts = rf"""{strings}|(?P<word>[^\s\[\]{{}},:'"][^\[\]{{}},:]*+)(?P<colon>:)?"""
    try:
        try:
            return _loads(text)
        except ValueError:
            return _loads(re.sub(parts, as_json, text, flags=re.DOTALL))
    except (SyntaxError, RecursionError) as error:
        raise ValueError("not a value") from error


def read_bare(text: str, schema: Any, root: Mapping[str, Any], *, is_string: bool) -> Any:
    """Text that may be a string with no quotes. The schema decides, or else `is_string`."""
    types = {kind for one in alternatives(schema, root) for kind in types_of(one)}
    if types == {"string"} or is_string:
        return text
    try:
        value = read_literal(text.strip())
    except ValueError:
        return text
    kinds = {"integer", "number"} if type(value) is int else {_TYPES.get(type(value))}
    if types & kinds or "string" not in (types or {"string" if isinstance(value, str) else ""}):
        return value
    return text


def types_of(schema: Mapping[str, Any]) -> set[str]:
    """Empty if it does not say."""
    if "type" in schema:
        return {str(schema["type"])}
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    values = values if isinstance(values, list) else []
    return {_TYPES.get(type(v), "string" if isinstance(v, str) else "integer") for v in values}


def _loads(text: str) -> Any:
    value = json.loads(text, strict=False, parse_constant=_refuse)
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # 1e999, or half a surrogate.
    return value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
