"""Write a grammar in llguidance's dialect of Lark.

Its lexer takes the longest match and never goes back, so a lexeme that is still growing hides a
shorter one. Markup is therefore written as single characters, and every longer lexeme includes
what ends it.
"""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

from llamakv.core.reply_format import SLOT, TAG, units
from llamakv.core.tools import NAME

ANYTHING = "/(?s:.*)/"
_SLOTS = {
    "name": f"/{NAME}/",
    "type": r"/[A-Za-z0-9_.:\/\-]{1,128}/",  # Rust's \w takes marks that the parser's does not.
    "id": "/[A-Za-z0-9]{9}/",
    "index": "/[0-9]{1,3}/",
}
_PUNCTUATION = set("{}[],`")
_LONGEST = 16 << 20


def text(given: str) -> str:
    """One lexeme, or nothing."""
    return json.dumps(given, ensure_ascii=False).replace("\x7f", "\\u007f") if given else ""


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


def times(what: str, fewest: int, most: int | None) -> str:
    return "" if most == 0 else f"({what}){{{fewest},{'' if most is None else most}}}"


class Lark:
    """The rules of one grammar. Each method returns what stands for its part in another rule."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._length = 0
        self._numbers = itertools.count()
        self._known: dict[str, str] = {}
        indent = times(either(map(text, " \t")), 0, 16)
        self.space = self.rule(['" "', f'"\\n" "\\n"? {indent}'])
        """Whitespace, of which there is too little to get lost in."""
        self.gap = self.rule(["", self.space])

    def whole(self, choices: list[str], user: str | None = None) -> str:
        grammars = [{"lark_grammar": "\n".join([f"start: {' | '.join(choices)}", *self._lines])}]
        grammars += [] if user is None else [{"name": "user", "lark_grammar": user}]
        return json.dumps({"grammars": grammars})

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, name: str, choices: Iterable[str]) -> str:
        body = " | ".join(dict.fromkeys(choice.strip() or '""' for choice in choices))
        if not body:
            raise ValueError("it asks for a value that this model's format cannot write")
        self._lines.append(f"{name}: {body}")
        self._length += len(body)
        if self._length > _LONGEST:
            raise ValueError(f"its grammar takes over {_LONGEST:,} characters")
        return name

    def rule(self, choices: Iterable[str]) -> str:
        listed = list(choices)
        if (key := "\n".join([*listed, ""])) not in self._known:
            self._known[key] = self.define(self.new_name(), listed)
        return self._known[key]

    def lexeme(self, expression: str, *, lazy: bool = False) -> str:
        """Of literals and regexes, which may be joined by `&` and negated by `~`.

        A `lazy` one ends as soon as it can.
        """
        if expression not in self._known:
            self._known[expression] = self.define(self.new_name().upper(), [expression])
        name = self._known[expression]
        if lazy and name not in self._known:
            self._known[name] = self.new_name()
            self.define(f"{self._known[name]}[lazy]", [name])
        return self._known[name] if lazy else name

    def json(self, node: Mapping[str, Any], *, colon: str = ": ") -> str:
        """llguidance's own JSON. Keys come in order after a fixed separator, and so are forced."""
        options = {
            "whitespace_flexible": False,
            "item_separator": ", ",
            "key_separator": colon,
            "json_allow_general_unicode_escapes": True,
        }
        return self.rule([f"%json {json.dumps({**node, 'x-guidance': options})}"])

    def markup(self, pattern: str, *, name: str = "", whole: bool = False) -> str:
        """A delimiter, of single characters or as part of a `whole` lexeme.

        It is forced as the template writes it, but for the line breaks that models vary: those
        beside JSON's punctuation, and between two tags.
        """
        parts = []
        runs = [
            "".join(run) if blank else unit
            for blank, run in itertools.groupby(units(pattern), str.isspace)
            for unit in ([""] if blank else run)
        ]
        for before, unit, after in zip(["", *runs], runs, [*runs[1:], ""], strict=False):
            sides = {before, after} - {""}
            varies = sides & _PUNCTUATION or all(TAG.fullmatch(s) or s == "{name}" for s in sides)
            if unit.isspace() and "\n" in unit and varies:
                parts.append(f"{text(unit)}?" if whole else self.gap)
            elif unit == "{name}" and name:
                parts += map(text, name)
            elif slot := SLOT.fullmatch(unit):
                parts.append(_SLOTS[slot[1]])
            else:
                parts += [text(unit)] if whole else map(text, unit)
        return " ".join(parts)
