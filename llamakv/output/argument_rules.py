"""The grammar of a call's arguments, in formats that write them one by one."""

from collections.abc import Iterator
from typing import Any

from llamakv.core.reply_format import fill
from llamakv.output.bare_rules import bare, counts_far
from llamakv.output.lark import ANYTHING, Lark, either, text
from llamakv.output.layout import (
    BRACKETS,
    CDATA,
    WORDS,
    Argument,
    Layout,
    Node,
    literal_starts,
    takes_any_string,
    unfolded,
)
from llamakv.output.member_rules import Members, free_keys, named_keys
from llamakv.output.number_rules import NUMBER
from llamakv.output.value_rules import Values


class Arguments:
    """The rules for the arguments of one format."""

    def __init__(self, lark: Lark, layout: Layout, values: Values) -> None:
        self._lark = lark
        self._layout = layout
        self._values = values

    def listed(self, node: Node) -> str:
        """All of an object's members, as arguments."""
        filled, may_be_empty = self._members(node, self._lark.markup(self._layout.lead)).rules()
        return self._lark.rule([filled] * bool(filled) + [""] * may_be_empty)

    def _members(self, node: Node, lead: str) -> Members:
        layout = self._layout
        members = Members(self._lark, node, self._lark.markup(layout.separator), lead)
        for key, value in named_keys(node).items():
            spelled = self._values.key(key) if layout.quote else text(key)
            members.add(key, self._member(spelled, key, value), self._unclosed(key, value))
        for keys, value in free_keys(node):
            spelled = f"({keys} & /{layout.free_key}/)"
            if layout.quote:
                spelled = self._values.free_key(keys, node)
            elif layout.item_key is not None:
                spelled = f"({spelled} & ~{text(layout.item_key)})"
            members.add(None, self._member(spelled, None, value))
        return members

    def _member(self, spelled: str, key: str | None, node: Any) -> str:
        """An argument after its lead. `spelled` is its key, or the keys that it may have."""
        choices = []
        for argument, kind, value in self._forms(node):
            before, found, after = argument.after_stop.partition("{key}")
            again = found and (f"/{self._layout.free_key}/" if key is None else text(key))
            tail = f"{self._lark.markup(before)} {again} {self._lark.markup(after)}"
            choices.append(f"{self._head(argument, spelled, kind)} {value} {tail}")
        return self._lark.rule(choices)

    def _head(self, argument: Argument, spelled: str, kind: str) -> str:
        before = fill(argument.before_key.removeprefix(self._layout.lead), type=kind)
        after = fill(argument.after_key, type=kind)
        markup = self._lark.markup(after.rstrip(), whole=True)
        space = after.removeprefix(after.rstrip())
        return self._lark.lexeme(f"{text(before)} {spelled} {markup} {text(space)}")

    def _forms(self, node: Any) -> Iterator[tuple[Argument, str, str]]:
        """The ways to write a value: its markup, its `{type}`, and its rule with the stop."""
        layout, values = self._layout, self._values
        if layout.string is not None and not layout.marks_strings:
            yield layout.value, "", values.later("unmarked", node, self._unmarked)
            return
        for one in values.choices(node):
            if one["type"] == "string" and layout.string is not None:
                yield layout.string, "string", self._string(one, [])
            else:
                yield layout.value, one["type"].replace("integer", "number"), self._literal(one)

    def _unmarked(self, choices: list[Node]) -> Iterator[str]:
        """A value of which only its text and the schema say whether it is a string."""
        nested = self._layout.item_key is not None
        for one in choices:
            if one["type"] == "string":
                yield self._string(one, choices)
            elif nested and one["type"] in BRACKETS:
                yield from map(self._nested, unfolded(one))
            elif not takes_any_string(choices):  # Or its text is allowed already, as a string.
                yield self._literal(one)

    def _literal(self, node: Node) -> str:
        argument = self._layout.value
        end = argument.pad + argument.stop
        if self._layout.string is None:
            return f"{self._values.one(node)} {self._lark.markup(end)}"
        return f"{self._values.one(node)} {text(end)}"

    def _string(self, node: Node, choices: list[Node]) -> str:
        argument = self._layout.string
        assert argument is not None
        stops = [stop for stop in (argument.stop, self._layout.unclosed) if stop]
        never = self._literals(node, choices)
        wrapped = []
        if self._layout.cdata:
            opener, closer = text(CDATA[0]), CDATA[1] + argument.pad + argument.stop
            never.append(f"{opener} {ANYTHING}")
            wrapped.append(f"{opener} ({bare(node, closer, [closer])})")
        plain = bare(node, argument.stop, stops, argument.pad, never)
        return self._lark.lexeme(either([f"({plain})", *wrapped]), lazy=counts_far(node))

    def _literals(self, node: Node, choices: list[Node]) -> list[str]:
        """The strings that begin as a literal which is allowed too, and would hide it."""
        if takes_any_string(choices):
            return []
        argument, kinds = self._layout.value, {one["type"] for one in choices}
        brackets = () if self._layout.item_key else literal_starts(choices)
        found = [f"{text(bracket)} {ANYTHING}" for bracket in brackets]
        scalars = [text(word) for kind in WORDS if kind in kinds for word in WORDS[kind]]
        scalars += [NUMBER] if kinds & {"integer", "number"} else []
        if scalars and "enum" not in node:
            end = text((argument.pad + argument.stop)[0])
            found.append(f"{either(scalars)} {end} {ANYTHING}")
        return found

    def _unclosed(self, key: str, node: Any) -> str:
        """A free string that the next argument's opening tag ends."""
        layout = self._layout
        if not (layout.unclosed and layout.string and not layout.marks_strings):
            return ""
        if not takes_any_string(self._values.choices(node)):
            return ""
        value = bare({"type": "string"}, layout.unclosed, [layout.string.stop, layout.unclosed])
        return f"{self._head(layout.string, text(key), 'string')} {self._lark.lexeme(value)}"

    def _nested(self, node: Node) -> str:
        """An object or an array whose members are arguments themselves."""
        lead, item_key = text(self._layout.lead), self._layout.item_key or ""

        def item(value: Any) -> str:
            return f"{lead} {self._member(text(item_key), item_key, value)}"

        if node["type"] == "object":
            filled, may_be_empty = self._members(node, lead).rules()
        else:
            filled, may_be_empty = self._values.items(node, item, "")
        return f"{self._lark.rule([filled] * bool(filled) + [''] * may_be_empty)} {lead}"
