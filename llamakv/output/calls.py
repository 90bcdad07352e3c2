"""Read a run of tool calls."""

import functools
import secrets
import string
from collections.abc import Callable, Sequence
from typing import Any

from llamakv.core.reply_format import ReplyFormat, fill
from llamakv.core.results import ToolCall
from llamakv.core.tools import Tool
from llamakv.output.cursor import Cursor, Reading
from llamakv.output.delimiters import Delimiters, Found
from llamakv.output.values import read_bare, read_literal


def new_call_id() -> str:
    """Mistral's templates take nothing but nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class _Layout:
    """A format's delimiters, compiled."""

    def __init__(self, form: ReplyFormat) -> None:
        self.openers = Delimiters(("call", text) for text in form.call_openers)
        ends = [("call", text) for text in form.call_separators] + [("end", form.call_closer)]
        self.ends = Delimiters(ends)
        self.parts: dict[str, tuple[str, str]] = {}
        """By kind of argument, what comes before its value and after it."""
        for kind, text in (("value", form.argument), ("string", form.string_argument)):
            if text is not None and (kind == "value" or text != form.argument):
                head, _, tail = text.partition("{value}")
                self.parts[kind] = head, tail
        heads = [(kind, head) for kind, (head, _) in self.parts.items()]
        self.first = Delimiters(heads + ends)
        self.following = [(kind, form.argument_separator + head) for kind, head in heads] + ends

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def after(self, kind: str, key: str) -> Delimiters:
        """A closing tag counts only if the call goes on after it, so a value may hold one."""
        tail = fill(self.parts[kind][1], key=key)
        closed = [(following, tail + text) for following, text in self.following]
        # A model may forget the closing tag.
        unclosed = [(f"unclosed {k}", head) for k, (head, _) in self.parts.items() if tail.strip()]
        return Delimiters(closed + unclosed)


_layout = functools.lru_cache(maxsize=16)(_Layout)


class CallReader:
    """A parser for one run of tool calls."""

    def __init__(
        self,
        form: ReplyFormat,
        tools: Sequence[Tool],
        cursor: Cursor,
        emit: Callable[[ToolCall], None],
    ) -> None:
        self.cut = False
        """Set if the text has ended before the model did."""
        self._form = form
        self._layout = _layout(form)
        self._cursor = cursor
        self._emit = emit
        self._tools = {tool.name: tool for tool in tools}
        self._ids: set[str] = set()

    def read(self) -> Reading[bool]:
        """False if what the cursor has kept is no call after all."""
        found = yield from self._cursor.expect(self._layout.openers)
        while found is not None and found.kind == "call":
            if (tool := self._tools.get(found.slots["name"])) is None:
                return False
            own_id = found.slots.get("id")
            if self._form.argument is None:
                arguments = yield from self._json()
                found = None
            else:
                arguments, found = yield from self._listed(tool.parameters)
            if arguments is None:
                return False
            call_id = own_id if own_id and own_id not in self._ids else new_call_id()
            self._emit(ToolCall(call_id, tool.name, arguments, len(self._ids)))
            self._ids.add(call_id)
            self._cursor.kept = []
            if found is None:
                found = yield from self._cursor.expect(self._layout.ends)
            if found is None and self._cursor.ended:  # Whatever it is, it began as markup.
                self._cursor.take(len(self._cursor.text))
                return True
        return found is not None

    def _json(self) -> Reading[dict[str, Any] | None]:
        text = yield from self._cursor.literal(None)
        try:
            value = read_literal(text or "")
            value = read_literal(value) if isinstance(value, str) else value
        except ValueError:
            return None
        return value if isinstance(value, dict) else None

    def _listed(
        self, schema: dict[str, Any]
    ) -> Reading[tuple[dict[str, Any] | None, Found | None]]:
        """Arguments that are written one by one, and the delimiter after the last."""
        arguments: dict[str, Any] = {}
        found = yield from self._cursor.expect(self._layout.first)
        while found is not None and found.kind not in ("call", "end"):
            key = found.slots["key"].strip()
            kind = found.kind.removeprefix("unclosed ")
            if self._form.string_argument is None:
                try:
                    text = yield from self._cursor.literal(self._form.quote)
                    arguments[key] = read_literal(text or "", self._form.quote)
                except ValueError:
                    return None, None
                found = yield from self._cursor.expect(self._layout.after(kind, key))
            else:
                unseen = schema["properties"].keys() - {key, *arguments}
                text, found = yield from self._bare(kind, key, unseen)
                marked = kind == "string" and "string" in self._layout.parts
                own = schema["properties"].get(key)
                arguments[key] = read_bare(text, own, schema, is_string=marked)
        return (arguments if found else None), found

    def _bare(self, kind: str, key: str, unseen: set[str]) -> Reading[tuple[str, Found | None]]:
        cursor, (head, tail) = self._cursor, self._layout.parts[kind]
        parts: list[str] = []
        while found := (yield from cursor.until(self._layout.after(kind, key), parts.append)):
            if not found.kind.startswith("unclosed") or found.slots["key"] in unseen:
                cursor.take(found.end)
                break
            parts.append(cursor.take(found.start + 1))
        text = "".join(parts)
        if found is None and not self.cut:  # The model has ended without one of the closing tags.
            for closer in filter(
                None, (fill(tail, key=key).strip(), self._form.call_closer.strip())
            ):
                if (at := text.rfind(closer)) >= 0:
                    text = text[:at]
                    found = Found("end", closer, 0, 0, {})
                    break
        lead, trail = head[len(head.rstrip()) :], tail[: len(tail) - len(tail.lstrip())]
        text = text.removeprefix(lead).removesuffix(trail)
        wrapped = self._form.cdata and text.startswith("<![CDATA[") and text.endswith("]]>")
        return (text[9:-3] if wrapped else text), found
