"""The text of PDF files, page by page. A child process reads them, as PDFium could crash."""

import contextlib
import dataclasses
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

from llamakv.api.documents.extra import needed_for
from llamakv.api.documents.reading.outcome import Reading
from llamakv.host.isolation import run_isolated

_MOST_ARGUMENT_CHARACTERS = 24_000  # Windows takes 32,767 in a command.
_LISTED_PAGES = 10
# PDFium joins a word that was broken over two lines, and leaves a mark for the hyphen.
_BREAK = "\ufffe"
_BROKEN_WORD = re.compile(rf"\b(\w+){_BREAK}(?=(\w*))")
# Glyphs of a font that does not say which characters they are.
_UNMAPPED = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd]")
# Ligatures, and the bullets of Word's symbol fonts.
_SPELLED = str.maketrans({"\ufb00": "ff", "\ufb01": "fi", "\ufb02": "fl"})
_SPELLED |= str.maketrans({"\ufb03": "ffi", "\ufb04": "ffl", "\uf0b7": "-", "\uf0a7": "-"})
_SPELLED |= str.maketrans({"\x02": _BREAK, "\xad": ""})
_ARABIC_WORD = re.compile("[\u0621-\u064a]{4}")
_pdfium = threading.Lock()


def read_pdfs(paths: list[str], check: Callable[[], None]) -> list[Reading]:
    """One reading for each path. `check` may raise, to stop."""
    readings: list[Reading] = []
    while rest := paths[len(readings) :]:
        lengths = itertools.accumulate(len(ascii(path)) * 2 for path in rest)
        batch = rest[: max(1, sum(length < _MOST_ARGUMENT_CHARACTERS for length in lengths))]
        ending = run_isolated(f"{__name__}:in_child", batch, {}, check)
        if not ending.reports:  # No child can be started, as in a frozen program.
            readings.append(read_pdf(batch[0]))
            continue
        readings += [Reading(**report) for report in ending.reports[1:]]
        if len(ending.reports) <= len(batch):
            fault = f"reading it crashed ({ending.crash or 'killed'}). Print it to a new PDF"
            readings.append(Reading(fault=fault, lasting=ending.crash is not None))
    return readings


def in_child(paths: list[str]) -> Iterator[dict[str, Any] | None]:
    yield None  # From here on, an early end is the fault of a file.
    for path in paths:
        yield dataclasses.asdict(read_pdf(path))


def read_pdf(source: str | bytes) -> Reading:
    """Each page's text ends in a form feed."""
    try:
        with needed_for("PDF"):
            import pypdfium2
    except ImportError as error:
        return Reading(fault=str(error), lasting=False)
    try:
        with _pdfium, contextlib.closing(pypdfium2.PdfDocument(source)) as pdf:
            pdf.init_forms()
            pages = [_page(pdf, number) for number in range(len(pdf))]
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            return Reading(fault="it needs a password. Save a copy that has none")
        return Reading(fault="it is a damaged PDF, or cannot be opened", lasting=False)
    except OSError:
        return Reading(fault="it cannot be opened", lasting=False)
    lost = [str(number) for number, text in enumerate(pages, 1) if text is None]
    if not any(pages):
        return Reading(fault="it is scanned, or has no text that can be copied. Run OCR on it")
    warnings = []
    if any(_ARABIC_WORD.search(text or "") for text in pages):
        warnings.append(
            "has Arabic script, whose letters PDFium may give in reverse. If you have the text as "
            ".docx or HTML, use that."
        )
    if lost:
        more = f" and {len(lost) - _LISTED_PAGES:,} more" if len(lost) > _LISTED_PAGES else ""
        warnings.append(
            f"has no text that can be copied on page {', '.join(lost[:_LISTED_PAGES])}{more}. "
            "If that is a scan, run OCR on it."
        )
    whole = _unbroken("".join(f"{text or ''}\n\f" for text in pages))
    return Reading(whole, warning=" It ".join(warnings) or None)


def _unbroken(text: str) -> str:
    """Keep a hyphen at a line's end where it belongs to the word, as in re-sign.

    The word's other uses tell. Without any, it goes as most of the document's broken words do.
    """
    lowered = text.lower()
    words = set(re.findall(r"\w+", lowered))
    pairs = set(re.findall(r"\b(\w+)-(?=(\w+))", lowered))

    def vote(found: re.Match[str]) -> int:
        start, end = found[1].lower(), found[2].lower()
        return (start + end in words) - ((start, end) in pairs)

    usual = sum(map(vote, _BROKEN_WORD.finditer(text)))

    def mended(found: re.Match[str]) -> str:
        seam = found[1][-1] + found[2][:1]
        # Not COVID-19, nor Jean-Paul.
        may_be_one = seam.isalpha() and not (seam[0].islower() and seam[1:].isupper())
        is_one_word = (vote(found) or (usual if may_be_one else 0)) > 0
        return found[1] if is_one_word else f"{found[1]}-"

    return _BROKEN_WORD.sub(mended, text).replace(_BREAK, "-")


def _page(pdf: Any, number: int) -> str | None:
    """None if it shows something that cannot be read: a picture, or fonts with no mapping."""
    from pypdfium2 import PdfiumError, raw

    try:
        if pdf.formenv:  # What was typed into a form is not yet part of the page.
            with contextlib.closing(pdf[number]) as page:
                page.flatten()
        with contextlib.closing(pdf[number]) as page:
            raw_text = page.get_textpage().get_text_range()
            text = raw_text.replace("\r\n", "\n").replace("\r", "\n")
            text, unmapped = _UNMAPPED.subn("\ufffd", text.translate(_SPELLED))
            text = text.strip()
            if 2 * unmapped > len(text):
                return None
            if not text and next(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]), None) is not None:
                return None
            return text
    except PdfiumError:
        return None
