import io
import os
import re
import shutil
import sys
import zipfile

import docx
import pypdfium2
import pytest
from docx.oxml.parser import parse_xml
from PIL import Image
from playwright.sync_api import sync_playwright

from benchmarks.sdist import source_of
from llamakv import LlamaKVError, StorageError
from llamakv.api.documents.reading import folder, pdf, word
from llamakv.api.documents.reading.folder import read_folder
from llamakv.api.documents.reading.html import read_html
from llamakv.host.isolation import Ending
from tests.api.documents.samples import filler, found, settle
from tests.programs import require
from tests.server.test_page import OFFLINE

PAGE = """<!doctype html><html><head><title>Bees</title><style>p { color: red }</style></head><body>
<nav><a href="/">Home</a></nav><script>var secret = "<p>no</p>";</script><!-- note -->
<h1>Bees</h1><p>Marta&nbsp;keeps <b>the</b>
   bee<i>s</i> &amp; 10<sup>3</sup> wasps.<br>Café <s>9</s> 5 €</p>
<ul><li><p>One</p></li><li>Two</li></ul><pre>if x:\n    go()</pre>
<table><tr><th></th><th colspan=2>Yield</th><th>Sold</th></tr>
<tr><td rowspan=2>Oak</td><td><p>1</p></td><td></td><td><p>3</p></td></tr>
<tr><td>4</td><td>5</td><td>6</td></tr></table></body></html>"""
PAGE_TEXT = """# Bees

Marta keeps the bees & 10^3 wasps.
Café ~~9~~ 5 €

- One

- Two

if x:
    go()

| Yield | | Sold
Oak | 1 | | 3
| 4 | 5 | 6"""
W = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
TO_STRICT = (
    rb"schemas.openxmlformats.org/(wordprocessingml|officeDocument)/2006/",
    rb"purl.oclc.org/ooxml/\1/",
)
MC = 'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'


def read(path):
    return read_folder([path], {}, {}, lambda: None)


def scan(path):
    Image.new("L", (60, 60), 200).save(path)
    return path


@pytest.fixture(scope="module")
def printed():
    """Two pages, as a browser prints them."""
    require("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page()
        page.set_content(
            '<p>The office café.</p><p style="break-before: page">Marta keeps bees.</p>'
        )
        data = page.pdf()
        browser.close()
    return data


@pytest.mark.parametrize(
    ("encoding", "declared"),
    [("utf-8", ""), ("utf-8-sig", ""), ("utf-16", ""), ("cp1252", ""), ("utf-8", "iso-8859-1")]
    + [(name, name) for name in ("utf-8", "iso-8859-15", "gb18030")],
)
def test_a_page_gives_its_text_however_it_was_saved(encoding, declared):
    page = PAGE.replace("<head>", f'<head><meta charset="{declared}">' * bool(declared))
    assert read_html(page.replace("\n", "\r\n").encode(encoding)).text == PAGE_TEXT


def test_a_page_that_a_browser_saved_as_one_file_gives_its_text(tmp_path):
    require("chromium")
    (tmp_path / "page.html").write_text(PAGE, "utf-8-sig")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page()
        page.goto((tmp_path / "page.html").as_uri())
        saved = page.context.new_cdp_session(page).send("Page.captureSnapshot")["data"]
        browser.close()
    (tmp_path / "page.mhtml").write_bytes(saved.encode())
    (tmp_path / "chart.svg").write_text('<svg><path d="M0 0L1 1"/></svg>')
    both = read(tmp_path)
    assert both.texts == {"page.html": PAGE_TEXT, "page.mhtml": PAGE_TEXT}
    assert both.report.skipped == {"chart.svg": "it is a picture"}


def test_a_page_may_nest_deeply():
    assert read_html(b"<span>" * 5000 + b"deep").text == "deep"


def test_pdfs_keep_their_pages_and_those_with_no_text_are_named(printed, tmp_path, caplog):
    (tmp_path / "printed").write_bytes(printed)
    (tmp_path / "cut.pdf").write_bytes(printed[:200])
    mixed = pypdfium2.PdfDocument(printed)
    mixed.import_pages(pypdfium2.PdfDocument(scan(tmp_path / "scan.pdf").read_bytes()), index=1)
    mixed[0].set_rotation(90)
    mixed.save(tmp_path / "mixed.PDF")
    result = read(tmp_path)
    assert result.texts == {
        "printed": "The office café.\n\fMarta keeps bees.\n\f",
        "mixed.PDF": "The office café.\n\f\n\fMarta keeps bees.\n\f",
    }
    assert {name: fault[:14] for name, fault in result.report.skipped.items()} == {
        "cut.pdf": "it is a damage",
        "scan.pdf": "it is scanned,",
    }
    assert "mixed.PDF has no text that can be copied on page 2." in caplog.text


def test_arabic_in_a_pdf_comes_with_a_warning(printed, monkeypatch):
    assert pdf.read_pdf(printed).warning is None
    monkeypatch.setattr(pdf, "_page", lambda *_: "\u0645\u0631\u062d\u0628\u0627")
    assert "in reverse" in pdf.read_pdf(printed).warning


def test_a_pdf_that_ends_its_reader_is_named_and_the_rest_go_on(printed, tmp_path, monkeypatch):
    def child(_, paths, *__):
        reports = [None]
        for path in paths:
            if path.endswith("bad"):
                return Ending(reports, crash="SIGSEGV")
            reports += list(pdf.in_child([path]))[1:]
        return Ending(reports, finished=True)

    for name in ("a", "bad", "c"):
        (tmp_path / name).write_bytes(printed)
    monkeypatch.setattr(pdf, "run_isolated", child)
    result = read(tmp_path)
    assert (sorted(result.texts), "SIGSEGV" in result.report.skipped["bad"]) == (["a", "c"], True)
    monkeypatch.setattr(pdf, "run_isolated", lambda *_: Ending())  # No child can be started.
    assert len(read(tmp_path).texts) == 3


def test_files_that_word_wrote_lose_no_paragraph_or_cell():
    """They are python-docx's own samples, and its `text` is the reference."""
    samples = sorted(source_of("python-docx").glob("features/steps/test_files/[bphr]*.docx"))
    assert len(samples) > 8
    for path in samples:
        text, document = word.read_word(path.read_bytes()).text, docx.Document(path)
        cells = [cell for table in document.tables for row in table.rows for cell in row.cells]
        for paragraph in (p for part in (document, *cells) for p in part.paragraphs):
            assert paragraph.text.strip() in text, path.name


@pytest.mark.parametrize("strict", [False, True])
def test_a_word_file_reads_as_it_looks_with_its_changes_accepted(strict):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Draft"
    document.add_heading("Bees", 2)
    box = "<w:txbxContent><w:p><w:r><w:t>Boxed</w:t></w:r></w:p></w:txbxContent>"
    inside = f"""<w:sdt {W} {MC}><w:sdtContent><w:p><w:r><w:t>Kept by </w:t></w:r>
        <w:del><w:r><w:delText>Olaf</w:delText></w:r></w:del>
        <w:ins><w:r><w:t>Marta</w:t></w:r></w:ins>
        <w:moveFrom><w:r><w:t>moved</w:t></w:r></w:moveFrom><w:r><w:instrText>PAGE</w:instrText>
        <mc:AlternateContent><mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback>
        </mc:AlternateContent></w:r></w:p></w:sdtContent></w:sdt>"""
    document.element.body.insert(1, parse_xml(inside))
    item = document.add_paragraph("Smoke 10", "List Bullet")
    item.add_run("3").font.superscript = True
    for text, is_struck in ((" ", False), ("tw", True), ("ice", True)):
        item.add_run(text).font.strike = is_struck
    table = document.add_table(2, 3)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Yield"
    for (row, column), text in {(0, 2): "Sold", (1, 1): "2", (1, 2): "3"}.items():
        table.cell(row, column).text = text
    document.save(data := io.BytesIO())
    if strict:
        with zipfile.ZipFile(data) as usual, zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name in usual.namelist():
                archive.writestr(name, re.sub(*TO_STRICT, usual.read(name)))
    assert word.read_word(data.getvalue()).text == (
        "Draft\n\n## Bees\n\nKept by Marta\nBoxed\n\n- Smoke 10^3 ~~twice~~\n\n"
        "Yield |  | Sold\n| 2 | 3"
    )


def test_what_cannot_be_read_is_named_and_clutter_is_passed_over(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(word, "_MOST_XML", 1000)
    for name, size in (("huge.docx", 2000), ("broken.docx", 10)):
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("word/document.xml", " " * size)
    for name, data in {
        "good.md": b"Text",
        "page.html": b"<p>Text</p>",
        "page_files/app.js": b"var x",
        ".git/config": b"secret",
        "~$open.docx": b"\x05Marta",
        "Thumbs.db": b"\xd0\xcf\x11\xe0" + bytes(99),
        "desktop.ini": b"[.ShellClassInfo]",
        "empty.txt": b"",
        "wide.txt": "Text".encode("utf-16-le"),
        "app.html": b"<script>draw()</script>",
        "old.doc": b"\xd0\xcf\x11\xe0" + bytes(99),
        "letter.rtf": b"{\\rtf1 Text}",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    scan(tmp_path / "logo.png")
    (tmp_path / "gone.txt").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    result = read(tmp_path)
    assert result.texts == {"good.md": "Text", "page.html": "Text"}
    causes = {"huge.docx": "too large", "broken.docx": "damaged", "app.html": "no text"}
    causes |= {"old.doc": "old Office", "letter.rtf": "RTF", "logo.png": "not a text file"}
    causes |= {"wide.txt": "as UTF-8", "gone.txt": "No such file", "loop": "link to a folder"}
    assert result.report.skipped.keys() == causes.keys()
    for name, cause in causes.items():
        assert cause in result.report.skipped[name]
        assert f"Skipping {tmp_path / name}: " in caplog.text


def test_a_folder_in_place_of_a_sets_file_points_to_sync_folder(engine, tmp_path):
    with pytest.raises(StorageError, match="sync_folder"):
        engine.documents(tmp_path)


def test_without_the_extra_the_install_command_is_named(engine, tmp_path, monkeypatch):
    (tmp_path / "a.html").write_text("<p>Text</p>")
    (tmp_path / "b.txt").write_text("Text")
    settle()
    docs = engine.documents()
    with monkeypatch.context() as patch:
        for module in ("selectolax.lexbor", "semantic_text_splitter"):
            patch.setitem(sys.modules, module, None)
        assert "pip install '.[documents]'" in docs.sync_folder(tmp_path).skipped["a.html"]
        with pytest.raises(LlamaKVError, match=r"\[documents\]"):
            docs.add("big", "7" * 100_000)
        assert docs.names == ["b.txt"]
    assert docs.sync_folder(tmp_path).read == ["a.html"]


def test_only_changed_files_are_read_again_also_after_saving(open_engine, tmp_path, monkeypatch):
    opened, read_file = [], folder.read_file
    monkeypatch.setattr(folder, "read_file", lambda path: opened.append(path) or read_file(path))
    for name, text in (filler() | {"bees.md": "Marta", "wifi.md": "Tulip"}).items():
        (tmp_path / name).write_text(text)
    scan(tmp_path / "logo.png")
    settle()
    docs = (engine := open_engine(n_ctx=2048)).documents(tmp_path / "set", max_tokens=1)
    assert len(docs.sync_folder(tmp_path).read) == 6

    docs = engine.documents(docs.save())
    before = (tmp_path / "bees.md").stat()
    (tmp_path / "bees.md").write_text("Oskar")  # The same size, and then the same time.
    os.utime(tmp_path / "bees.md", ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "wifi.md").unlink()
    docs.add("filler0.txt", "Not what the file holds.")
    opened.clear()
    report = docs.sync_folder(tmp_path)
    assert sorted(opened) == [str(tmp_path / name) for name in ("bees.md", "filler0.txt", "set")]
    assert (report.removed, list(report.skipped)) == (["wifi.md"], ["logo.png"])
    assert (found(docs, "Oskar Marta Tulip"), docs.texts["bees.md"]) == (["bees.md"], "Oskar")

    with pytest.raises(StorageError, match="nowhere cannot be read"):
        docs.sync_folder(tmp_path / "nowhere")
    assert len(docs.names) == 5
