"""Tell a file's format by its first bytes and its name, and read it."""

import email.policy
import os
import re
from email.parser import BytesParser
from pathlib import Path

from llamakv.api.documents.extra import MissingExtraError
from llamakv.api.documents.reading.html import read_html
from llamakv.api.documents.reading.outcome import Reading
from llamakv.api.documents.reading.pdf import read_pdf
from llamakv.api.documents.reading.word import read_word
from llamakv.core.decoding import decode_text
from llamakv.core.errors import InvalidRequestError

_MOST_BYTES = 256 << 20
_SNIFF_BYTES = 8192
_ZIP = b"PK\x03\x04"
_SAVED_BY_LLAMAKV = b"\x89LLAMAKV"
_NOT_TEXT = Reading(fault="it is not a text file")
_UNDECODED = Reading(fault="it has NUL bytes, or its encoding cannot be told. Save it as UTF-8")
_TEXT_NAME = re.compile(r"\.(txt|md|markdown|rst|csv|html?)$", re.IGNORECASE)
_NOT_READ = {
    b"{\\rtf": "it is RTF. Save it as .docx or PDF",
    b"\xd0\xcf\x11\xe0": "it is an old Office file, or has a password. Save it as .docx or PDF",
}
_HTML_NAME = re.compile(r"\.(x?html?|shtml)$", re.IGNORECASE)
_ARCHIVE_NAME = re.compile(r"\.mht(ml)?$", re.IGNORECASE)
_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)[\s>]", re.IGNORECASE)


def read_file(path: str) -> Reading | None:
    """None for a PDF on disk, which is left to `read_pdfs`. Of a binary file little is read."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(_SNIFF_BYTES)
            is_pdf = _is_pdf(path, start)
            if is_pdf and os.path.isfile(path):  # noqa: PTH113
                return None
            if not is_pdf and (refusal := _refusal(start)) is not None:
                return refusal
            data = start + file.read(_MOST_BYTES)
    except OSError as error:
        return Reading(fault=error.strerror or str(error), lasting=False)
    if len(data) > _MOST_BYTES:
        return Reading(fault=f"it has over {_MOST_BYTES >> 20} MiB. Split it")
    try:
        return read_pdf(data) if is_pdf else _read(path, data)
    except MissingExtraError as error:
        return Reading(fault=str(error), lasting=False)
    except InvalidRequestError:
        return _UNDECODED if _TEXT_NAME.search(path) else _NOT_TEXT


def _is_pdf(path: str, start: bytes) -> bool:
    """Mail programs and servers put things before the header, and viewers allow that."""
    return start.startswith(b"%PDF-") or (path.lower().endswith(".pdf") and b"%PDF-" in start)


def _refusal(start: bytes) -> Reading | None:
    if start.startswith(_SAVED_BY_LLAMAKV):  # A set may be saved in the folder that it reads.
        return Reading()
    for signature, fault in _NOT_READ.items():
        if start.startswith(signature):
            return Reading(fault=fault)
    return _NOT_TEXT if b"\0" * 8 in start and not start.startswith(_ZIP) else None


def _read(path: str, data: bytes) -> Reading:
    if data.startswith(_ZIP):
        try:
            return read_word(data)
        except MissingExtraError:
            raise
        except Exception as error:  # zipfile, zlib, lxml and python-docx each have their own.
            cause = f"{type(error).__name__}: {error}"[:100]
            return Reading(fault=f"it is damaged ({cause}). Open it, and save it again as .docx")
    if path.lower().endswith(".svg"):
        return Reading(fault="it is a picture")
    if _ARCHIVE_NAME.search(path):
        return _read_archived_page(data)
    if data.strip() and (_HTML_NAME.search(path) or _HTML_START.match(data)):
        return read_html(data)
    doubts: list[str] = []
    text = decode_text(data, "", doubts.append)
    return Reading(text, warning=next(iter(doubts), None))


def _read_archived_page(data: bytes) -> Reading:
    """What a browser saves as a single file: a MIME message with the page and its pictures."""
    page = BytesParser(policy=email.policy.default).parsebytes(data).get_body(("html",))
    markup = None if page is None else page.get_payload(decode=True)
    if not isinstance(markup, bytes):
        return Reading(fault="it holds no web page. Save the page again, as HTML")
    return read_html(markup)
