"""The grammar of numbers.

llguidance's own ranges are wrong for fractions. Above 0 they refuse `0.50`, so a model that writes
it cannot end the number, and up to 9.99 they refuse `9.9`. So those are written here.
"""

import re
from collections.abc import Iterator
from decimal import Decimal

from llamakv.output.layout import Node

INTEGER = "-?(0|[1-9][0-9]{0,199})"
_FRACTION = r"(\.[0-9]{1,400})?"
NUMBER = (
    f"/{INTEGER}{_FRACTION}([eE](-[0-9]{{1,3}}|[+]?0?[0-9]{{1,2}}))?"
    f"|-?[1-9]{_FRACTION}[eE][+]?([12][0-9][0-9]|30[0-7])/"
)
"""Those that a float can hold."""
_BOUNDS = {
    "minimum": (1, True),
    "exclusiveMinimum": (1, False),
    "maximum": (-1, True),
    "exclusiveMaximum": (-1, False),
}
"""The side of each on which the values lie, and whether it is one of them."""
_MINUS = {1: "", -1: "-"}
_ANY_FRACTION = r"(\.[0-9]+)?"


def is_range(node: Node) -> bool:
    """Whether `in_range` takes it: a bounded number, whose only step is a count of decimals."""
    if node.get("type") != "number" or node.keys().isdisjoint(_BOUNDS):
        return False
    return "multipleOf" not in node or _decimals(node["multipleOf"]) > 0


def in_range(node: Node) -> str:
    """As a lexeme. It has an exponent only where that cannot take it out of the range."""
    bounds = {key: Decimal(repr(node[key])) for key in _BOUNDS if key in node}
    fraction, power = _ANY_FRACTION, ""
    if "multipleOf" in node:
        fraction = rf"(\.[0-9]{{1,{_decimals(node['multipleOf'])}}})?"
    elif not any(bounds.values()):
        power = "([eE][+-]?[0-9]{1,2})?"
    parts = [f"/-?(0|[1-9][0-9]*){fraction}{power}/", rf"~/-0(\.0+)?{power}/"]
    for key, bound in bounds.items():
        side, inclusive = _BOUNDS[key]
        if side * bound > 0 or not (bound or inclusive):
            parts.append(f"/{_MINUS[side]}{_beyond(bound, or_equal=inclusive)}{power}/")
        else:  # Zero is within it, so the numbers that are not are easier to tell.
            parts.append(f"~/{_MINUS[-side]}{_beyond(bound, or_equal=not inclusive)}{power}/")
    return " & ".join(parts)


def _decimals(step: float) -> int:
    """2 for 0.01. It is 0 unless the step is such a power of ten."""
    found = re.fullmatch(r"0\.(0*1)", f"{Decimal(repr(step)):f}")
    return len(found[1]) if found else 0


def _beyond(bound: Decimal, *, or_equal: bool) -> str:
    """A regex for the numbers without a sign that are further from zero."""
    whole, _, fraction = f"{abs(bound):f}".partition(".")
    fraction = fraction.rstrip("0")
    wholes = [f"{start}[0-9]{{{left}}}" for start, left in _higher(whole)]
    wholes.append(f"[1-9][0-9]{{{len(whole)},}}")
    fractions = [start for start, _ in _higher(fraction)] + [f"{fraction}0*[1-9]"]
    ways = [f"({'|'.join(wholes)}){_ANY_FRACTION}", rf"{whole}\.({'|'.join(fractions)})[0-9]*"]
    if or_equal:
        ways.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?")
    return f"({'|'.join(ways)})"


def _higher(digits: str) -> Iterator[tuple[str, int]]:
    """Each way to begin as they do and then pass them, with how many of them are left."""
    for n, digit in enumerate(digits):
        if digit != "9":
            yield f"{digits[:n]}[{int(digit) + 1}-9]", len(digits) - n - 1
