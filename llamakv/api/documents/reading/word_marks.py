"""What Word stores as elements and not as text: equations, symbols and old form fields."""

import re
from collections.abc import Callable
from typing import Any

Element = Any
"""An lxml element."""

W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
MATH = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"
_LEADS = {"num": "", "den": "/", "sup": "^", "sub": "_"}
OFF = ("0", "false", "off")
_SYMBOLS = {
    "Symbol": {
        **dict(enumerate("αβχδεφγηιϕκλμνοπθρστυϖωξψζ", ord("a"))),
        **dict(enumerate("ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ", ord("A"))),
        **{ord(same): same for same in " !#%&()*+,-./0123456789:;<=>?[]_{|}"},
        **{0xA2: "'", 0xA5: "∞", 0xB7: "•", 0xD7: "·", 0xA3: "≤", 0xB3: "≥", 0xB9: "≠"},
        **{0xAE: "→", 0xB0: "°", 0xB1: "±", 0xB4: "\u00d7", 0xB8: "÷", 0xBB: "≈"},
    },
    "Wingdings": {0x20: " ", 0xA8: "☐", 0xE0: "→", 0xFB: "✗", 0xFC: "✓", 0xFD: "☒", 0xFE: "☑"},
}
"""These fonts have codes of their own. Only the usual ones are listed."""
_CODED = re.compile("[ -}\uf020-\uf0ff]")


def symbol(element: Element) -> str:
    """U+FFFD if it is not known, since 5 μg must not become 5 g."""
    code = element.get(f"{W}char", "")[-2:]
    known = _SYMBOLS.get(element.get(f"{W}font"), {})
    return known.get(int(code, 16) if re.fullmatch("[0-9A-Fa-f]{2}", code) else 0, "\ufffd")


def in_font(text: str, font: str) -> str:
    """What a run's text shows. In Symbol, an m is a μ, and so is U+F06D."""
    if (known := _SYMBOLS.get(font)) is None:
        return text
    return _CODED.sub(
        lambda found: known.get(ord(found[0]) & 0xFF, found[0] if found[0] < "~" else "\ufffd"),
        text,
    )


def form_field(data: Element) -> str:
    """A check box, or what a drop-down list is set to. A text field's value is ordinary text."""
    if (box := data.find(f"{W}checkBox")) is not None:
        state = _setting(box, f"{W}checked", f"{W}default")
        return "☐" if state in (None, *OFF) else "☒"
    entries = [str(entry.get(f"{W}val", "")) for entry in data.iter(f"{W}listEntry")]
    chosen = _setting(data, f"{W}ddList/{W}result", f"{W}ddList/{W}default") or "0"
    return next((entry for n, entry in enumerate(entries) if str(n) == chosen), "")


def equation_part(part: Element, text_of: Callable[[Element], str]) -> str:
    """As it would be typed on one line. `text_of` gives what an element holds."""
    name = part.tag.removeprefix(MATH)
    if name == "d":
        items = filter(None, map(text_of, part.iterchildren(f"{MATH}e")))
        inside = _property(part, "sepChr", "|").join(items)
        return inside and _property(part, "begChr", "(") + inside + _property(part, "endChr", ")")
    if not (text := text_of(part)):  # As when a tracked change has deleted it.
        return ""
    match name, part.getparent().tag.removeprefix(MATH):
        case "den", _ if _property(part.getparent(), "type", "bar") == "noBar":
            return f" above {text}"
        case _ if name in _LEADS:
            return _LEADS[name] + _grouped(text)
        case "f", _:
            return f"({text})"
        case "nary", _:
            return _property(part, "chr", "∫") + text
        case "deg" | "mr", _:
            return f"[{text.strip()}]"
        case "e", "rad":
            return "√" + _grouped(text)
        case "e", "nary" | "mr" | "eqArr" | "func":
            return " " + text
        case "lim", limit:
            return ("_" if limit == "limLow" else "^") + _grouped(text)
        case "acc", _:
            return _grouped(text) + _property(part, "chr", "\u0302")
        case "bar", _:
            return _grouped(text) + "\u0305"
        case "oMath", "oMathPara":
            return text + "\n"
        case "sSub" | "sSup" | "sSubSup" | "rad", _ if _precedes_digit(part):
            return text + " "
    return text


def _grouped(text: str) -> str:
    return text if re.fullmatch(r"[0-9.]+|\w", text) else f"({text})"


def _precedes_digit(part: Element) -> bool:
    following = part.getnext()
    return following is not None and str(following.findtext(f".//{MATH}t"))[:1].isdigit()


def _property(part: Element, name: str, default: str) -> str:
    found = part.find(f"{part.tag}Pr/{MATH}{name}")
    return default if found is None else str(found.get(f"{MATH}val", ""))


def _setting(parent: Element, *paths: str) -> str | None:
    """The value of the first of these that is there. It is empty if that states none."""
    found = (element for path in paths for element in parent.iterfind(path))
    return next((str(element.get(f"{W}val", "")) for element in found), None)
