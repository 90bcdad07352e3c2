"""The grammar of a string without escapes, which the first of some stops ends.

`&` and `~` say exactly that. But llguidance looks for a way through them at every step, which fails
if a regex counts far. Such a string is a lazy lexeme instead.
"""

import re
from collections.abc import Sequence

from llamakv.core.json_schema.formats import REGEXES
from llamakv.output.lark import ANYTHING, either, text
from llamakv.output.layout import Node

_FAR = 64


def counts_far(node: Node) -> bool:
    """Whether its lexeme must be lazy."""
    regexes = node.get("pattern", "") + REGEXES.get(node.get("format", ""), "")
    counts = sum(map(int, re.findall(r"(?<![xu])\{(?:\d*,)?(\d+),?\}", regexes)))
    return bool(counts + max(node.get("minLength", 0), node.get("maxLength", 0)) > _FAR)


def characters(node: Node) -> str:
    """A string's own text, as part of a lexeme."""
    if "enum" in node:
        return either(text(value) or '""' for value in node["enum"])
    parts = [f"/{node['pattern'][1:-1]}/"] if "pattern" in node else []
    if node.get("format") in REGEXES:
        parts.append(f"/{REGEXES[node['format']]}/")
    if "minLength" in node or "maxLength" in node:
        parts.append(_length(node.get("minLength", 0), node.get("maxLength", "")))
    if parts and counts_far(node):  # The others are checked afterwards.
        return parts[0]
    return f"({' & '.join(parts)})" if parts else ANYTHING


def bare(
    node: Node, end: str, stops: Sequence[str], pad: str = "", never: Sequence[str] = ()
) -> str:
    """The string and its `end`, which is one of `stops`, as part of a lexeme.

    It is none of `never`.
    """
    stop = either(map(text, stops))
    excluded = either([f"{ANYTHING} {stop} /(?s:.+)/", *never])
    if node == {"type": "string"}:  # Whitespace that the model leaves out must not trap it inside.
        return f"({ANYTHING} {text(end)}) & ~{excluded}"
    if not counts_far(node):
        return f"({characters(node)} {text(pad + end)}) & ~{excluded}"
    fewest, most = node.get("minLength", 0), node.get("maxLength", 0)
    if fewest > _FAR or node.get("pattern") or node.get("format") in REGEXES:
        return f"{characters(node)} {text(pad + end)}"
    # Its first characters are held exactly, or a stop among them would count towards its length.
    first = min(most, fewest + max(map(len, stops)) + len(pad))
    short = f"({_length(fewest, first)} {text(pad + end)}) & ~{excluded}"
    start = f"({_length(first, first)} & ~{either([f'{ANYTHING} {stop} {ANYTHING}', *never])})"
    optional_pad = f"{text(pad)}?" if pad else ""
    return f"({short}) | ({start} {_length(0, most - first)} {optional_pad} {text(end)})"


def _length(fewest: int, most: int | str) -> str:
    return f"/(?s:.{{{fewest},{most}}})/"
