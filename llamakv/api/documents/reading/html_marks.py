"""What a page shows through elements and not as text: formulas, list numbers and form values."""

import re
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from selectolax.lexbor import LexborNode

EXPONENT = re.compile(r"[-+\u2212\u2013]?(\d[\d.,/]*|[knx])|[-\u2212\u2013]")
"""Raised text that gets a caret. The endings of 1st and 1er do not."""
_LEADS = {
    "mfrac": ("", "/"),
    "msup": ("", "^"),
    "msub": ("", "_"),
    "msubsup": ("", "_", "^"),
    "mover": ("", "^"),
    "munder": ("", "_"),
    "munderover": ("", "_", "^"),
    "mroot": ("", " to the root "),
}
"""What goes before each child of these."""
_OPENERS = {"mfrac": "(", "msqrt": "√(", "mtr": "(", "mtd": " ("}
_ATOMS = ("mi", "mn", "mo", "mtext")
_LETTERED = re.compile("alpha|latin|roman")
_TYPED_INPUTS = {"text", "email", "tel", "url", "number", "date", "time", "datetime-local"}


def math_mark(node: "LexborNode", is_entering: bool) -> str:
    """What MathML's layout says at one end of an element. Without it, a half would read as 12."""
    parent = node.parent
    assert parent is not None
    leads = _LEADS.get(parent.tag or "", ())
    if parent.attributes.get("linethickness") in ("0", "0px", "0em"):
        leads = ("", " above ")
    if parent.tag in ("mover", "munder") and node.tag == "mo":  # An accent, such as a mean's bar.
        leads = ()
    opener = _OPENERS.get(node.tag or "", "(" if leads and node.tag not in _ATOMS else "")
    closer = ")" if opener else ""
    if node.tag == "mfenced":
        opener = node.attributes.get("open", "(") or ""
        closer = node.attributes.get("close", ")") or ""
    if not is_entering:
        # Or the logarithm of 8 to the base 2 would have the base 28.
        return closer or (" " if node.tag in _LEADS and _precedes_operand(node) else "")
    if parent.tag == "mfenced" and _element_beside(node, "prev") is not None:
        return (parent.attributes.get("separators", ",") or "").strip()[:1] + opener
    siblings = (other.mem_id for other in parent.iter() if other.is_element_node)
    own = (lead for lead, other in zip(leads, siblings, strict=False) if other == node.mem_id)
    return next(own, "") + opener


def _precedes_operand(node: "LexborNode") -> bool:
    following = _element_beside(node, "next")
    return following is not None and bool(re.match(r"\s*[\w\u2061]", following.text()))


def _element_beside(node: "LexborNode", side: Literal["prev", "next"]) -> "LexborNode | None":
    other: LexborNode | None = getattr(node, side)
    while other is not None and not other.is_element_node:
        other = getattr(other, side)
    return other


def item_marker(item: "LexborNode", numbers: dict[int, int]) -> str:
    """`numbers` has the next one of each list. Lists of letters, and reversed ones, get dashes."""
    parent = item.parent
    assert parent is not None
    given = parent.attributes
    is_lettered = given.get("type", "1") != "1" or _LETTERED.search(
        f"{given.get('class')} {given.get('style')}"
    )
    if parent.tag != "ol" or "reversed" in given or is_lettered:
        return "- "
    stated = item.attributes.get("value"), numbers.get(parent.mem_id), given.get("start")
    number = next((int(n) for n in map(str, stated) if re.fullmatch("[0-9]{1,9}", n)), 1)
    numbers[parent.mem_id] = number + 1
    return f"{number}. "


def entered(field: "LexborNode") -> str:
    """What an `input` was saved with."""
    given = field.attributes
    kind = (given.get("type") or "text").lower()
    if kind in ("checkbox", "radio"):
        return " ☒ " if "checked" in given else " ☐ "
    return f" {value} " if kind in _TYPED_INPUTS and (value := given.get("value")) else ""
