"""The keywords of the normal form's strings and numbers. None stands for no value."""

import math
from collections.abc import Callable
from typing import Any

from llamakv.core.json_schema import formats, patterns

_LARGEST, _SMALLEST = 2**53, 1e-15
"""llguidance reads bounds as doubles, and writes them out digit by digit."""
_LONGEST = 1 << 20

Loosen = Callable[[str], None]
"""Is told each keyword that is left out."""


def string_keywords(parts: list[dict[str, Any]], loosen: Loosen) -> dict[str, Any] | None:
    keywords = _tightest(parts, lower=("minLength",), upper=("maxLength",))
    if keywords.get("minLength", 0) > keywords.get("maxLength", math.inf):
        return None
    for key in [key for key, length in keywords.items() if length > _LONGEST]:
        loosen(key)
        del keywords[key]
    for source in dict.fromkeys(part["pattern"] for part in parts if "pattern" in part):
        pattern = patterns.read(source)
        if "pattern" in keywords or not pattern.exact:
            loosen(f"a part of the pattern {source!r:.60}")
        keywords.setdefault("pattern", pattern.whole)
    for name in dict.fromkeys(part["format"] for part in parts if "format" in part):
        if name in formats.AS_PATTERNS and "pattern" not in keywords:
            keywords["pattern"] = patterns.read(f"^{formats.REGEXES[name]}$").whole
        elif name in formats.BUILT_IN:
            keywords.setdefault("format", name)
    return keywords


def number_keywords(
    parts: list[dict[str, Any]], kind: str, loosen: Loosen
) -> dict[str, Any] | None:
    lower, upper = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
    keywords = _tightest(parts, lower, upper)
    for low in keywords.keys() & lower:
        for high in keywords.keys() & upper:
            if _empty(low, keywords[low], high, keywords[high], kind):
                return None
    for step in dict.fromkeys(part["multipleOf"] for part in parts if "multipleOf" in part):
        if keywords.setdefault("multipleOf", step) != step:
            loosen("multipleOf")
    for key, value in list(keywords.items()):
        if value and not _SMALLEST <= abs(value) <= _LARGEST:
            loosen(key)
            del keywords[key]
    return keywords


def _tightest(
    parts: list[dict[str, Any]], lower: tuple[str, ...], upper: tuple[str, ...]
) -> dict[str, Any]:
    keywords = {}
    for key in (*lower, *upper):
        if values := [part[key] for part in parts if key in part]:
            keywords[key] = max(values) if key in lower else min(values)
    return keywords


def _empty(low: str, least: float, high: str, most: float, kind: str) -> bool:
    if kind == "number":
        return least > most or (least == most and (low, high) != ("minimum", "maximum"))
    first = math.ceil(least) if low == "minimum" else math.floor(least) + 1
    last = math.floor(most) if high == "maximum" else math.ceil(most) - 1
    return first > last
