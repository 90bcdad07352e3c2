"""Read arguments that are written one by one, and write them as JSON as they come."""

import contextlib
import functools
import json
import re
from collections.abc import Collection
from typing import Any

from llamakv.core.errors import DEEPEST
from llamakv.core.reply_format import ReplyFormat, fill
from llamakv.output.cursor import Cursor, Reading
from llamakv.output.delimiters import Delimiters
from llamakv.output.layout import (
    BRACKETS,
    CDATA,
    Argument,
    Node,
    layout_of,
    literal_starts,
    type_of,
    typed,
    unfolded,
)
from llamakv.output.values import MalformedError, Write, escaped, key, literal, read_literal

_MAY_BE_LITERAL = re.compile(r"\s*([{\[].*|[A-Za-z0-9.+\-]*\s*)", re.DOTALL)
_LONGEST_SCALAR = 1024


class _Markup:
    """A format's delimiters around arguments, compiled."""

    def __init__(self, form: ReplyFormat) -> None:
        layout = layout_of(form)
        kinds = {"string": layout.string, "value": layout.value}
        self.kinds = {kind: argument for kind, argument in kinds.items() if argument}
        if not layout.marks_strings:
            self.kinds.pop("string", None)
        self.before_key = Delimiters((kind, a.before_key) for kind, a in self.kinds.items())
        self.after_key = Delimiters((kind, a.after_key) for kind, a in self.kinds.items())
        self.separator = Delimiters([("separator", layout.separator)])
        following = [layout.separator + layout.lead, *form.call_separators, form.call_closer]
        self.goes_on = Delimiters(("", text) for text in following)
        self.tails = {
            kind: Delimiters([("", a.stop + a.after_stop.partition("{key}")[0])])
            for kind, a in self.kinds.items()
        }


_markup = functools.lru_cache(maxsize=16)(_Markup)


class ArgumentReader:
    """A parser for one call's arguments, which stops before one of `ends`."""

    def __init__(
        self, form: ReplyFormat, root: Node, cursor: Cursor, ends: Delimiters, write: Write
    ) -> None:
        self._form = form
        self._layout = layout_of(form)
        self._markup = _markup(form)
        self._root = root
        self._cursor = cursor
        self._ends = ends
        self._sink = write
        self._written: list[str] = []
        self._depth = 0
        self._inside_lead = False
        """Set when a string has run on over the next argument's lead."""

    def read(self) -> Reading[None]:
        objects = [one for b in self._root.get("anyOf", [self._root]) for one in unfolded(b)]
        self._write("{")
        first = True
        while self._inside_lead or not (yield from self._at_end()):
            if not (first or self._inside_lead):
                blank = not self._layout.separator.strip()
                yield from self._expect(self._markup.separator, blank=blank)
            objects = yield from self._member(objects, first=first)
            first = False
        self._write("}")

    def _write(self, text: str) -> None:
        self._written.append(text)
        self._sink(text)

    def _at_end(self) -> Reading[bool]:
        cursor = self._cursor
        offset = yield from cursor.past_space(0)
        if (yield from cursor.peek(self._ends, offset)):
            return True
        if cursor.ended and cursor.cut:
            raise MalformedError("it is cut off")
        return cursor.ended

    def _expect(self, delimiters: Delimiters, *, blank: bool = False) -> Reading[str]:
        """The kind of the delimiter that must come. A `blank` one is not there to be read."""
        if blank:
            return ""
        if (found := (yield from self._cursor.expect(delimiters))) is None:
            raise MalformedError("a delimiter is missing")
        return found.kind

    def _member(self, objects: list[Node], *, first: bool) -> Reading[list[Node]]:
        """One argument of any of these objects. Returns those that it fits."""
        name, kind = yield from self._head({key for one in objects for key in one["properties"]})
        self._write(f"{'' if first else ', '}{json.dumps(name, ensure_ascii=False)}: ")
        nodes = [_property(one, name) for one in objects]
        start = len(self._written)
        yield from self._value(name, kind, nodes)
        if len(objects) == 1:
            return objects
        value = read_literal("".join(self._written[start:]))
        fitting = [o for o, node in zip(objects, nodes, strict=True) if self._fits(value, node)]
        return fitting or objects

    def _head(self, named: Collection[str]) -> Reading[tuple[str, str]]:
        """All before a value: its key, and the kind of its markup."""
        cursor, markup = self._cursor, self._markup
        blank = self._inside_lead or not self._layout.value.before_key.strip()
        self._inside_lead = False
        opened = yield from self._expect(markup.before_key, blank=blank)
        name = yield from self._key(named)
        kind = yield from self._expect(markup.after_key)
        if len({argument.after_key for argument in markup.kinds.values()}) == 1:
            kind = opened or kind
        after_key = markup.kinds[kind].after_key
        cursor.skip((yield from cursor.one_of([after_key.removeprefix(after_key.rstrip())])) or "")
        return name, kind

    def _key(self, named: Collection[str]) -> Reading[str]:
        """A key that the schema names may hold any character."""
        cursor, end = self._cursor, self._layout.value.key_end
        if self._form.quote is not None:
            yield from cursor.skip_space()
            return (yield from key(cursor, self._form.quote))
        texts = [name + end for name in named]
        while (found := (yield from cursor.one_of(texts))) is None:
            if not (yield from cursor.past_space(0)):
                if not (name := (yield from cursor.run(self._layout.key_characters)).strip()):
                    raise MalformedError("a key is missing")
                return name
            cursor.take(cursor.at + 1)
        cursor.skip(name := found.removesuffix(end))
        return name

    def _value(self, name: str, kind: str, nodes: list[Any]) -> Reading[None]:
        """A value that fits one of the nodes, and the markup after it."""
        cursor, layout, argument = self._cursor, self._layout, self._markup.kinds[kind]
        choices = [one for node in nodes for one in typed(node, self._root)]
        choices = choices or typed({}, self._root)
        if layout.item_key is not None and (yield from self._at_member()):
            yield from self._nested(choices)
        elif kind == "string":
            yield from self._bare(argument, [{"type": "string"}])
        elif (yield from self._at_literal(choices)):
            yield from literal(cursor, self._form.quote, self._write)
        else:
            yield from self._bare(argument, choices)
        if self._inside_lead or (cursor.ended and not cursor.cut and cursor.at == len(cursor.text)):
            return
        yield from self._expect(self._markup.tails[kind], blank=not argument.stop)
        if "{key}" in argument.after_stop:
            yield from self._key([name])
            rest = argument.after_stop.partition("{key}")[2].strip()
            cursor.skip((yield from cursor.one_of([rest])) or "")

    def _at_literal(self, choices: list[Node]) -> Reading[bool]:
        layout = self._layout
        if layout.item_key is not None:
            return False
        if layout.string is None or layout.marks_strings:
            return True
        if all(one["type"] != "string" for one in choices):
            return True
        return bool((yield from self._cursor.one_of(literal_starts(choices))))

    def _bare(self, argument: Argument, choices: list[Node]) -> Reading[None]:
        """A string without quotes. It is held back for as long as it may be another type."""
        held: list[str] | None = []
        others = [one for one in choices if one["type"] != "string"]

        def add(text: str) -> None:
            nonlocal held
            if held is not None:
                held.append(text)
                if others and _MAY_BE_LITERAL.fullmatch("".join(held[:_LONGEST_SCALAR])):
                    return
                text, held = "".join(held), None
                self._write('"')
            self._write(escaped(text))

        if self._layout.cdata and (yield from self._cursor.one_of(CDATA[:1])):
            self._cursor.skip(CDATA[0])
            others = []
            closer = CDATA[1] + argument.pad + argument.stop
            yield from self._cursor.until_one_of([closer], add)
            yield from self._cursor.next(len(CDATA[1]))
        else:
            yield from self._until_stop(argument, add)
        self._write('"' if held is None else self._typed("".join(held), others, choices))

    def _typed(self, text: str, others: list[Node], choices: list[Node]) -> str:
        """Bare text as JSON. It is a string only if it is no other value that is allowed."""
        values: list[Any] = []
        if not text and self._layout.item_key is not None:
            values = ["", [], {}]
        with contextlib.suppress(ValueError):
            if not isinstance(value := read_literal(text), str) and others:
                values = [value]
        for value in values:
            kind = type_of(value)
            typed_alike = (o for o in choices if o["type"].replace("integer", "number") == kind)
            if any(self._fits(value, one) for one in typed_alike):
                return json.dumps(value, ensure_ascii=False)
        return json.dumps(text, ensure_ascii=False)

    def _until_stop(self, argument: Argument, add: Write) -> Reading[None]:
        cursor, layout = self._cursor, self._layout
        stops = [argument.stop, argument.pad + argument.stop]
        closers = [argument.pad + self._form.call_closer] * bool(layout.unclosed)
        ends = [text for text in (*stops, layout.unclosed, *closers) if text]
        while found := (yield from cursor.until_one_of(ends, add)):
            if found == layout.unclosed:
                cursor.skip(found)
                self._inside_lead = True
                return
            offset = yield from cursor.past_space(len(found))
            if found in stops and (yield from self._goes_on(argument, offset)):
                return
            if found in closers and cursor.ended and not cursor.cut:  # It forgot the closing tag.
                cursor.take(len(cursor.text))
                return
            add(cursor.take(cursor.at + 1))
        raise MalformedError("it ends inside a string")

    def _goes_on(self, argument: Argument, offset: int) -> Reading[bool]:
        """Whether the call goes on after a closing tag. If not, the tag is part of the string."""
        if argument.after_stop.strip() or not self._layout.lead.strip():
            return True
        found = yield from self._cursor.peek(self._markup.goes_on, offset)
        return found is not None or self._cursor.ended

    def _at_member(self) -> Reading[bool]:
        """Whether an opening tag comes, inside a value."""
        argument = self._layout.value
        closer = argument.stop + fill(argument.after_stop, key="\0").partition("\0")[0]
        return (yield from self._cursor.one_of([argument.stop, closer])) == argument.stop

    def _nested(self, choices: list[Node]) -> Reading[None]:
        """An object or an array whose members are arguments themselves."""
        self._depth += 1
        if self._depth > DEEPEST:
            raise MalformedError("it is nested too deeply")
        objects, arrays = (
            [one for node in choices if node["type"] == kind for one in unfolded(node)]
            for kind in BRACKETS
        )
        layout, item_key = self._layout, self._layout.item_key or ""
        is_item = yield from self._cursor.one_of([layout.lead + item_key + layout.value.key_end])
        is_array = is_item and arrays and all(item_key not in o["properties"] for o in objects)
        self._write("[" if is_array else "{")
        count = 0
        while (yield from self._at_member()):
            if is_array:
                name, kind = yield from self._head([item_key])
                self._write(", " if count else "")
                yield from self._value(name, kind, [_item(one, count) for one in arrays])
            else:
                objects = yield from self._member(objects, first=not count)
            count += 1
        self._write("]" if is_array else "}")
        self._depth -= 1

    def _fits(self, value: Any, node: Any) -> bool:
        from llamakv.core.json_schema.validation import check  # jsonschema is slow to import.

        try:
            whole = {"allOf": [node], "$defs": self._root.get("$defs", {})}
            check(value, whole, len(json.dumps(value)))
        except ValueError:
            return False
        return True


def _property(node: Node, key: str) -> Any:
    if key in node["properties"]:
        return node["properties"][key]
    for pattern, value in node.get("patternProperties", {}).items():
        from llamakv.core.json_schema import patterns

        if patterns.read(pattern).matches(key):
            return value
    return node["additionalProperties"]


def _item(node: Node, index: int) -> Any:
    listed = node.get("prefixItems", ())
    return listed[index] if index < len(listed) else node["items"]
