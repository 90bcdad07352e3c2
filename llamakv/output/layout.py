"""How a format writes a call's arguments: what the grammar and the parser both go by."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamakv.core.reply_format import SLOT, ReplyFormat, fill, units
from llamakv.core.schema import alternatives

Node = Mapping[str, Any]
"""A part of a schema in its normal form."""

FREE_KEY = r"""[^<>"'=:,(){}\[\]\/\\\s]([^<>"'=:,(){}\[\]\\\n]{0,126}[^<>"'=:,(){}\[\]\\\s])?"""
"""A key that needs no quotes between commas. Python and Rust read these regexes alike."""
CDATA = "<![CDATA[", "]]>"
BRACKETS = {"object": "{", "array": "["}
WORDS = {
    "boolean": {"true": "true", "false": "false", "True": "true", "False": "false"},
    "null": {"null": "null", "None": "null"},
}
"""JSON's and Python's spellings, each with JSON's."""
_EVERY_TYPE: list[Node] = [
    {"type": "string"},
    {"type": "number"},
    {"type": "boolean"},
    {"type": "null"},
    {"type": "array", "items": {}},
    {"type": "object", "properties": {}, "required": [], "additionalProperties": {}},
]


@dataclass(frozen=True, slots=True)
class Argument:
    """The markup of one argument, in the order in which it is written."""

    before_key: str
    after_key: str
    """May hold `{type}`."""
    pad: str
    """Whitespace after the value."""
    stop: str
    """What ends a bare string, and so cannot stand in one."""
    after_stop: str
    """May hold `{key}`."""

    @property
    def key_end(self) -> str:
        """What ends a key."""
        return units(self.after_key.lstrip())[0]


class Layout:
    """A format whose arguments are written one by one, taken apart."""

    def __init__(self, form: ReplyFormat) -> None:
        assert form.argument is not None
        self.separator = form.argument_separator
        self.cdata = form.cdata
        self.quote = form.quote
        self.item_key = form.item_key
        self.value = _argument(form.argument, nested=form.item_key is not None)
        """For a value that is written as a literal."""
        self.string: Argument | None = None
        """For a string, if those are bare."""
        if form.string_argument is not None:
            pattern = fill(form.string_argument, type="string")
            self.string = _argument(pattern, nested=form.item_key is not None)
        self.marks_strings = self.string not in (None, self.value)
        """Whether the markup tells `5` from `"5"`. Otherwise the schema must."""
        befores = {argument.before_key for argument in (self.value, self.string) if argument}
        shared = len(befores) == 1 and not SLOT.search(self.value.before_key)
        self.lead = self.value.before_key if shared else ""
        """What every argument begins with."""
        end = re.sub(r"([\\\[\]^/-])", r"\\\1", self.value.key_end[0])
        self.key_characters = re.compile(rf"[^\n{end}]*")
        tagged_key = rf"[^\s\/{end}]([^\n{end}]{{0,126}}[^\s{end}])?"
        self.free_key = tagged_key if self.lead.strip() else FREE_KEY
        """A key that the schema does not name."""
        padded = self.string is not None and self.string.pad and not self.separator
        self.unclosed = self.string.pad + self.lead if self.string and padded and self.lead else ""
        """What ends a bare string whose closing tag the model has forgotten. May be empty."""


layout_of = functools.lru_cache(maxsize=16)(Layout)


def _argument(pattern: str, *, nested: bool) -> Argument:
    head, _, tail = pattern.partition("{value}")
    before_key, _, after_key = head.partition("{key}")
    closer = tail.lstrip()
    pad = tail.removesuffix(closer)
    stop = closer.partition("{key}")[0]
    if nested:  # An opening tag ends a string too.
        stop = before_key
    elif not pad:  # With a pad the tag has its own line, and a string may hold it within a line.
        stop = stop.rstrip()
    return Argument(before_key, after_key, pad, stop, closer.removeprefix(stop))


def typed(node: Any, root: Node) -> list[Node]:
    """The alternatives of a value, each with one type."""
    found = alternatives(node, root)
    return _EVERY_TYPE if {} in found else found


def unfolded(node: Node) -> list[Node]:
    """A node of objects or arrays, with one alternative in place of each value of its `enum`."""
    return [_only(value) for value in node["enum"]] if "enum" in node else [node]


def _only(value: Any) -> Node:
    if isinstance(value, dict):
        properties = {key: _only(item) for key, item in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}
    if isinstance(value, list):
        items = [_only(item) for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    return {"type": type_of(value), "enum": [value]}


def type_of(value: Any) -> str:
    names = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    return names.get(type(value), "number")


def takes_any_string(choices: list[Node]) -> bool:
    return {"type": "string"} in choices


def literal_starts(choices: list[Node]) -> tuple[str, ...]:
    """The brackets with which a bare value is certain to be a literal, and no string."""
    if takes_any_string(choices):
        return ()
    return tuple(BRACKETS[kind] for kind in BRACKETS if any(c["type"] == kind for c in choices))
