"""Find delimiters in text that arrives in pieces."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from llamakv.core.reply_format import SLOT, TAG, units
from llamakv.core.tools import NAME

_GAP = r"\s{0,16}+"
_SLOTS = {
    "name": f"{NAME}+",
    "id": r"[\w.:\-]{1,64}+",
    "index": r"\d{1,4}+",
    "key": r"""[^<>"'=:,(){}\[\]/\s][^<>"=:,(){}\[\]\n]{0,127}""",
    "type": r"\w{1,16}+",
}


@dataclass(frozen=True, slots=True)
class Found:
    """A delimiter that was matched."""

    kind: str
    pattern: str
    start: int
    end: int
    slots: dict[str, str]


class Delimiters:
    """Patterns by kind. Their outer whitespace is ignored, and their inner whitespace may vary.

    `names` limits what `{name}` matches.
    """

    def __init__(self, patterns: Iterable[tuple[str, str]], names: Collection[str] = ()) -> None:
        self._patterns: list[tuple[str, str, re.Pattern[str]]] = []
        starts, firsts = ["(?!)"], ["(?!)"]
        for kind, pattern in patterns:
            whole, start = _atoms(pattern.strip(), names)
            self._patterns.append((kind, pattern, re.compile("".join(whole))))
            starts.append("".join(start[:-1]) + r"\Z")
            firsts.append(start[0] if start else "")
        self._start = re.compile("|".join(starts))
        self._first = re.compile("|".join(firsts).replace(r"|\Z", ""))

    def find(self, text: str, at: int, *, ended: bool) -> tuple[int, Found | None]:
        """Up to where the text certainly holds none, and the one that is certain to follow."""
        while (first := self._first.search(text, at)) and first.start() < len(text):
            at = first.start()
            found, undecided = self.match(text, at, ended=ended)
            if found or undecided:
                return at, found
            at += 1
        return len(text), None

    def match(self, text: str, at: int, *, ended: bool) -> tuple[Found | None, bool]:
        """The longest one right here. Or True, if more text could change that."""
        if not ended and self._start.match(text, at):
            return None, True
        best = None
        for kind, pattern, whole in self._patterns:
            if (match := whole.match(text, at)) and (best is None or match.end() > best.end):
                best = Found(kind, pattern, at, match.end(), match.groupdict())
        return best, False


def _atoms(pattern: str, names: Collection[str]) -> tuple[list[str], list[str]]:
    """Parts of a regex for the whole pattern, and of one in which the text may end anywhere."""
    whole: list[str] = []
    start: list[str] = []
    named: set[str] = set()
    before = ""
    for unit in units(pattern):
        loose = before in ("{", "[", ",", ":") or unit in ("}", "]", ",", ":")
        gap = unit.isspace() or (before and (loose or TAG.fullmatch(before) or TAG.fullmatch(unit)))
        if gap and whole[-1] != _GAP:
            whole.append(_GAP)
            start.append(_GAP)
        if slot := SLOT.fullmatch(unit):
            body = partial = _SLOTS[slot[1]]
            if slot[1] == "name" and names:
                longest_first = sorted(names, key=len, reverse=True)
                body = "|".join(map(re.escape, longest_first))
                partial = "|".join("".join(map(_or_end, map(re.escape, n))) for n in longest_first)
            whole.append(f"(?:{body})" if slot[1] in named else f"(?P<{slot[1]}>{body})")
            start.append(_or_end(partial))
            named.add(slot[1])
        elif not unit.isspace():
            whole += map(re.escape, unit)
            start += map(_or_end, map(re.escape, unit))
        before = unit
    if SLOT.fullmatch(before):  # Only the next character says that it is over.
        whole.append(r"(?![\w.\-])")
        start.append("")
    return whole, start


def _or_end(atom: str) -> str:
    return rf"(?:{atom}|\Z)"
