"""How a model lays out its reasoning, its text and its tool calls."""

import re
from dataclasses import dataclass
from typing import Literal

from pydantic import ConfigDict, with_config

ToolSupport = Literal["native", "generic", "unsupported"]
"""Whether the chat template knows tools, llamakv describes them itself, or neither works."""

SLOT = re.compile(r"\{(name|id|index|key|value|type)\}")
TAG = re.compile(r"<[^<>\s{}]+>|\[/?[A-Z_]+\]")
_UNIT = re.compile(rf"{SLOT.pattern}|{TAG.pattern}|[^\W_]+|.", re.DOTALL)


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyFormat:
    """How a model lays out its reasoning, its text and its tool calls.

    The defaults are the generic format, for templates that know no tools.

    A run of calls is an opener, arguments, any number of separators each with more arguments, and
    the closer. Those three may hold the slots `{name}`, `{id}` and `{index}`, and `{type}` for a
    word that is ignored. Where a field has several spellings, any is read and the first is written.
    """

    reasoning: tuple[str, str] | None = None
    """What opens and closes the reasoning."""
    other_reasoning: tuple[tuple[str, str], ...] = ()
    """More such pairs, which are read too. Any closer goes with any opener."""
    text_openers: tuple[str, ...] = ()
    """What may stand before the answer's text."""
    text_closers: tuple[str, ...] = ()
    """What may stand after it."""
    call_openers: tuple[str, ...] = ('<tool_call>\n{"name": "{name}", "arguments": ',)
    """What stands before the first call's arguments."""
    call_separators: tuple[str, ...] = (
        '}\n</tool_call>\n<tool_call>\n{"name": "{name}", "arguments": ',
    )
    """What stands between two calls' arguments. Empty if a reply holds at most one call."""
    call_closer: str = "}\n</tool_call>"
    """What stands after the last call's arguments."""
    argument: str | None = None
    """One argument, with `{key}`, `{value}` and perhaps `{type}`. None for one JSON object."""
    string_argument: str | None = None
    """The same for a string, if strings are written bare."""
    cdata: bool = False
    """Whether a bare string may be wrapped as XML's CDATA."""
    argument_separator: str = ""
    """What stands between two arguments."""
    quote: str | None = None
    """What stands around strings, if that is no quotation mark. Keys may then be bare."""
    item_key: str | None = None
    """The key of an array's items, if objects and arrays are written as arguments in a value."""

    def __post_init__(self) -> None:
        if any("{name}" not in text for text in (*self.call_openers, *self.call_separators)):
            raise ValueError("Each call opener and separator needs the slot {name}. Add it.")
        for text in (self.argument, self.string_argument):
            if text is not None and not re.search(r"\{key\}.*\S.*\{value\}", text, re.DOTALL):
                raise ValueError("An argument needs {key}, a delimiter, then {value}. Add them.")
        if self.string_argument is not None and (
            self.argument is None or not self.string_argument.partition("{value}")[2].strip()
        ):
            raise ValueError("string_argument needs a delimiter after {value}, and `argument` too.")
        if self.item_key is not None and self.string_argument is None:
            raise ValueError("item_key needs string_argument. Add it.")
        if not all(map(str.strip, self._outside_calls())):
            raise ValueError("A delimiter of reasoning or text is blank. Leave it out.")

    def _outside_calls(self) -> list[str]:
        reasoning = (text for pair in reasoning_pairs(self) for text in pair)
        return [*reasoning, *self.text_openers, *self.text_closers]

    def markup(self, *, calls: bool = True) -> str:
        """All of its delimiters, to look for tokens in.

        Args:
            calls: Whether those of calls are included.
        """
        parts = self._outside_calls()
        if calls:
            parts += [*self.call_openers, *self.call_separators, self.call_closer]
            parts += filter(None, (self.argument, self.string_argument, self.quote))
            if self.argument and self.item_key:
                parts.append(self.argument.replace("{key}", self.item_key))
        return "\0".join(parts)


def reasoning_pairs(form: ReplyFormat) -> tuple[tuple[str, str], ...]:
    return (form.reasoning, *form.other_reasoning) if form.reasoning else ()


def units(text: str) -> list[str]:
    """Slots, tags, words and single characters: what a delimiter is never cut inside."""
    return [found[0] for found in _UNIT.finditer(text)]


def fill(pattern: str, **slots: object) -> str:
    return SLOT.sub(lambda slot: str(slots.get(slot[1], slot[0])), pattern)
