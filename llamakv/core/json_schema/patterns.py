"""A schema's `pattern`, in JavaScript's dialect or Python's, for a grammar and for validation."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import SchemaError, SchemaValidator, core_schema

from llamakv.core.json_schema import characters

_LONGEST, _DEEPEST = 8192, 40
_MOST_UNROLLED = 100_000
"""`regex` writes each repeat out as often as its minimum."""
_SECONDS = 1.0
"""For one match by backtracking."""
_ANYTHING = f"{characters.ANY}*"
_TOKEN = re.compile(
    r"(?P<lookaround>\(\?<?[=!])"
    r"|(?P<group>\((?:\?(?:P?<\w+>|[isu]*:|>))?)"
    r"|(?P<bar>\|)|(?P<close>\))"
    r"|(?P<start>\^|\\A)|(?P<end>\$|\\[zZ])|(?P<boundary>\\[bB])"
    r"|(?P<backreference>\\[1-9][0-9]?|\\k<\w+>)"
    r"|(?P<times>[*+?]|\{(?:[0-9]+,?[0-9]*|,[0-9]+)\})[?+]?"
    rf"|(?P<set>{characters.CLASS})|(?P<unclosed>\[)|(?P<character>{characters.CHARACTER})",
    re.DOTALL,
)
_LITERAL = re.compile(r"\w|\\[xuU][0-9a-f]+")
_Kind = Literal["text", "group", "lookaround", "start", "end", "boundary", "backreference"]


@dataclass(slots=True)
class _Part:
    kind: _Kind
    text: str = ""
    """The characters that it matches, or what opens it."""
    options: list[list["_Part"]] = field(default_factory=list)
    times: str = ""


class Pattern:
    """One pattern. Raises ValueError if it cannot be read."""

    def __init__(self, source: str) -> None:
        if len(source) > _LONGEST:
            raise ValueError(f"it has over {_LONGEST:,} characters")
        flags = ""
        if found := re.fullmatch(r"/(?P<body>\^.*\$)/(?P<flags>[gisu]*)", source) or re.fullmatch(
            r"\(\?(?P<flags>[isu]+)\)(?P<body>.*)", source, re.DOTALL
        ):
            source, flags = found["body"], found["flags"]
        opener = "(?i:" if "i" in flags else "(?:"
        self._root = _Part("group", opener, _options(_tokens(source), 0, "s" in flags))
        self.exact = True
        """False if `whole` matches more, because it leaves out what is not regular."""
        self.whole = f"^{self._regular(self._root, first=True, last=True)}$"
        """For the whole string, with no anchor inside, in Rust's dialect."""

    def matches(self, text: str) -> bool:
        """Raises ValueError if that takes too long to find out."""
        try:
            return self._matcher(text)
        except TimeoutError:
            raise ValueError("a pattern takes too long to check") from None

    def apart_from(self, other: "Pattern") -> bool:
        """Whether the two begin with different letters, so that no text can match both."""
        return any(a != b for a, b in zip(self._opening(), other._opening(), strict=False))

    def _opening(self) -> Iterator[str]:
        """The characters with which every match begins."""
        (row, *others), cased = self._root.options, self._root.text == "(?:"
        if cased and not others and row and row[0].kind == "start":
            for part in row[1:]:
                if part.kind != "text" or part.times or not _LITERAL.fullmatch(part.text):
                    return
                yield part.text

    @functools.cached_property
    def _matcher(self) -> Callable[[str], bool]:
        """Python's `re` can take years on a bad pattern, and holds the GIL meanwhile."""
        if self.exact:
            with contextlib.suppress(SchemaError):
                return SchemaValidator(core_schema.str_schema(pattern=self.whole)).isinstance_python
        import regex

        if _unrolled(self._root) <= _MOST_UNROLLED:
            with contextlib.suppress(regex.error, OverflowError):
                search = regex.compile(_backtracking(self._root)).search
                return lambda text: bool(search(text, timeout=_SECONDS, concurrent=True))
        return lambda text: True

    def _regular(self, part: _Part, *, first: bool = False, last: bool = False) -> str:
        """`first` and `last`: nothing comes before or after it, so any text may, if no anchor."""
        if part.kind == "text":
            return part.text + part.times
        if part.kind != "group":
            self.exact = False
            return _ANYTHING if part.kind == "backreference" else ""
        options = "|".join(self._row(option, first, last) for option in part.options)
        return f"{'(?i:' if part.text == '(?i:' else '(?:'}{options}){part.times}"

    def _row(self, parts: list[_Part], first: bool, last: bool) -> str:
        if any(part.kind == "lookaround" for part in parts):  # One may stand before an anchor.
            self.exact = False
            parts = [part for part in parts if part.kind != "lookaround"]
        while first and parts and parts[0].kind == "start":
            first, parts = False, parts[1:]
        while last and parts and parts[-1].kind == "end":
            last, parts = False, parts[:-1]
        texts = []
        for n, part in enumerate(parts):
            opens, closes = first and n == 0, last and n == len(parts) - 1
            if part.kind == "group" and not part.times:
                texts.append(self._regular(part, first=opens, last=closes))
            else:
                texts.append(_ANYTHING * opens + self._regular(part) + _ANYTHING * closes)
        return "".join(texts) if parts else _ANYTHING * (first or last)


read = functools.lru_cache(maxsize=256)(Pattern)


def _tokens(source: str) -> Iterator[tuple[str, str]]:
    for found in _TOKEN.finditer(source):
        kind = str(found.lastgroup)
        yield kind, found[kind]


def _options(tokens: Iterator[tuple[str, str]], depth: int, dot_all: bool) -> list[list[_Part]]:
    """The alternatives of a group, up to its end."""
    if depth > _DEEPEST:
        raise ValueError(f"its groups are nested over {_DEEPEST} deep")
    options: list[list[_Part]] = [[]]
    for kind, text in tokens:
        row = options[-1]
        match kind:
            case "close" if depth:
                return options
            case "bar":
                options.append([])
            case "times" if row and not row[-1].times:
                row[-1].times = text.replace("{,", "{0,")
            case "group" | "lookaround":
                flags = text if text.endswith(":") else ""
                opener = ("(?i:" if "i" in flags else "(?:") if flags else text
                row.append(
                    _Part(kind, opener, _options(tokens, depth + 1, dot_all or "s" in flags))
                )
            case "start" | "end" | "boundary" | "backreference":
                row.append(_Part(kind, text))
            case "set":
                row.append(_Part("text", characters.any_of(text)))
            case "character" if text == ".":
                row.append(_Part("text", characters.ANY if dot_all else r"[^\n\r]"))
            case "character":
                row.append(_Part("text", characters.one(text)))
            case _:
                raise ValueError(f"{text!r} is out of place")
    if depth:
        raise ValueError("a group is not closed")
    return options


def _backtracking(part: _Part) -> str:
    """In the dialect of the `regex` package."""
    if part.options:
        options = "|".join("".join(map(_backtracking, option)) for option in part.options)
        return f"{part.text}{options}){part.times}"
    anchors = {"start": r"\A", "end": r"\Z", "boundary": f"(?a:{part.text})"}
    return anchors.get(part.kind, part.text.replace(r"\k<", r"\g<")) + part.times


def _unrolled(part: _Part) -> int:
    fewest = re.match(r"\{([0-9]+)", part.times)
    size = 1 + sum(_unrolled(inner) for option in part.options for inner in option)
    return size * (int(fewest[1]) + 1 if fewest else 1)
