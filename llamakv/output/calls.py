"""Read a run of tool calls."""

import functools
import re
import secrets
import string
from collections.abc import Callable, Sequence

from llamakv.core.events import ToolCallDelta
from llamakv.core.reply_format import ReplyFormat
from llamakv.core.results import ToolCall
from llamakv.core.tools import NAME, Tool
from llamakv.output.arguments import ArgumentReader
from llamakv.output.cursor import Cursor, Reading
from llamakv.output.delimiters import Delimiters, Found
from llamakv.output.values import MalformedError, Write, literal, loads


def new_call_id() -> str:
    """Mistral's templates take nothing but nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@functools.lru_cache(maxsize=16)
def _delimiters(form: ReplyFormat, names: tuple[str, ...]) -> tuple[Delimiters, Delimiters]:
    """What stands before the first call's arguments, and what after any call's."""
    ends = [("call", text) for text in form.call_separators] + [("end", form.call_closer)]
    openers = [("call", text) for text in form.call_openers]
    return Delimiters(openers, names), Delimiters(ends, names)


class CallReader:
    """A parser for one run of tool calls."""

    def __init__(
        self,
        form: ReplyFormat,
        tools: Sequence[Tool],
        cursor: Cursor,
        emit: Callable[[ToolCall | ToolCallDelta], None],
    ) -> None:
        self._form = form
        # A name with ':' or '/' could run on into the markup, so then each name is looked for.
        plain = all(re.fullmatch(NAME, tool.name) for tool in tools)
        names = () if plain else tuple(tool.name for tool in tools)
        self._openers, self._ends = _delimiters(form, names)
        self._cursor = cursor
        self._emit = emit
        self._tools = {tool.name: tool for tool in tools}
        self._ids: set[str] = set()

    def read(self) -> Reading[bool]:
        """False if what the cursor has kept is no call after all."""
        cursor = self._cursor
        found = yield from cursor.expect(self._openers)
        while found is not None and found.kind == "call":
            if (tool := self._tools.get(found.slots["name"])) is None:
                return False
            try:
                yield from self._call(tool, found)
            except MalformedError:
                return False
            cursor.kept = []
            found = yield from cursor.expect(self._ends)
            if found is None and cursor.ended:  # Whatever it is, it began as markup.
                cursor.take(len(cursor.text))
                return True
        return found is not None

    def _call(self, tool: Tool, opener: Found) -> Reading[None]:
        """The call's arguments are what its deltas spell, so the two cannot differ."""
        own_id = opener.slots.get("id")
        call_id = own_id if own_id and own_id not in self._ids else new_call_id()
        index = len(self._ids)
        self._ids.add(call_id)
        parts: list[str] = []

        def write(text: str) -> None:
            parts.append(text)
            self._emit(ToolCallDelta(call_id, tool.name, text, index))

        write("")
        if self._form.argument is None:
            yield from self._object(write)
        else:
            reader = ArgumentReader(self._form, tool.parameters, self._cursor, self._ends, write)
            yield from reader.read()
        if not isinstance(arguments := loads("".join(parts)), dict):
            raise MalformedError("its arguments are no object")
        self._emit(ToolCall(call_id, tool.name, arguments, index))

    def _object(self, write: Write) -> Reading[None]:
        """Arguments in JSON, which may stand inside a string."""
        yield from self._cursor.skip_space()
        if (yield from self._cursor.one_of('"')):
            parts: list[str] = []
            yield from literal(self._cursor, None, parts.append)
            write(loads("".join(parts)))
        else:
            yield from literal(self._cursor, None, write)
