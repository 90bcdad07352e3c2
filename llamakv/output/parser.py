"""Split a reply into reasoning, text and tool calls, however its pieces are cut."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from llamakv.core.events import ToolCallDelta
from llamakv.core.reply_format import ReplyFormat, fill
from llamakv.core.results import ToolCall
from llamakv.core.tools import Tool
from llamakv.output.calls import CallReader
from llamakv.output.cursor import Cursor, Reading
from llamakv.output.delimiters import Found
from llamakv.output.watch import watch_for

Section = Literal["start", "reasoning", "text", "call"]
"""At the `start`, a reply may still become any of the others."""
Fragment = tuple[Literal["reasoning", "text"], str] | ToolCall | ToolCallDelta


class Parser:
    """A streaming parser of one reply into reasoning, text and calls.

    `stray` are markers to leave out wherever they stand. `verbatim` text has no markup. An
    `eager` parser takes a call's opening tag for a call, whatever follows it.
    """

    def __init__(
        self,
        form: ReplyFormat,
        tools: Sequence[Tool] = (),
        section: Section = "start",
        *,
        stray: tuple[str, ...] = (),
        verbatim: bool = False,
        eager: bool = False,
    ) -> None:
        self.section = section
        self._watch = watch_for(form, tuple(tool.name for tool in tools), stray, eager)
        self._verbatim = verbatim
        self._cursor = Cursor()
        self._parts: list[Fragment] = []
        self._has_text = False
        self._calls = CallReader(form, tools, self._cursor, self._parts.append)
        self._reading = self._read()

    def push(self, text: str) -> list[Fragment]:
        self._cursor.add(text)
        next(self._reading, None)
        parts: list[Fragment] = []
        for part in self._parts:
            last = parts[-1] if parts else None
            if isinstance(part, ToolCallDelta) and isinstance(last, ToolCallDelta):
                parts[-1] = replace(last, arguments=last.arguments + part.arguments)
            else:
                parts.append(part)
        self._parts.clear()
        return parts

    def finish(self, *, cut: bool) -> list[Fragment]:
        """A call that was `cut` off is left out. One that is merely malformed becomes text."""
        cursor = self._cursor
        if cut and self.section != "call" and len(cursor.text) - cursor.at > 2:
            cursor.at = len(cursor.text)  # It was held back as the start of a delimiter.
        cursor.ended = True
        cursor.cut = cut
        return self.push("")

    @property
    def triggers(self) -> str | None:
        """See `ReplyStream.triggers`."""
        if self.section in ("start", "call") or self._cursor.at < len(self._cursor.text):
            return None
        watched = self._watch.text if self.section == "text" else self._watch.reasoning
        return watched.first_characters

    def would_begin(self, text: str) -> tuple[str, list[str]] | None:
        """What this text would begin: `reasoning`, a `call` or the `answer`, and with what text.

        A call's is given as it was written, and with the format's own whitespace.
        """
        whole, at = self._cursor.text + text, self._cursor.at
        found = None
        if self.section == "start":
            at = len(whole) - len(whole[at:].lstrip())
            found = self._watch.start.match(whole, at, ended=False)[0]
        if self.section == "reasoning":
            found = self._watch.reasoning.find(whole, at, ended=False)[1]
        elif self.section != "call" and not (found and found.kind in ("reasoning", "call")):
            at = found.end if found else at
            while (found := self._watch.text.find(whole, at, ended=False)[1]) and (
                found.kind not in ("call", "reasoning")
            ):
                at = found.end
        if found is None or found.kind not in ("reasoning", "call", "answer"):
            return None
        rest = whole[found.end :]
        if found.kind != "call":
            return found.kind, [rest]
        return found.kind, [whole[found.start :], fill(found.pattern.strip(), **found.slots) + rest]

    def _read(self) -> Reading[None]:
        while (yield from self._cursor.has()):
            if self.section == "start":
                yield from self._start()
            elif self.section == "reasoning":
                yield from self._reasoning()
            elif self.section == "call":
                yield from self._call()
            elif self._verbatim:
                self._say(self._cursor.take(len(self._cursor.text)))
            elif found := (yield from self._cursor.until(self._watch.text, self._say)):
                self._enter(found)

    def _start(self) -> Reading[None]:
        space = yield from self._cursor.skip_space()
        if found := (yield from self._cursor.peek(self._watch.start)):
            self._enter(found)
        else:
            self.section = "text"
            self._say(space)

    def _enter(self, found: Found) -> None:
        if found.kind == "call":
            self.section = "call"
            return
        self._cursor.take(found.end)
        if found.kind in ("open", "reasoning") and self._has_text and not self._verbatim:
            self._say("\n\n")
            self._has_text = False
        following: dict[str, Section] = {"reasoning": "reasoning", "open": "text", "close": "start"}
        self.section = following.get(found.kind, self.section)

    def _reasoning(self) -> Reading[None]:
        def think(text: str) -> None:
            self._parts.append(("reasoning", text))

        # A model may open the block again, where its template has done so.
        offset = yield from self._cursor.past_space(0)
        if found := (yield from self._cursor.peek(self._watch.opener, offset)):
            self._cursor.take(found.end)
        while found := (yield from self._cursor.until(self._watch.reasoning, think)):
            if found.kind == "call":
                self.section = "call"
                return
            self._cursor.take(found.end)
            if found.kind == "answer":
                self.section = "start"
                return

    def _call(self) -> Reading[None]:
        cursor = self._cursor
        cursor.kept = []
        whole = yield from self._calls.read()
        kept = "".join(cursor.kept)
        cursor.kept = None
        self.section = "start" if whole else "text"
        if not whole and cursor.cut:
            cursor.take(len(cursor.text))
        elif not whole:
            shown = Cursor()
            shown.text = kept or cursor.take(cursor.at + 1)
            shown.ended = True
            while found := (yield from shown.until(self._watch.noise, self._say)):
                shown.take(found.end)

    def _say(self, text: str) -> None:
        if text:
            self._has_text = self._has_text or not text.isspace()
            self._parts.append(("text", text))
