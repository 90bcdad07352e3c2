"""Split a reply into reasoning, text and tool calls, however its pieces are cut."""

import functools
from collections.abc import Sequence
from typing import Literal

from llamakv.core.reply_format import TAG, ReplyFormat, fill, units
from llamakv.core.results import ToolCall
from llamakv.core.tools import Tool
from llamakv.output.calls import CallReader
from llamakv.output.cursor import Cursor, Reading
from llamakv.output.delimiters import Delimiters, Found

Section = Literal["start", "reasoning", "text", "call"]
"""At the `start`, a reply may still become any of the others."""
Fragment = tuple[Literal["reasoning", "text"], str] | ToolCall


class _Watch:
    """What ends each section."""

    def __init__(self, form: ReplyFormat, names: tuple[str, ...], stray: tuple[str, ...]) -> None:
        wrappers = [("open", text) for text in form.text_openers]
        wrappers += [("close", text) for text in form.text_closers]
        triggers = [("call", _trigger(form, text)) for text in form.call_openers] if names else []
        # Bare JSON, or a bare word, is markup only where a reply or a part of it begins.
        tagged = [(kind, text) for kind, text in wrappers + triggers if text.lstrip()[0] in "<>[]"]
        noise = [("stray", text) for text in stray]
        opener, closer = form.reasoning or (None, None)
        blocks = [("reasoning", opener), ("stray", closer)] if opener and closer else []
        self.start = Delimiters([*blocks, *wrappers, *triggers, *noise], names)
        # Text may mention <think>, but it has no reason to hold a control token.
        reopened = [block for block in blocks if block[1].strip().startswith(stray)]
        self.text = Delimiters([*reopened, *tagged, *noise], names)
        self.noise = Delimiters(noise)
        self.opener = Delimiters(blocks[:1])
        ends = [("answer", closer)] if closer else []
        if names and form.string_argument is not None:  # Qwen3.5 may call without closing first.
            ends.append(("call", form.call_openers[0]))
        self.reasoning = Delimiters([*ends, *noise], names)


_watch = functools.lru_cache(maxsize=64)(_Watch)


def _trigger(form: ReplyFormat, opener: str) -> str:
    """The shortest start of a call's opener that can be nothing else."""
    others = ["".join(text.split()) for text in form.markup(calls=False).split("\0")]
    start, marked = "", False
    for unit in units(opener.lstrip()):
        marked = marked or "{name}" in start or bool(TAG.fullmatch(unit))
        start += unit
        squeezed = "".join(start.split())
        if marked and not unit.isspace() and not any(o.startswith(squeezed) for o in others):
            break
    return start


class Parser:
    """A streaming parser of one reply into reasoning, text and calls.

    `stray` are markers to leave out wherever they stand. `verbatim` text has no markup.
    """

    def __init__(
        self,
        form: ReplyFormat,
        tools: Sequence[Tool] = (),
        section: Section = "start",
        *,
        stray: tuple[str, ...] = (),
        verbatim: bool = False,
    ) -> None:
        self.section = section
        self._watch = _watch(form, tuple(tool.name for tool in tools), stray)
        self._verbatim = verbatim
        self._cursor = Cursor()
        self._parts: list[Fragment] = []
        self._has_text = False
        self._calls = CallReader(form, tools, self._cursor, self._parts.append)
        self._reading = self._read()

    def push(self, text: str) -> list[Fragment]:
        self._cursor.add(text)
        next(self._reading, None)
        parts = self._parts[:]
        self._parts.clear()
        return parts

    def finish(self, *, cut: bool) -> list[Fragment]:
        """A call that was `cut` off is left out. One that is merely malformed becomes text."""
        cursor = self._cursor
        if cut and self.section != "call" and len(cursor.text) - cursor.at > 2:
            cursor.at = len(cursor.text)  # It was held back as the start of a delimiter.
        cursor.ended = True
        self._calls.cut = cut
        return self.push("")

    def would_begin(self, text: str) -> tuple[str, str] | None:
        """What this text would begin: `reasoning`, a `call` or the `answer`, and with what text."""
        whole = self._cursor.text[self._cursor.at :] + text
        found = None
        if self.section == "start":
            whole = whole.lstrip()
            found = self._watch.start.match(whole, 0, ended=False)[0]
        if self.section == "reasoning":
            found = self._watch.reasoning.find(whole, 0, ended=False)[1]
        elif self.section != "call" and not (found and found.kind in ("reasoning", "call")):
            at = found.end if found else 0
            while (found := self._watch.text.find(whole, at, ended=False)[1]) and (
                found.kind not in ("call", "reasoning")
            ):
                at = found.end
        if found is None or found.kind not in ("reasoning", "call", "answer"):
            return None
        lead = fill(found.pattern.strip(), **found.slots) if found.kind == "call" else ""
        return found.kind, lead + whole[found.end :]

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
        yield from self._cursor.expect(self._watch.opener)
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
        if not whole and self._calls.cut:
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
