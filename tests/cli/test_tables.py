import datetime
import json
import zipfile

import pytest

from llamakv.cli.each import read_rows
from llamakv.cli.tables import read_table
from llamakv.cli.usage import UsageError

CLEAN = 'id,name,note\n1,José,"Small,\nand ""late"""\n2,Bo,\n3,Di,OK\n'
RECORDS = [
    {"id": "1", "name": "José", "note": 'Small,\nand "late"'},
    {"id": "2", "name": "Bo", "note": ""},
    {"id": "3", "name": "Di", "note": "OK"},
]


def separated(by):
    return CLEAN.replace(",", by).replace(f"Small{by}", "Small,")


def records(path, data, sheet=None):
    data = data.encode() if isinstance(data, str) else data
    return list(read_table(path, data, sheet).values())


SAVED = {
    "excel": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": CLEAN.encode("cp1252"),
    "semicolons": separated(";"),
    "unicode text": separated("\t").encode("utf-16"),
    "declared": "sep=|\n" + separated("|"),
    "spaces": separated(", "),
    "titles": "Orders\nExported,2024-03-15\n\n" + CLEAN,
    "gaps": CLEAN.replace("2,Bo,\n", ",,\n\n2,Bo\n") + ",,\n",
    "trailing separator": CLEAN.replace("note", "note,").replace("OK", "OK,"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_gives_the_same_records_however_it_was_saved(tmp_path, way):
    assert records(tmp_path / "a.csv", SAVED[way]) == RECORDS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\nx, y\nz; w\n", [{"a": "x, y"}, {"a": "z; w"}]),
        ("a;b\nx;1,5\ny;2,5\n", [{"a": "x", "b": "1,5"}, {"a": "y", "b": "2,5"}]),
        ('a\tb\n"So" good\t5" wide\n', [{"a": '"So" good', "b": '5" wide'}]),
        (",a,a\n0,x,y\n", [{"column 1": "0", "a": "x", "a (column 3)": "y"}]),
        ("town,2024\nOslo,7\n", [{"town": "Oslo", "2024": "7"}]),
        ("Exported,2024-03-15\n\na,b\nx,y\n", [{"a": "x", "b": "y"}]),
        ("a,b\nx," + "y" * 200_000, [{"a": "x", "b": "y" * 200_000}]),
        ("a,b,\nx,y,z\n", [{"a": "x", "b": "y", "column 3": "z"}]),
        ("Exported,2024-03-15\na,b,c\nx,y,z\n", [{"a": "x", "b": "y", "c": "z"}]),
        ("town,2024-01,1/2/24\nOslo,7,8\n", [{"town": "Oslo", "2024-01": "7", "1/2/24": "8"}]),
        ('a,b\n"""So"" , no" ,"5"" \nwide" \n', [{"a": '"So" , no', "b": '5" \nwide'}]),
        ("By,Ann\nFor,Bo\na,b,c\nx,y,z\nx,y,z\n", [{"a": "x", "b": "y", "c": "z"}] * 2),
    ],
    ids=range(12),
)
def test_cells_keep_their_text_and_their_names(tmp_path, text, expected):
    assert records(tmp_path / "a.csv", text) == expected


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", CLEAN + "4,Ed,Fine, thanks\n", "Line 6 .* 4 cells"),
        ("a.csv", CLEAN + '4,Ed,"Fine\n5,Al,OK\n', "line 6 .* quote"),
        ("a.csv", "1,Ann\n2,Bo\n", "Line 1 .* looks like a record"),
        ("a.csv", "id,name\n", "no rows"),
        ("a.xlsx", CLEAN, "not a workbook"),
        ("a.xlsx", "PK\x03\x04cut short", "cannot be read as a workbook"),
        ("a.csv", "a,b\nx,Fine, thanks\ny,Well, no\n", "Line 2 .* 3 cells"),
        ("a.csv", "Ann,2024-01-05\nBo,2024-02-07\n", "Line 1 .* looks like a record"),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_one_way_is_refused_by_line(tmp_path, name, text, words):
    with pytest.raises(UsageError, match=words):
        records(tmp_path / name, text)


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("Ann,red\n", 0, [{"column 1": "Ann", "column 2": "red"}]),
        ("Reviews of May\nreview\nGood\n", 2, [{"review": "Good"}]),
        ("1,2\n3,4\n", 1, [{"1": "3", "2": "4"}]),
        ("grade\nGood\n---\n+++\n", None, [{"grade": "Good"}, {"grade": "---"}, {"grade": "+++"}]),
        ("+---+\n|a|b|\n|---|---|\n|x|y|\n+---+\n", None, [{"a": "x", "b": "y"}]),
        ("```csv\na\nx\n```\n", None, [{"a": "x"}]),
    ],
    ids=range(6),
)
def test_a_header_can_be_named_and_marks_are_not_taken_for_rules(tmp_path, text, line, expected):
    assert list(read_table(tmp_path / "a.csv", text.encode(), None, line).values()) == expected


@pytest.mark.parametrize(("name", "line"), [("a.csv", 3), ("a.csv", -1), ("a.txt", 1)])
def test_a_header_line_that_is_none_is_refused(tmp_path, name, line):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(UsageError, match="--header-line"):
        read_rows(tmp_path / name, "", header_line=line)


def test_a_json_file_gives_its_records_however_it_is_laid_out(tmp_path):
    lines = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
    path = tmp_path / "a.json"
    for text in (json.dumps(RECORDS), json.dumps(RECORDS, indent=2), "\n".join(lines)):
        path.write_text(text, "utf-8-sig")
        assert read_rows(path, "") == dict(enumerate(lines, 1))
    for text in (json.dumps({"rows": RECORDS}, indent=2), json.dumps(RECORDS, indent=2)[:-9], "[]"):
        path.write_text(text)
        with pytest.raises(UsageError, match=r"no list of rows|is not JSON"):
            read_rows(path, "")


def test_json_as_pandas_saves_it_is_read_by_rows_or_with_a_warning(tmp_path, capsys):
    (path := tmp_path / "a.json").write_text('{"text":"a\\/\\u00e9"}\n{"text":"b"}\n')
    assert read_rows(path, "") == {1: '{"text": "a/é"}', 2: '{"text": "b"}'}
    path.write_text('{"text":{"0":"a","1":"b"}}')
    assert (len(read_rows(path, "")), "orient='records'" in capsys.readouterr().err) == (1, True)
    path.write_text('{"total":2,"items":[{"a":1},{"a":2}]}')
    assert (len(read_rows(path, "")), "one JSON list" in capsys.readouterr().err) == (1, True)
    path.write_text('"a"\n"\\u00e9"\n')
    assert read_rows(path, "") == {1: "a", 2: "é"}
    path.write_text('// Rows\n[\n"a"\n]')
    with pytest.raises(UsageError, match=r"Line 1 .* is not JSON"):
        read_rows(path, "")
    path.write_text("plain\nlines")
    assert read_rows(path, "") == {1: "plain", 2: "lines"}


def test_a_record_is_one_row_named_by_its_first_line(tmp_path):
    (tmp_path / "a.CSV").write_bytes(SAVED["excel"])
    rows = read_rows(tmp_path / "a.CSV", "Rate it.")
    assert list(rows) == [2, 4, 5]
    assert rows[5] == 'Rate it.\n\n{"id": "3", "name": "Di", "note": "OK"}'


@pytest.mark.parametrize(("text", "warns"), [(separated("\t"), True), ("\tOne\n\tTwo\n", False)])
def test_lines_that_look_like_a_table_get_a_warning(tmp_path, capsys, text, warns):
    (tmp_path / "a.txt").write_text(text, "utf-16")
    read_rows(tmp_path / "a.txt", "")
    assert ("name it .tsv" in capsys.readouterr().err) == warns


def write_workbook(path, sheets):
    """Each sheet starts at B2."""

    def cell(value, at):
        if isinstance(value, datetime.date):
            return f'<c r="{at}" s="1"><v>{(value - datetime.date(1899, 12, 30)).days}</v></c>'
        if isinstance(value, str):
            return f'<c r="{at}" t="inlineStr"><is><t>{value}</t></is></c>'
        return f'<c r="{at}"><v>{value}</v></c>'

    office = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    listed = links = ""
    with zipfile.ZipFile(path, "w") as book:
        for n, (name, rows) in enumerate(sheets.items(), 1):
            listed += f'<sheet name="{name}" sheetId="{n}" r:id="r{n}"/>'
            links += f'<Relationship Id="r{n}" Type="{office}/worksheet" Target="worksheets/{n}"/>'
            data = "".join(
                f'<row r="{r}">' + "".join(map(cell, row, [f"{c}{r}" for c in "BCDE"])) + "</row>"
                for r, row in enumerate(rows, 2)
            )
            book.writestr(
                f"xl/worksheets/{n}", f"<worksheet><sheetData>{data}</sheetData></worksheet>"
            )
        root = f'<Relationship Id="r" Type="{office}/officeDocument" Target="xl/workbook.xml"/>'
        book.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        book.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{office}"><sheets>{listed}</sheets></workbook>'
        )
        formats = '<cellXfs><xf numFmtId="0"/><xf numFmtId="14"/></cellXfs>'
        book.writestr("xl/styles.xml", f"<styleSheet>{formats}</styleSheet>")
    return path.read_bytes()


def test_a_workbook_gives_its_largest_sheet_or_the_one_named(tmp_path, capsys):
    orders = [["Orders"], ["id", "day", "sum"], [7, datetime.date(2024, 3, 15), 0.1 + 0.2]]
    path = tmp_path / "a.xlsx"
    data = write_workbook(path, {"Notes": [["by"], ["Ann"]], "Orders": orders})
    assert read_table(path, data, None) == {4: {"id": "7", "day": "2024-03-15", "sum": "0.3"}}
    assert "--sheet can name ['Notes']" in capsys.readouterr().err
    assert records(path, data, "Notes") == [{"by": "Ann"}]
    with pytest.raises(UsageError, match="no sheet 'Sums'"):
        records(path, data, "Sums")
