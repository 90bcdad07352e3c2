"""Read a pattern's characters and classes, and write them so that every regex engine agrees."""

import itertools
import re

Ranges = list[tuple[int, int]]
_LAST = 0x10FFFF
_CLASSES: dict[str, Ranges] = {
    "d": [(0x30, 0x39)],
    "w": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "s": [
        (0x09, 0x0D), (0x20, 0x20), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A),
        (0x2028, 0x2029), (0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000), (0xFEFF, 0xFEFF),
    ],
}  # fmt: skip
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "b": 8, "0": 0}
_HEX = "[0-9a-fA-F]"
CHARACTER = (
    rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|\\[ux]\{{{_HEX}{{1,6}}\}}"
    rf"|\\x{_HEX}{{2}}|\\u{_HEX}{{4}}|\\U{_HEX}{{8}}|\\c[A-Za-z]|\\[pP](?:\{{[\w=]+\}}|[A-Z])"
    r"|\\.|[^\\]"
)
"""One character, escaped or not, or an escape that stands for a class."""
_POSIX = r"\[:\^?[a-z]+:\]"
# In Python's dialect a class may begin with a literal `]`. In JavaScript's, `[^]` is a whole class.
# The group is atomic, since Python before 3.11.5 matches a possessive one wrongly.
CLASS = rf"\[\^?+(?:\](?=[^\[\]]*+\]))?(?>(?:{_POSIX}|\\.|[^\]\\])*)\]"
ANY = "(?s:.)"


def one(source: str) -> str:
    """A `CHARACTER`, outside a class."""
    read = _read(source)
    if isinstance(read, int) and not 0xD800 <= read <= 0xDFFF:
        return _written(read)
    return any_of(f"[{source}]")


def any_of(source: str) -> str:
    """A `CLASS`. Raises ValueError if it has no character."""
    negated = source.startswith("[^")
    parts = re.findall(f"{_POSIX}|{CHARACTER}", source[1 + negated : -1], re.DOTALL)
    if negated and not parts:
        return ANY
    ranges: Ranges = []
    named = ""
    parts.reverse()
    while parts:
        read = _read(parts.pop())
        if isinstance(read, str):
            named += read
        elif isinstance(read, list):
            ranges += read
        elif len(parts) > 1 and parts[-1] == "-" and isinstance(last := _read(parts[-2]), int):
            if last < read:
                raise ValueError("a range runs backwards")
            ranges.append((read, last))
            del parts[-2:]
        else:
            ranges.append((read, read))
    inside = named + "".join(_range(low, high) for low, high in ranges)
    if not inside:
        raise ValueError("a class has no character")
    return f"[{'^' * negated}{inside}]"


def _read(source: str) -> int | Ranges | str:
    """A code point, the ranges of a class, or the source of a class that has a name."""
    if len(source) == 1:
        return ord(source)
    letter, rest = source[1], source[2:]
    if letter == ":" and rest:
        return source
    if letter in "pP" and rest:
        return f"\\{letter}{{{rest.strip('{}')}}}"
    if letter in "dws":
        return _CLASSES[letter]
    if letter in "DWS":
        edges = [(-1, -1), *_CLASSES[letter.lower()], (_LAST + 1, _LAST + 1)]
        return [(a[1] + 1, b[0] - 1) for a, b in itertools.pairwise(edges)]
    if letter == "c" and rest:
        return ord(rest) % 32
    if "\\u" in rest:
        return ord(bytes.fromhex(source.replace("\\u", "")).decode("utf-16-be"))
    if rest:
        return min(int(rest.strip("{}"), 16), _LAST)
    return _CONTROLS.get(letter, ord(letter))


def _range(low: int, high: int) -> str:
    """Without surrogates, which are not characters to Rust."""
    low = 0xE000 if 0xD800 <= low <= 0xDFFF else low
    high = 0xD7FF if 0xD800 <= high <= 0xDFFF else high
    if low > high:
        return ""
    return _written(low) if low == high else f"{_written(low)}-{_written(high)}"


def _written(code: int) -> str:
    if code < 128 and chr(code).isalnum():
        return chr(code)
    if code < 0x100:
        return f"\\x{code:02x}"
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"
