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
_MANTISSA = f"[1-9]{_ANY_FRACTION}"
_WHOLE = "(0|[1-9][0-9]*)"
_EXPONENT = "[eE][+-]?([0-2]?[0-9]{1,2}|30[0-7])"


def is_range(node: Node) -> bool:
    """Whether `in_range` takes it: a bounded number, whose only step is a count of decimals."""
    if node.get("type") != "number" or node.keys().isdisjoint(_BOUNDS):
        return False
    return "multipleOf" not in node or _decimals(node["multipleOf"]) > 0


def in_range(node: Node) -> str:
    """As a lexeme."""
    bounds = {key: Decimal(repr(node[key])) for key in _BOUNDS if key in node}
    if "multipleOf" in node:
        spelling = rf"{_WHOLE}(\.[0-9]{{1,{_decimals(node['multipleOf'])}}})?"
    elif any(bounds.values()):  # Other mantissas would be hard to compare with a bound.
        spelling = f"({_WHOLE}{_ANY_FRACTION}|{_MANTISSA}{_EXPONENT})"
    else:
        spelling = f"{_WHOLE}{_ANY_FRACTION}({_EXPONENT})?"
    # A model that wants any negative number must not be left with -0.
    sign = "" if node.get("minimum") == 0 else "-?"
    sides = (_within(bound, *_BOUNDS[key]) for key, bound in bounds.items())
    return " & ".join([f"/{sign}{spelling}/", *sides])


def _within(bound: Decimal, side: int, inclusive: bool) -> str:
    """The numbers on one side of a bound, whose mantissa is there too.

    Without that, a model that wants 8.5 for a number up to 1 could begin it, and never end.
    """
    if side * bound > 0 or not (bound or inclusive):
        return " & ".join(f"/{_MINUS[side]}{r}/" for r in _beyond(abs(bound), inclusive))
    # Zero is among them, so the others are easier to tell.
    return " & ".join(f"~/{_MINUS[-side]}{r}/" for r in _beyond(abs(bound), not inclusive))


def _decimals(step: float) -> int:
    """2 for 0.01. It is 0 unless the step is such a power of ten."""
    found = re.fullmatch(r"0\.(0*1)", f"{Decimal(repr(step)):f}")
    return len(found[1]) if found else 0


def _beyond(bound: Decimal, or_equal: bool) -> Iterator[str]:
    """Regexes for the numbers without a sign that are above it: by mantissa, and by value."""
    plain = _plainly_beyond(bound, or_equal=or_equal)
    yield f"{plain}([eE].*)?"
    if not bound:
        return
    power = bound.adjusted()
    mantissa = _plainly_beyond(bound.scaleb(-power), or_equal=or_equal)
    if power < 0:
        same = f"-0*{-power}"
        higher = f"[+]?[0-9]+|-0*({'|'.join(map(str, range(-power)))})"
    else:
        same = f"[+]?0*{power}" if power else "[+-]?0+"
        higher = f"[+]?0*{_wholes_above(str(power))}"
    yield f"({plain}|{mantissa}[eE]{same}|{_MANTISSA}[eE]({higher}))"


def _plainly_beyond(bound: Decimal, *, or_equal: bool) -> str:
    whole, _, fraction = f"{bound:f}".partition(".")
    fraction = fraction.rstrip("0")
    fractions = [start for start, _ in _higher(fraction)] + [f"{fraction}0*[1-9]"]
    ways = [f"{_wholes_above(whole)}{_ANY_FRACTION}", rf"{whole}\.({'|'.join(fractions)})[0-9]*"]
    if or_equal:
        ways.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?")
    return f"({'|'.join(ways)})"


def _wholes_above(digits: str) -> str:
    as_long = [f"{start}[0-9]{{{left}}}" for start, left in _higher(digits)]
    return f"({'|'.join([*as_long, f'[1-9][0-9]{{{len(digits)},}}'])})"


def _higher(digits: str) -> Iterator[tuple[str, int]]:
    """Each way to begin as they do and then pass them, with how many of them are left."""
    for n, digit in enumerate(digits):
        if digit != "9":
            yield f"{digits[:n]}[{int(digit) + 1}-9]", len(digits) - n - 1
