"""Read a literal in JSON, in Python's or in Gemma's notation, and write it as JSON as it comes."""

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from llamakv.output.cursor import Cursor, Reading
from llamakv.output.layout import WORDS

Write = Callable[[str], None]

_WORDS = WORDS["boolean"] | WORDS["null"]
_ESCAPES = dict(zip("bfnrt\"'\\/", "\b\f\n\r\t\"'\\/", strict=True))
_DIGITS = {"x": 2, "u": 4, "U": 8}
_CLOSERS = {"{": "}", "[": "]"}
_SCALAR = re.compile(r"[A-Za-z0-9.+\-]*")
_BARE_KEY = re.compile(r"[^:,{}\[\]]*")


class MalformedError(ValueError):
    """The text is no call after all, or has ended inside one."""


def read_literal(text: str) -> Any:
    """Raises ValueError, unless the text is one value."""
    try:
        return loads(text)
    except ValueError:
        cursor, parts = Cursor(), list[str]()
        cursor.text, cursor.ended = text.strip(), True
        next(literal(cursor, None, parts.append), None)
        return loads("".join(parts) + cursor.text[cursor.at :])


def literal(cursor: Cursor, quote: str | None, write: Write) -> Reading[None]:
    """One value. Only its strings and brackets are checked, so what is written must be loaded."""
    closers: list[str] = []
    last = ""
    while True:
        yield from cursor.skip_space()
        if not (yield from cursor.has()):
            raise MalformedError("it ends inside a value")
        first = cursor.text[cursor.at]
        if first in _CLOSERS:
            closers.append(_CLOSERS[first])
            write(cursor.take(cursor.at + 1))
        elif closers and first == closers[-1]:
            closers.pop()
            write(cursor.take(cursor.at + 1))
        elif closers and first in ",:":
            write(cursor.take(cursor.at + 1) + " ")
        elif last not in ("", *"{[,:"):
            raise MalformedError("a comma is missing")
        elif closers[-1:] == ["}"] and last != ":":
            write(json.dumps((yield from key(cursor, quote)), ensure_ascii=False))
        elif not (yield from _string(cursor, quote, lambda part: write(escaped(part)), write)):
            word = yield from cursor.run(_SCALAR)
            write(_WORDS.get(word) or json.dumps(loads(word)))
        if not closers:
            return
        last = first


def key(cursor: Cursor, quote: str | None) -> Reading[str]:
    """An object's key, which may be bare in a notation with a `quote` of its own."""
    parts: list[str] = []
    if (yield from _string(cursor, quote, parts.append, lambda _: None)):
        return "".join(parts)
    if quote is None or not (bare := (yield from cursor.run(_BARE_KEY)).strip()):
        raise MalformedError("a key is missing")
    return bare


def escaped(text: str) -> str:
    """As it stands inside a string of JSON."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def loads(text: str) -> Any:
    try:
        value = json.loads(text, strict=False, parse_constant=_refuse)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # 1e999, or half a pair.
    except (ValueError, RecursionError) as error:
        raise MalformedError("it is no JSON") from error
    return value


def _string(cursor: Cursor, quote: str | None, write: Write, mark: Write) -> Reading[bool]:
    """False if none begins here. `write` gets its characters, and `mark` a quote at either end."""
    opening = yield from cursor.one_of(('"', "'", quote or '"'))
    if opening is None:
        return False
    cursor.skip(opening)
    mark('"')
    stops = (opening,) if opening == quote else (opening, "\\")
    while (found := (yield from cursor.until_one_of(stops, write))) != opening:
        if found is None:
            raise MalformedError("it ends inside a string")
        write((yield from _escape(cursor)))
    cursor.skip(opening)
    mark('"')
    return True


def _escape(cursor: Cursor) -> Reading[str]:
    """One of JSON's or Python's. Like Python, this keeps one that it does not know."""
    letter = (yield from cursor.next(2))[1:]
    if letter not in _DIGITS:
        return _ESCAPES.get(letter, "\\" + letter)
    digits = yield from cursor.next(_DIGITS[letter])
    try:
        if letter == "u" and 0xD800 <= int(digits, 16) < 0xDC00:
            digits += (yield from cursor.next(6)).removeprefix("\\u")
        code = bytes.fromhex(digits)
        return code.decode({"x": "latin-1", "u": "utf-16-be", "U": "utf-32-be"}[letter])
    except ValueError as error:
        raise MalformedError("an escape is no character") from error


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
