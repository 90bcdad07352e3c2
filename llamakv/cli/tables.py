"""Read the records of a CSV file, a TSV file or a workbook, under their header's names."""

import csv
import datetime
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

from llamakv.cli import streams
from llamakv.cli.decoding import decode
from llamakv.cli.usage import UsageError

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLES = (".csv", ".tsv", ".tab", *WORKBOOKS)

Cells = dict[int, list[str]]
"""Rows by the line that each starts on."""

_ZIP, _OLE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_MOST_UNZIPPED = 1 << 30
_MOST_CELLS = 1 << 26
_SAMPLE_ROWS = 200
_MOST_TITLES = 10
_NO_SEPARATOR = "\x1f"
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[ ,;]*\n', re.IGNORECASE)
_FIGURE = re.compile(r"[-+(€$£]?\d[\d.,:/ T-]*[%)]?")
_YEAR = re.compile(r"(19|20)\d\d")
_DATE = re.compile(r"\d{4}-\d\d(-\d\d)?|\d\d?([/.])\d\d?\2(\d\d){1,2}")
_RULE = re.compile(r"[-=_+ ]{3,}|```\w*")
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


def read_table(
    path: Path, data: bytes, sheet: str | None, header_line: int | None = None
) -> dict[int, dict[str, str]]:
    """Records by line, or by a sheet's row. Standard error is told how the file was understood.

    `header_line` is 0 for a table that has no header, and None to have it found.
    """
    if is_workbook := data.startswith((_ZIP, _OLE)):
        cells = _workbook_cells(path, data, sheet)
    elif path.suffix.lower() in WORKBOOKS:
        raise UsageError(f"{path} is not a workbook, in spite of its name. Save it as .xlsx again.")
    else:
        cells = _text_cells(path, decode(data, str(path)))
    rows = {line: row for line, row in cells.items() if _has_content(row)}
    if header_line and header_line not in rows:
        raise UsageError(f"Line {header_line} of {path} starts no row. Correct --header-line.")
    first = _header_line(path, rows) if header_line is None and len(rows) > 1 else header_line
    if first is None or not any(line > first for line in rows):
        raise UsageError(
            f"{path} has no rows below a header. Put the columns' names first, or pass "
            "--header-line 0 if it has none."
        )
    header = rows[first] if first else [""] * max(map(len, rows.values()))
    records = _records(cells, first, len(header))
    for line, row in records.items():
        if not is_workbook and _extent(row) > len(header):
            raise UsageError(
                f"Line {line} of {path} has {_extent(row)} cells, and the header on line {first} "
                f"has {len(header)}. Put quotes around a cell that holds the separator."
            )
    names = _names(header, records)
    note = f"{path}: {len(records):,} records, with the columns {', '.join(names.values()):.200}."
    if above := sum(line < first for line in rows):
        note += f" Left out: {above:,} above the header on line {first}."
    if rules := sum(line > first and line not in records and any(cells[line]) for line in cells):
        note += f" Left out: {rules:,} with only a rule."
    streams.note(note)
    if _is_total(records[last := max(records)]):
        streams.report(f"Line {last} of {path} looks like a total. It is answered like any record.")
    return {
        line: {name: row[at] if at < len(row) else "" for at, name in names.items()}
        for line, row in records.items()
    }


def _records(cells: Cells, header_line: int, width: int) -> Cells:
    """Rules are drawn under a header, and across a table. Elsewhere, "---" is a record's value."""
    return {
        line: row
        for line, row in cells.items()
        if line > header_line
        and (_has_content(row) or (line > header_line + 1 and _is_marks(row, width)))
    }


def _is_marks(row: list[str], width: int) -> bool:
    return len(row) == width and any(row) and not row[0].startswith("```")


def _has_content(row: list[str]) -> bool:
    return any(cell and not _RULE.fullmatch(cell) for cell in row)


def _extent(row: list[str]) -> int:
    return next((at for at in range(len(row), 0, -1) if row[at - 1]), 0)


def _usual(widths: list[int]) -> int:
    return max((count, width) for width, count in Counter(widths).items())[1]


def _header_line(path: Path, rows: Cells) -> int:
    """The first row that reaches as far as the records do. Titles and notes above it do not."""
    sample = _below_preamble(dict(islice(rows.items(), _SAMPLE_ROWS)))
    usual = _usual([_extent(row) for row in sample.values()])
    line = next(line for line, row in sample.items() if _extent(row) >= usual)
    is_in_preamble = _extent(sample.get(line - 2, [])) > 1
    if not is_in_preamble and _names_most_columns(sample.get(line - 1, []), usual):
        line -= 1
    below = [row for number, row in sample.items() if number > line]
    if not below:
        raise UsageError(
            f"Line {line} of {path} has more cells than the lines above it. Put the columns' names "
            "first, and quotes around a cell that holds the separator."
        )
    over_figures = [
        name
        for at, name in enumerate(rows[line])
        if (column := [row[at] for row in below if at < len(row) and row[at]])
        and all(map(_FIGURE.fullmatch, column))
        and not _is_date_over_amounts(name, column)
    ]
    if over_figures and all(map(_is_quantity, over_figures)):
        raise UsageError(
            f"Line {line} of {path} looks like a record, since it has {over_figures[0]!r:.40} "
            "where a column's name belongs. Put a header above it that names the columns in words, "
            "or pass --header-line: 0 for no header."
        )
    return line


def _names_most_columns(row: list[str], width: int) -> bool:
    """Whether a short row is a header whose last columns have no names, rather than a title."""
    names = row[: _extent(row)]
    in_words = all(name and not (name.endswith(":") or _is_quantity(name)) for name in names)
    return in_words and 2 * len(names) > width


def _is_date_over_amounts(name: str, column: list[str]) -> bool:
    """A report may have a column for each month or day."""
    return bool(_DATE.fullmatch(name)) and not any(map(_DATE.match, column))


def _below_preamble(rows: Cells) -> Cells:
    """An export may start with labels and values, such as its date, and then a blank line."""
    lines = list(rows)[: _MOST_TITLES + 1]
    after = next((b for a, b in pairwise(lines) if b > a + 1), None)
    if after is None or any(map(_FIGURE.fullmatch, rows[after])) or _extent(rows[lines[0]]) > 2:
        return rows
    label, value, *_ = *rows[lines[0]], ""
    if not (label.startswith("# ") or label.endswith(":") or _is_quantity(value)):
        return rows
    return {line: row for line, row in rows.items() if line >= after}


def _is_quantity(cell: str) -> bool:
    """A number or a date. A year may well name a column."""
    return bool(_FIGURE.fullmatch(cell)) and not _YEAR.fullmatch(cell)


def _is_total(row: list[str]) -> bool:
    label, *rest = filter(None, row)
    return bool(_TOTAL.fullmatch(label) and rest) and all(map(_FIGURE.fullmatch, rest))


def _names(header: list[str], records: Cells) -> dict[int, str]:
    """By position. A column with neither a name nor a value is left out."""
    used = {at for row in records.values() for at, cell in enumerate(row) if cell}
    names: dict[int, str] = {}
    seen: Counter[str] = Counter()
    for at, name in enumerate(header):
        if name or at in used:
            name = " ".join(name.split()) or f"column {at + 1}"
            seen[name] += 1
            names[at] = name if seen[name] == 1 else f"{name} (column {at + 1})"
    return names


def _text_cells(path: Path, text: str) -> Cells:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    if declared := _DECLARED_SEPARATOR.match(text):
        separator, text = declared[1], text[declared.end() - 1 :]
    else:
        separator = _separator(text, "," if path.suffix.lower() == ".csv" else "\t")
    cells: Cells = {}
    try:
        for line, row in _parse(text, separator):
            cells[line] = row
    except csv.Error:
        if separator in ("\t", _NO_SEPARATOR):  # Databases and scripts write these unquoted.
            lines = enumerate(text.split("\n"), 1)
            return {n: [cell.strip() for cell in line.split(separator)] for n, line in lines}
        last = max(cells, default=0)
        line = last + 1 + sum(cell.count("\n") for cell in cells.get(last, ()))
        raise UsageError(
            f"The record on line {line} of {path} has a quote that is not closed where its cell "
            'ends. Inside a quoted cell, write a quote twice: "".'
        ) from None
    return cells


def _parse(text: str, separator: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    # Spaces may follow a quoted cell. It is matched whole, so that those inside it stay.
    edge = re.escape(separator)
    quoted = rf'((?:^|{edge}) *(?:"[^"]*")+)(?: +(?=$|{edge}))?'
    unpadded = re.sub(quoted, r"\1", text, flags=re.MULTILINE)
    reader = csv.reader(
        io.StringIO(unpadded), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = 1
    for row in reader:
        yield line, [cell.strip() for cell in row]
        line = reader.line_num + 1


def _separator(text: str, expected: str) -> str:
    """The one that cuts the most lines into the same number of cells, below any titles.

    `csv.Sniffer` picks a letter or a space in a file of one column, and is misled by titles.
    """
    sample = text[: 1 << 20].lstrip("\n")
    fits = {}
    for separator in ",;\t|":
        # In a file of one column, a comma or a semicolon is punctuation, with a space after it.
        in_header = separator in sample.partition("\n")[0]
        if not (in_header or re.search(rf"{re.escape(separator)}[^ \n]", sample)):
            continue
        rows = islice(_parse(sample, separator, strict=False), _SAMPLE_ROWS)
        widths = [len(row) for _, row in rows if any(row)]
        if usual := _usual([width for width in widths if width > 1] or [0]):
            count, titles = widths.count(usual), min(widths.index(usual), _MOST_TITLES)
            if widths[0] > 1 or separator == expected or 2 * count > max(len(widths) - titles, 2):
                fits[separator] = count / len(widths), separator == expected, usual
    return max(fits, key=fits.__getitem__, default=_NO_SEPARATOR)


def _workbook_cells(path: Path, data: bytes, wanted: str | None) -> Cells:
    try:
        import python_calamine as calamine
    except ImportError:
        raise UsageError(
            f"Reading {path} needs the documents extra. In llamakv's folder, run: "
            "pip install '.[documents]'. Or save the sheet as CSV."
        ) from None
    try:
        if data.startswith(_ZIP):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > _MOST_UNZIPPED:
                    raise UsageError(f"{path} unpacks to over 1 GiB. Split it.")
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        if wanted is not None and wanted not in book.sheet_names:
            raise UsageError(f"{path} has no sheet {wanted!r}. It has {book.sheet_names}.")
        shown = [
            about.name
            for about in book.sheets_metadata
            if about.visible == calamine.SheetVisibleEnum.Visible
            and about.typ == calamine.SheetTypeEnum.WorkSheet
        ]
        sheets = [book.get_sheet_by_name(name) for name in ([wanted] if wanted else shown)]
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path} cannot be read as a workbook: {error}. Save it as .xlsx, with no password."
        ) from None
    if not (filled := [sheet for sheet in sheets if sheet.start is not None]):
        return {}
    sheet = max(filled, key=lambda sheet: sheet.height * sheet.width)
    if others := [other.name for other in filled if other is not sheet]:
        streams.report(f"Reading the largest sheet, {sheet.name!r}. --sheet can name {others}.")
    if sheet.height * sheet.width > _MOST_CELLS:
        raise UsageError(f"The sheet {sheet.name!r} spans over {_MOST_CELLS:,} cells. Split it.")
    top = 1 + (sheet.start or (0, 0))[0]
    return {n: [_shown(cell) for cell in row] for n, row in enumerate(sheet.to_python(), top)}


def _shown(cell: object) -> str:
    """As a spreadsheet writes it to CSV, but with dates in ISO 8601."""
    match cell:
        case bool():
            return str(cell).upper()
        case float():
            return f"{cell:.0f}" if cell.is_integer() and abs(cell) < 1e21 else f"{cell:.15g}"
        case datetime.datetime() if cell.time() == datetime.time():
            return str(cell.date())
    return str(cell).replace("\r\n", "\n").strip()
