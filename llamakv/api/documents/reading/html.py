"""The text of a web page, without its markup, scripts and menus."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from llamakv.api.documents.extra import needed_for
from llamakv.api.documents.reading.html_marks import EXPONENT, entered, item_marker, math_mark
from llamakv.api.documents.reading.outcome import Reading
from llamakv.core.decoding import decode_text
from llamakv.core.errors import InvalidRequestError

if TYPE_CHECKING:
    from selectolax.lexbor import LexborNode

_NOT_CONTENT = {"script", "style", "noscript", "template", "svg", "iframe", "nav", "rp", "rt"}
_NOT_CONTENT |= {"annotation", "annotation-xml", "datalist"}
_BLOCKS = {"p", "div", "section", "article", "main", "header", "footer", "aside", "blockquote"}
_BLOCKS |= {"ul", "ol", "dl", "table", "figure", "form", "fieldset", "details", "address", "hr"}
_LINES = {"tr", "dt", "dd", "caption", "figcaption", "summary", "legend", "option"}
_HEADING = re.compile("h[1-6]")
_SPACES = re.compile(r"[ \t\n\r\f]+")
_EMPTY_ROW = re.compile(r"^\|( \|)*(\n|$)", re.MULTILINE)
_XML = re.compile(rb"<\?xml |xmlns=.http://www.w3.org/1999/xhtml")
# An HTML parser would take the rest of the page for the content of such an element.
_SELF_CLOSED = re.compile(rb"<(script|style|title|textarea|iframe)(\s[^<>]*)?/>")
_DECLARES_ENCODING = re.compile(rb"<meta[^>]+charset\s*=\s*[\"']?(?!utf)\w", re.IGNORECASE)


def read_html(data: bytes) -> Reading:
    with needed_for("HTML"):
        from selectolax.lexbor import LexborHTMLParser

    if _XML.search(data[:1024]):
        data = _SELF_CLOSED.sub(b"", data)
    doubts: list[str] = []
    # Editors save as UTF-8 and leave an old declaration, so that counts only for other bytes.
    declares = _DECLARES_ENCODING.search(data[:1024])
    try:
        markup: str | bytes = decode_text(data, "", doubts.append)
    except InvalidRequestError:
        if not declares:
            raise
        markup = data
    if declares and doubts:
        markup, doubts = data, []
    page = LexborHTMLParser(markup, encoding=True)
    text = "" if page.body is None else _text_of(page.body)
    if not text:
        return Reading(fault="the page has no text. If scripts write it, print it to PDF")
    if (node := page.css_first("head > title")) is not None:
        title = _SPACES.sub(" ", node.text()).strip()
        if title not in text[: len(title) + 200]:
            text = f"{title}\n\n{text}"
    return Reading(text, warning=next(iter(doubts), None))


class _Writer:
    """Text in which white space collapses, as it does in a browser."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._newlines = 0
        self._space = False
        self._marker = ""
        self._is_cell_empty = False

    def write(self, text: str, *, verbatim: bool = False) -> None:
        if not verbatim:
            text = _SPACES.sub(" ", text.replace("\xa0", " ").replace("\xad", ""))
            self._space |= text.startswith(" ")
        if words := text.strip("\n" if verbatim else " "):
            gap = "\n" * self._newlines or " " * self._space
            self.pieces += [gap * bool(self.pieces), self._marker, words]
            self._newlines = 0
            self._marker = ""
            self._is_cell_empty = False
            self._space = text.endswith(" ")

    def part(self, newlines: int, marker: str = "") -> None:
        """End the line, unless a cell or a list item still waits for its first text."""
        if not self._is_cell_empty and (marker or not self._marker):
            self._newlines = max(self._newlines, newlines)
        self._marker = marker or self._marker

    def end(self, newlines: int) -> None:
        self._newlines = max(self._newlines, newlines)
        self._marker = ""
        self._is_cell_empty = False

    def next_cell(self, row_start: int) -> None:
        if len(self.pieces) > row_start:
            self._newlines = 0
        self.write(" | ")
        self._is_cell_empty = True


@dataclass(slots=True)
class _Table:
    """Where a table's next cell goes, so that merged cells shift no column."""

    row_start: int = 0
    """How many pieces had been written when the row began."""
    row: int = 0
    written: int = 0
    """The column that the writer is in."""
    free_from: dict[int, int] = field(default_factory=dict)
    """For each column, the first row that no cell covers."""

    def begin_row(self, writer: _Writer) -> None:
        writer.end(1)
        self.row_start = len(writer.pieces)
        self.row += 1
        self.written = 0

    def begin_cell(self, writer: _Writer, cell: "LexborNode") -> None:
        while self.free_from.get(self.written, 0) > self.row:
            self.written += 1
            writer.next_cell(self.row_start)
        rows, columns = (_span(cell, name) for name in ("rowspan", "colspan"))
        for column in range(self.written, self.written + columns):
            self.free_from[column] = self.row + rows


def _span(cell: "LexborNode", name: str) -> int:
    value = cell.attributes.get(name) or ""
    return int(value) if re.fullmatch("[1-9][0-9]?", value) else 1


def _text_of(body: "LexborNode") -> str:
    writer = _Writer()
    tables: list[_Table] = []
    numbers: dict[int, int] = {}
    for node, is_entering in _walk(body):
        tag = node.tag or ""
        if node.is_text_node:
            writer.write(node.text_content or "")
        elif tag.startswith("m") and (mark := math_mark(node, is_entering)):
            writer.write(mark)
        elif tag in ("s", "del", "strike"):
            writer.write("~~")
        elif tag == "br":
            writer.part(1)
        elif not is_entering:
            if tag == "table" and tables:
                tables.pop()
            if tag in _LINES or tag == "li":
                writer.end(1)
            elif tag in _BLOCKS or tag == "pre" or _HEADING.fullmatch(tag):
                writer.end(1 if tables else 2)
        elif tag == "pre":
            writer.part(2)
            for line_break in node.css("br"):
                line_break.replace_with("\n")
            writer.write(node.text(), verbatim=True)
        elif tag == "table":
            writer.part(2)
            tables.append(_Table())
        elif tag == "tr" and tables:
            tables[-1].begin_row(writer)
        elif tag in ("td", "th") and tables:
            tables[-1].begin_cell(writer, node)
        elif tag == "li":
            writer.part(1, item_marker(node, numbers))
        elif tag == "input":
            writer.write(entered(node))
        elif tag == "option":
            writer.part(1, "☒ " * ("selected" in node.attributes))
        elif tag == "sup":  # Or 10 squared would read as 102.
            writer.write("^" * bool(EXPONENT.fullmatch(node.text().strip())))
        elif _HEADING.fullmatch(tag):
            writer.part(2, "#" * int(tag[1]) + " ")
        elif tag in _LINES:
            writer.part(1)
        elif tag in _BLOCKS:
            writer.part(1 if tables else 2)
    return _EMPTY_ROW.sub("", "".join(writer.pieces)).strip()


def _walk(root: "LexborNode") -> Iterator[tuple["LexborNode", bool]]:
    """Each node on entering, and each element on leaving too. Pages nest deeper than calls can."""
    stack = [(root, True)]
    while stack:
        node, is_entering = stack.pop()
        if node.is_text_node or not is_entering:
            yield node, is_entering
        elif node.is_element_node and _is_content(node):
            yield node, True
            stack.append((node, False))
            if node.tag != "pre":
                stack += [(child, True) for child in reversed([*node.iter(include_text=True)])]


def _is_content(node: "LexborNode") -> bool:
    """Hidden elements count: tabs and folded answers are hidden until they are clicked."""
    attributes = node.attributes
    is_menu = attributes.get("role") in ("navigation", "search", "menu")
    is_permalink = "headerlink" in (attributes.get("class") or "")
    return not (node.tag in _NOT_CONTENT or is_menu or is_permalink)
