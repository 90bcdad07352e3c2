"""What one rendering of a template may spend. It is counted, so a busy machine refuses nothing."""

import re
import string
from collections.abc import Iterator, Mapping, MappingView, Sequence, Sized
from typing import Any

from jinja2.utils import Namespace

_OPERATIONS, _OPERATIONS_PER_CHARACTER = 100_000, 4
_OPERATIONS_PER_PAIR, _MOST_PAIRED = 4, 4096
"""Gemma's and Cohere's templates go through all the messages for each one."""
_ROOM = 4 << 20
_ROOM_PER_CHARACTER = 64
_VALUE = 32
"""What any value counts as, in characters."""
_COPIED, _SCANNED = 1024, 16
"""The characters that take about as long as one iteration of a loop."""

_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round"}
_REPEATING = {"expandtabs", "indent", "wordwrap", "tojson", "strip", "lstrip", "rstrip", "trim"}


class Exhausted(Exception):
    """A template has spent its budget."""


class RenderBudget:
    """What one rendering may still spend.

    `operations` stand for time and `room` for characters in memory. Both grow with the input.
    """

    __slots__ = ("operations", "room")

    def __init__(self, variables: Mapping[str, Any]) -> None:
        size = sum(_sizes(dict(variables)))
        pairs = min(len(variables.get("messages", ())), _MOST_PAIRED) ** 2
        self.operations = (
            _OPERATIONS + _OPERATIONS_PER_CHARACTER * size + _OPERATIONS_PER_PAIR * pairs
        )
        self.room = _ROOM + _ROOM_PER_CHARACTER * size

    def spend(self, operations: int, room: int = 0) -> None:
        self.operations -= operations
        self.room -= room
        if self.operations < 0:
            raise Exhausted("takes far more steps")
        if self.room < 0:
            raise Exhausted("makes far more text")

    def afford(self, room: int) -> None:
        """Before making something of this size."""
        if room > self.room:
            raise Exhausted("makes far more text")

    def copy(self, value: Any) -> int:
        """Pay the time to copy a value but not what it holds, and return that size."""
        size = len(value) if isinstance(value, str) else 0
        if isinstance(value, list | tuple | dict | set):
            size = _VALUE * len(value)
        elif isinstance(value, int) and value.bit_length() > 1024:
            raise Exhausted("makes far larger numbers")
        if size >= _COPIED:
            self.spend(size // _COPIED)
        return size

    def read(self, value: Any) -> int:
        """Pay the time to go through a value, and return its size when written out.

        A short list can hold one long text many times, or itself.
        """
        if isinstance(value, str):
            self.spend(len(value) // _SCANNED)
            return len(value)
        total = 0
        for size in _sizes(value):
            self.spend(size // _SCANNED // 2)
            self.afford(total := total + size)
        return total

    def call(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Pay for a filter's or a method's input, and refuse one that would multiply it."""
        size = self.read(subject)
        sizes = [self.read(given) for given in arguments]
        widths = [abs(n) if isinstance(n, int) else len(str(n)) for n in arguments] or [0]
        if name in _PADDING:
            self.spend(max(widths))
        elif name in _REPEATING:
            self.afford(size * max(widths) // 8)
        elif name == "join" and isinstance(subject, Sized):
            self.afford(
                len(subject) * max((len(a) for a in arguments if isinstance(a, Sized)), default=0)
            )
        elif name == "replace":
            self.afford(min(map(str(subject).count, map(str, arguments[:1]))) * max(sizes))
        elif name == "sum" and arguments:
            self.spend(size * size // _VALUE // _VALUE // _COPIED)
        elif name in ("format", "format_map", "strftime", "strftime_now"):
            form = str(arguments[0] if name.startswith("strftime") else subject)
            fields = re.findall(r"%(?:\(.*?\))?([^a-zA-Z%]*)", form)
            if name == "format_map":
                fields = [field[2] or "" for field in string.Formatter().parse(form)]
            text = " ".join(fields)
            text += str(arguments) if "*" in text or "{" in text else ""
            width = max(map(int, re.findall(r"\d+", text)), default=0)
            self.afford(len(fields) * (width + max(sizes, default=0)))


def _sizes(value: Any) -> Iterator[int]:
    """Of the value and of each one inside it."""
    waiting = [value]
    while waiting:
        size = _VALUE
        value = waiting.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict):
            waiting += value
            waiting += value.values()
        elif isinstance(value, list | tuple | set | range | MappingView):
            waiting += value  # type: ignore[arg-type]
        elif isinstance(value, Namespace):
            waiting.append(value._Namespace__attrs)
        yield size
