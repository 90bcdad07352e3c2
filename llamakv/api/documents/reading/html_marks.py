"""What a page shows through elements and not as text: formulas, list numbers and form values."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from selectolax.lexbor import LexborNode

_LEADS = {
    "mfrac": ("", "/"),
    "msup": ("", "^"),
    "msub": ("", "_"),
    "msubsup": ("", "_", "^"),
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
    opener = _OPENERS.get(node.tag or "", "(" if leads and node.tag not in _ATOMS else "")
    if not is_entering:
        return ")" if opener else ""
    siblings = (other.mem_id for other in parent.iter() if other.is_element_node)
    own = (lead for lead, other in zip(leads, siblings, strict=False) if other == node.mem_id)
    return next(own, "") + opener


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
