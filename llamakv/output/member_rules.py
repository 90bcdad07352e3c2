"""The grammar of an object's members: each once, with all that are required."""

from typing import Any

from llamakv.output.lark import ANYTHING, Lark, either, text, times
from llamakv.output.layout import Node

_TRACKED = 52
"""A rule's parameter has 64 bits. So many say which keys were written, and the others count."""
_COUNT = f"[{_TRACKED}:64]"


def named_keys(node: Node) -> dict[str, Any]:
    return {key: value for key, value in node["properties"].items() if value is not False}


def free_keys(node: Node) -> list[tuple[str, Any]]:
    """Each set of keys that an object takes without naming them, as part of a lexeme."""
    named = [text(key) or '""' for key in node["properties"]]
    patterns = {f"/{p[1:-1]}/": value for p, value in node.get("patternProperties", {}).items()}
    sets = [(pattern, named, value) for pattern, value in patterns.items()]
    sets.append((ANYTHING, [*named, *patterns], node["additionalProperties"]))
    return [
        (f"({keys} & ~{either(others)})" if others else keys, value)
        for keys, others, value in sets
        if value is not False
    ]


class Members:
    """The members of one object. Each stands after `lead`, and `separator` between two."""

    def __init__(
        self, lark: Lark, node: Node, separator: str, lead: str = "", *, ordered: bool = False
    ) -> None:
        self._lark = lark
        self._ordered = ordered
        self._node = node
        self._separator = separator
        self._lead = lead
        self._named: dict[str, str] = {}
        self._unclosed: dict[str, str] = {}
        self._free: list[str] = []

    def add(self, key: str | None, member: str, unclosed: str = "") -> None:
        """`unclosed` is the member in a form that runs on to the end of the next one's lead."""
        if key is None:
            self._free.append(member)
            return
        self._named[key] = member
        if unclosed:
            self._unclosed[key] = unclosed

    def rules(self) -> tuple[str, bool]:
        """The rule for one or more members, if it takes any, and whether none will do."""
        node, named = self._node, self._named
        fewest = max(0, node.get("minProperties", 0) - len(named))
        most = node["maxProperties"] - len(named) if "maxProperties" in node else None
        free = self._lark.rule(self._free) if self._free and most != 0 else ""
        may_be_empty = not (node["required"] or fewest)
        rule = self._in_any_order if named and not self._ordered else self._in_order
        return rule(free, fewest, most), may_be_empty

    def _in_order(self, free: str, fewest: int, most: int | None) -> str:
        """From the last key back: a rule for what starts there, and one for what follows."""
        first = rest = ""
        if free:
            following = f"{self._separator} {self._lead} {free}"
            more = times(following, max(0, fewest - 1), None if most is None else most - 1)
            first, rest = f"{self._lead} {free} {more}", times(following, fewest, most)
        required = set(self._node["required"])
        for key, member in reversed(self._named.items()):
            here, optional = f"{self._lead} {member} {rest}", key not in required
            first = self._lark.rule([here, first] if optional and first else [here])
            rest = self._lark.rule([f"{self._separator} {here}", *[rest] * optional])
        return first

    def _in_any_order(self, free: str, fewest: int, most: int | None) -> str:
        """Keys beyond the tracked ones come in order if they are required, or else may repeat."""
        required = set(self._node["required"])
        keys = sorted(self._named, key=lambda key: key not in required)
        tracked, others = keys[:_TRACKED], keys[_TRACKED:]
        queued = [self._named[key] for key in others if key in required]
        optional = [self._named[key] for key in others if key not in required]
        counted = bool(free and (fewest or most is not None))
        if counted and queued:
            raise ValueError("it counts the keys of an object that requires very many")
        member, after = self._lark.new_name(), self._lark.new_name()
        choices = [
            f"{self._named[key]} {after}::set_bit({n}) %if bit_clear({n})"
            for n, key in enumerate(tracked)
        ]
        choices += [
            f"{self._unclosed[key]} {member}::set_bit({n}) "
            f"%if and(bit_clear({n}), bit_count_lt([0:{_TRACKED}], {len(tracked) - 1}))"
            for n, key in enumerate(tracked)
            if key in self._unclosed and len(tracked) > 1
        ]
        choices += [
            f"{rule} {after}::incr({_COUNT}) %if eq({_COUNT}, {n})" for n, rule in enumerate(queued)
        ]
        choices += [f"{rule} {after}::_" for rule in optional]
        goes_on = f"not(is_ones([0:{len(tracked)}]))"
        if queued:
            goes_on = f"or({goes_on}, lt({_COUNT}, {len(queued)}))"
        if free and most is not None:
            choices.append(f"{free} {after}::incr({_COUNT}) %if lt({_COUNT}, {most})")
            goes_on = f"or({goes_on}, lt({_COUNT}, {most}))"
        elif free:
            choices.append(f"{free} {after}::{f'incr({_COUNT})' if counted else '_'}")
        if optional or (free and most is None):
            goes_on = "true"
        complete = f"ge({_COUNT}, {fewest + len(queued)})"
        if required:
            complete = f"and({complete}, is_ones([0:{min(len(required), _TRACKED)}]))"
        self._lark.define(f"{member}::_", choices)
        following = f"{self._separator} {self._lead} {member}::_ %if {goes_on}"
        self._lark.define(f"{after}::_", [f'"" %if {complete}', following])
        return f"{self._lead} {member}::0"
