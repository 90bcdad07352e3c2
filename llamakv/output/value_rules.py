"""The grammar of values: literals in JSON, in Python's or in Gemma's notation."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from llamakv.core.reply_format import ReplyFormat
from llamakv.output.bare_rules import bare, characters, counts_far
from llamakv.output.lark import Lark, either, text, times
from llamakv.output.layout import FREE_KEY, WORDS, Node, typed, unfolded
from llamakv.output.member_rules import Members, free_keys, named_keys
from llamakv.output.number_rules import INTEGER, NUMBER, in_range, is_range

_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf"""\\(["'\\bfnrt]|x{_HEX}{{2}}|u([0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"""
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})|U000[1-9a-fA-F]{_HEX}{{4}})"
)
_PLAIN = r"""[^"\\\x00-\x1f]"""


class Values:
    """The rules for the literals of one format.

    With `space`, which is what follows a colon, they are laid out as by `Lark.json`, but for a
    line break inside brackets.
    """

    def __init__(self, lark: Lark, form: ReplyFormat, *, space: str | None = None) -> None:
        self._lark = lark
        self._quote = form.quote
        # Templates that write arguments one by one teach their models Python's spellings too.
        self._python = form.argument is not None and form.quote is None
        self._fixed = space is not None
        self._gap = "" if form.quote or self._fixed else lark.gap
        self._comma = '"," " "' if self._fixed else f'"," {self._gap}'
        self._space = space or ("" if form.quote else '" "?')
        self._root: Node = {}
        self._known: dict[tuple[str, str, int], str] = {}
        self._waiting: deque[tuple[str, Callable[[], Iterable[str]]]] = deque()

    def tool(self, root: Node, arguments: Callable[[Node], str]) -> str:
        """A tool's arguments, given the rule for one of the objects that they may be."""
        self._root = root
        objects = (one for branch in root.get("anyOf", [root]) for one in unfolded(branch))
        return self._finished(self._lark.rule(map(arguments, objects)))

    def answer(self, root: Node) -> str:
        """A whole reply's value."""
        self._root = root
        return self._finished(self.literal(root))

    def _finished(self, rule: str) -> str:
        while self._waiting:
            name, choices = self._waiting.popleft()
            self._lark.define(name, choices())
        return rule

    def later(self, kind: str, node: Any, choices: Callable[[list[Node]], Iterable[str]]) -> str:
        """The name of a node's rule. It is written later, as references may be deep or circular."""
        root, source = self._root, json.dumps(node)
        if (key := (kind, source, id(root) * ('"$ref"' in source))) not in self._known:
            self._known[key] = self._lark.new_name()
            self._waiting.append((self._known[key], lambda: choices(typed(node, root))))
        return self._known[key]

    def choices(self, node: Any) -> list[Node]:
        return typed(node, self._root)

    def literal(self, node: Any) -> str:
        return self.later("literal", node, lambda choices: map(self.one, choices))

    def one(self, node: Node) -> str:
        """A literal of one type."""
        match node["type"]:
            case "object":
                return self._lark.rule(map(self._object, unfolded(node)))
            case "array":
                return self._lark.rule(map(self._array, unfolded(node)))
            case "string":
                return self._string(node)
            case "integer" | "number":
                return self._number(node)
        values = [json.dumps(value) for value in node.get("enum", (True, False, None))]
        words = [w for w, own in WORDS[node["type"]].items() if own in values]
        # Gemma's template writes booleans as JSON does, but null as Python does.
        pythonic = self._python or (self._quote and node["type"] == "null")
        return self._lark.lexeme(either(text(w) for w in words if pythonic or w in values))

    def _number(self, node: Node) -> str:
        if "enum" in node:
            whole = [int(value) for value in node["enum"] if value == int(value)]
            floats = (float(value) for value in node["enum"] if value == float(value))
            spelled = whole if node["type"] == "integer" else [*whole, *floats]
            return self._lark.lexeme(either(text(repr(value)) for value in spelled))
        if is_range(node):
            return self._lark.lexeme(in_range(node))
        if len(node) > 1:
            return self._lark.json(node)
        return self._lark.lexeme(f"/{INTEGER}/" if node["type"] == "integer" else NUMBER)

    def _string(self, node: Node) -> str:
        lark = self._lark
        if self._quote:
            value = lark.lexeme(bare(node, self._quote, [self._quote]), lazy=counts_far(node))
            return f"{lark.markup(self._quote)} {value}"
        if "enum" in node:
            return lark.lexeme(either(text(s) for v in node["enum"] for s in self._spellings(v)))
        if not self._python:
            return lark.json(node)
        if "pattern" in node or "format" in node:
            if counts_far(node):
                return lark.json(node)
            single = lark.lexeme(rf""""'" ({characters(node)} & /[^'\\]*/) "'" """)
            return lark.rule([lark.json(node), single])
        count = f"{{{node.get('minLength', 0)},{node.get('maxLength', '')}}}"
        # Python keeps the backslash of an escape that it does not know, which a count would miss.
        unknown = r"|\\[^uUx]" if len(node) == 1 else ""
        quoted = (rf"/{q}([^{q}\\]|{_ESCAPE}{unknown}){count}{q}/" for q in "\"'")
        return lark.lexeme(either(quoted))

    def _spellings(self, value: str) -> list[str]:
        double = json.dumps(value, ensure_ascii=False)
        if not self._quote:
            return [double, repr(value)] if self._python else [double]
        quoted = [double, repr(value)] + [f"{self._quote}{value}{self._quote}"] * (
            self._quote not in value
        )
        plain = [value] if re.fullmatch(FREE_KEY, value) else []
        return plain if value.isidentifier() else plain + quoted

    def key(self, key: str) -> str:
        """An object's key, as part of a lexeme."""
        return either(map(text, self._spellings(key)))

    def free_key(self, keys: str, node: Node) -> str:
        """The same for a set of keys that an object takes without naming them."""
        plain = f"({keys} & /{_PLAIN}*/)"
        spellings = [f'"\\"" {plain} "\\""']
        escapes = any(not re.fullmatch(f"{_PLAIN}*", key) for key in node["properties"])
        if not (escapes or node.get("patternProperties")):  # Or an escape could disguise a key.
            escaped = rf"""/"{_PLAIN}*(\\(["\\bfnrt]|u00(0[0-7bef]|1[0-9a-f])){_PLAIN}*)+"/"""
            spellings.append(escaped)
        if self._python or self._quote:
            spellings.append(f""""'" ({plain} & /[^']*/) "'" """)
        if self._quote:
            quote = text(self._quote)
            spellings += [f"({keys} & /{FREE_KEY}/)", f"{quote} ({plain} & /[^<]*/) {quote}"]
        return either(spellings)

    def _members(self, node: Node) -> Members:
        """Each of an object's members is a key, a colon and a literal."""
        members = Members(self._lark, node, self._comma, ordered=self._fixed)
        for key, value in named_keys(node).items():
            members.add(key, self._member(self.key(key), value))
        for keys, value in free_keys(node):
            members.add(None, self._member(self.free_key(keys, node), value))
        return members

    def _member(self, key: str, value: Any) -> str:
        named = self._lark.lexeme(f'{key} ":"')
        return f"{named} {self._space} {self.literal(value)}"

    def _object(self, node: Node) -> str:
        filled, may_be_empty = self._members(node).rules()
        # A key that is required is forced, together with its brace.
        broken = filled if self._fixed and may_be_empty else ""
        return self._bracketed("{}", filled, broken, may_be_empty)

    def _array(self, node: Node) -> str:
        filled, may_be_empty = self.items(node, self.literal, self._comma)
        spaced = f'"," {self._lark.space}'
        broken = self.items(node, self.literal, spaced)[0] if self._fixed else ""
        return self._bracketed("[]", filled, broken, may_be_empty)

    def _bracketed(self, pair: str, filled: str, broken: str, may_be_empty: bool) -> str:
        """`broken` is what it holds after a line break, which a model may have meant to follow.

        Denied that, it would drop a minus, take a quote for a string's end, or close the bracket.
        """
        lark, (left, right) = self._lark, map(text, pair)
        choices = [f"{left} {right}"] * may_be_empty
        if filled:
            choices.append(f"{left} {self._gap} {filled} {self._gap} {right}")
        if broken:
            choices.append(f"{left} {lark.space} {broken} {lark.gap} {right}")
            choices += [f"{left} {lark.space} {right}"] * may_be_empty
        return lark.rule(choices)

    def items(self, node: Node, item: Callable[[Any], str], separator: str) -> tuple[str, bool]:
        """The rule for one or more of an array's items, if it takes any, and whether none do."""
        fewest, most = node.get("minItems", 0), node.get("maxItems")
        listed = list(node.get("prefixItems", ()))[:most]
        if not listed and node["items"] is not False and most != 0:
            listed = [node["items"]]
        rest = ""
        if node["items"] is not False and listed:
            left = None if most is None else most - len(listed)
            rest = times(f"{separator} {item(node['items'])}", max(0, fewest - len(listed)), left)
        for n in reversed(range(len(listed))):
            here = f"{separator if n else ''} {item(listed[n])} {rest}"
            rest = self._lark.rule([here, ""] if n and n >= fewest else [here])
        return rest, not fewest
