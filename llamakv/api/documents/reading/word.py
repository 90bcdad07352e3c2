"""The text of a Word file, as it reads with its tracked changes accepted."""

import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from llamakv.api.documents.extra import needed_for
from llamakv.api.documents.reading.html_marks import EXPONENT
from llamakv.api.documents.reading.outcome import Reading
from llamakv.api.documents.reading.word_marks import (
    MATH,
    OFF,
    Element,
    W,
    equation_part,
    form_field,
    in_font,
    symbol,
)

_MOST_UNZIPPED = 1 << 30
_MOST_XML = 128 << 20
_STRICT = re.compile(rb"http://purl\.oclc\.org/ooxml/(wordprocessingml|officeDocument)/")
# A text box is stored twice, the second time for old programs.
_FALLBACK = "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback"
_UNSEEN = {_FALLBACK, *(W + name for name in ("del", "moveFrom", "pPr", "rPr", "rt"))}
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# One exponent may be several runs. These mark each raised run, and XML cannot hold them.
_UP, _DOWN = "\x01", "\x02"
_RAISED = re.compile(f"(?:{_UP}[^{_UP}{_DOWN}]*{_DOWN})+|[{_UP}{_DOWN}]")
_NOTES = ("footnote", "endnote")
_EMBEDS = "embeds another document, which is not read. Open it in Word, and save it again"


def read_word(data: bytes) -> Reading:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
    if not any(member.filename.startswith("word/") for member in members):
        return Reading(fault="it is not a text file. Save it as PDF or .docx")
    xml = sum(member.file_size for member in members if member.filename.endswith(".xml"))
    if xml > _MOST_XML or sum(member.file_size for member in members) > _MOST_UNZIPPED:
        return Reading(fault="it is too large when unzipped. Split it")
    with needed_for("Word"):
        from docx.oxml.parser import parse_xml
        from docx.package import Package

    def parse(part: Any) -> Element:
        return parse_xml(_STRICT.sub(rb"http://schemas.openxmlformats.org/\1/2006/", part.blob))

    # `docx.Document` would refuse templates, strict files and those with macros: the same XML.
    relations = Package.open(io.BytesIO(data)).rels.values()
    main = next(r.target_part for r in relations if r.reltype.endswith("/officeDocument"))
    parts: dict[str, list[Element]] = {}
    for relation in main.rels.values():
        kind = relation.reltype.rpartition("/")[2]
        if kind in ("styles", "header", "footer", "footnotes", "endnotes"):
            parts.setdefault(kind, []).append(parse(relation.target_part))
    reader, body = _Reader(parts.get("styles", [])), parse(main)
    blocks = [*reader.margins(parts.get("header", [])), *reader.blocks(body)]
    for kind in _NOTES:
        blocks += reader.notes(kind, parts.get(f"{kind}s", []))
    blocks += reader.margins(parts.get("footer", []))
    # Report generators embed HTML, which Word converts when it opens the file.
    unread = _EMBEDS if body.find(f".//{W}altChunk") is not None else None
    if not blocks:
        return Reading(fault=f"it {unread or 'has no text. If it holds scans, run OCR on them'}")
    return Reading("\n\n".join(blocks), warning=unread and f"{unread}.")


class _Reader:
    """Walks the XML, since python-docx's `text` leaves out insertions, fields and text boxes."""

    def __init__(self, styles: list[Element]) -> None:
        self._markers: dict[str, str] = {}
        for style in (style for part in styles for style in part.iter(f"{W}style")):
            # Ids are in the language of the user's Word. Names are in English.
            if level := re.fullmatch("heading ([1-6])", _value(style, "name").lower()):
                self._markers[style.get(f"{W}styleId")] = "#" * int(level[1]) + " "
            elif _is_listed(style):
                self._markers[style.get(f"{W}styleId")] = "- "

    def blocks(self, parent: Element) -> list[str]:
        found = _outermost(parent, "p", "tbl")
        texts = (self._paragraph(e) if e.tag == f"{W}p" else self._table(e) for e in found)
        return [text for text in texts if text]

    def margins(self, parts: list[Element]) -> list[str]:
        """Headers or footers, each once, and without those that are only a page's number."""
        blocks = dict.fromkeys(block for part in parts for block in self.blocks(part))
        return [block for block in blocks if not block.isdigit()]

    def notes(self, kind: str, parts: list[Element]) -> Iterator[str]:
        for note in (note for part in parts for note in part.iter(W + kind)):
            if text := " ".join(self.blocks(note)):
                yield f"{_note_mark(kind, note)}: {text}"

    def _paragraph(self, paragraph: Element) -> str:
        text = _RAISED.sub(_with_caret, "".join(self._inline(paragraph)))
        text = text.replace("~~~~", "").strip()
        marker = self._markers.get(_value(paragraph, "pPr", "pStyle"), "- " * _is_listed(paragraph))
        return text and marker + text

    def _inline(self, parent: Element) -> Iterator[str]:
        for child in parent.iterchildren("*"):
            name = child.tag.removeprefix(W)
            if name == "t" or child.tag == f"{MATH}t":
                yield _formatted(child)
            elif child.tag.startswith(MATH):
                yield equation_part(child, lambda part: "".join(self._inline(part)))
            elif name in ("sym", "ffData"):
                yield (symbol if name == "sym" else form_field)(child)
            elif name in _CHARACTERS:
                yield _CHARACTERS[name]
            elif name.removesuffix("Reference") in _NOTES:
                yield _note_mark(name.removesuffix("Reference"), child)
            elif name == "txbxContent":
                yield "\n" + "\n".join(self.blocks(child)) + "\n"
            elif name == "r" and _value(child, "rPr", "vertAlign") == "superscript":
                yield from (_UP, *self._inline(child), _DOWN)
            elif child.tag not in _UNSEEN:
                yield from self._inline(child)

    def _table(self, table: Element) -> str:
        lines = []
        for row in _outermost(table, "tr"):
            cells = [""] * _columns(row, "trPr", "gridBefore")
            for cell in _outermost(row, "tc"):
                cells.append(" ".join(self.blocks(cell)))
                cells += [""] * (_columns(cell, "tcPr", "gridSpan") - 1)
            if any(cells):
                lines.append(" | ".join(cells).strip())
        return "\n".join(lines)


def _outermost(parent: Element, *names: str) -> Iterator[Element]:
    """The elements of these names, through whatever wraps them, such as content controls."""
    for child in parent.iterchildren("*"):
        if child.tag.removeprefix(W) in names:
            yield child
        elif child.tag not in _UNSEEN:
            yield from _outermost(child, *names)


def _value(element: Element, *path: str) -> str:
    found = element.find("/".join(W + name for name in path))
    return "" if found is None else str(found.get(f"{W}val", ""))


def _columns(element: Element, *path: str) -> int:
    count = _value(element, *path)
    return int(count) if re.fullmatch("[0-9]{1,2}", count) else 0


def _is_listed(element: Element) -> bool:
    return _value(element, "pPr", "numPr", "numId") not in ("", "0")


def _formatted(element: Element) -> str:
    """A run's text, with the formatting that changes its meaning."""
    text = str(element.text or "")
    if (properties := element.getparent().find(f"{W}rPr")) is None:
        return text
    if (fonts := properties.find(f"{W}rFonts")) is not None:
        text = in_font(text, fonts.get(f"{W}ascii", ""))
    strikes = properties.iterchildren(f"{W}strike", f"{W}dstrike")
    is_struck = any(strike.get(f"{W}val") not in OFF for strike in strikes)
    return f"~~{text}~~" if is_struck else text


def _with_caret(raised: re.Match[str]) -> str:
    text = raised[0].replace(_UP, "").replace(_DOWN, "")
    return f"^{text}" if EXPONENT.fullmatch(text.partition("[")[0].strip("~ ")) else text


def _note_mark(kind: str, element: Element) -> str:
    return f"[{kind} {element.get(f'{W}id')}]"
