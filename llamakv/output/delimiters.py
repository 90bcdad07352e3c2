"""Find delimiters in text that arrives in pieces."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from llamakv.core.reply_format import SLOT, TAG, units
from llamakv.core.tools import ANY_NAME, NAME

_GAP = r"\s{0,64}+"
_SLOTS = {
    "name": f"{NAME}+",
    "id": r"[\w.:\-]{1,64}+",
    "index": r"\d{1,4}+",
    "type": f"{ANY_NAME}+",
}


@dataclass(frozen=True, slots=True)
class Found:
    """A delimiter that was matched."""

    kind: str
    pattern: str
    start: int
    end: int
    slots: dict[str, str]


@dataclass(frozen=True, slots=True)
class Context:
    """A pattern that counts only between certain characters."""

    pattern: str
    behind: str = ""
    """A regex that looks behind it."""
    ahead: tuple[str, ...] = ()
    """Regexes for what must follow it. The last is for one character, and the others optional."""


class Delimiters:
    """Patterns by kind. Their outer whitespace is ignored, and their inner whitespace may vary.

    `names` limits what `{name}` matches.
    """

    def __init__(
        self, patterns: Iterable[tuple[str, str | Context]], names: Collection[str] = ()
    ) -> None:
        self._patterns: list[tuple[str, str, re.Pattern[str]]] = []
        starts, firsts = ["(?!)"], ["(?!)"]
        heads: list[str] = []
        for kind, given in patterns:
            context = Context(given) if isinstance(given, str) else given
            whole, start = _atoms(context.pattern.strip(), names)
            if context.ahead:
                whole.append(f"(?={''.join(context.ahead)})")
                start += context.ahead
            regex = re.compile(context.behind + "".join(whole))
            self._patterns.append((kind, context.pattern, regex))
            starts.append(context.behind + "".join(start[:-1]) + r"\Z")
            firsts.append(start[0] if start else "")
            heads.append(next(iter(units(context.pattern.strip())), ""))
        is_known = all(head and not SLOT.fullmatch(head) for head in heads)
        self.first_characters = "".join(head[0] for head in heads) if is_known else None
        """Each begins with one of these. None if that cannot be said."""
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
    before = ""
    parts = units(pattern)
    for n, unit in enumerate(parts):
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
            repeated = unit in parts[n + 1 :]  # The last one counts.
            whole.append(f"(?:{body})" if repeated else f"(?P<{slot[1]}>{body})")
            start.append(_or_end(partial))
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
