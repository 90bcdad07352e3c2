"""What a file shows through its layout or its fields keeps its meaning as text."""

import io

import docx
import pytest
from docx.oxml.parser import parse_xml

from llamakv.api.documents.reading.html import read_html
from llamakv.api.documents.reading.pdf import _unbroken
from llamakv.api.documents.reading.word import read_word
from llamakv.api.documents.reading.word_marks import MATH, W


def word(body):
    document, file = docx.Document(), io.BytesIO()
    for block in parse_xml(f'<w:body xmlns:w="{W[1:-1]}" xmlns:m="{MATH[1:-1]}">{body}</w:body>'):
        document.element.body.sectPr.addprevious(block)
    document.save(file)
    return read_word(file.getvalue())


def m(name, *parts):
    inner = (part if part[:1] == "<" else f"<m:r><m:t>{part}</m:t></m:r>" for part in parts)
    return f"<m:{name}>{''.join(inner)}</m:{name}>"


def symbol(font, code):
    return f'<w:r><w:sym w:font="{font}" w:char="{code}"/></w:r>'


def field(data):
    return f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar></w:r>'


PLANS = '<w:listEntry w:val="Basic"/><w:listEntry w:val="Gold"/>'
SQUARE = '<m:dPr><m:begChr m:val="["/><m:endChr m:val="]"/></m:dPr>'
SUM = '<m:naryPr><m:chr m:val="∑"/></m:naryPr>'


@pytest.mark.parametrize(
    ("inside", "text"),
    [
        (m("oMath", "1", m("f", m("num", "1"), m("den", "a+b"))), "1(1/(a+b))"),
        (m("oMath", m("sSup", m("e", "10"), m("sup", "3"))), "10^3"),
        (
            m("oMath", m("rad", m("deg"), m("e", "9")), m("rad", m("deg", "3"), m("e", "8"))),
            "√9[3]√8",
        ),
        (
            m("oMath", m("d", m("e", "a+b")), m("d", SQUARE, m("e", "0"), m("e", "1"))),
            "(a+b)[0|1]",
        ),
        (m("oMath", m("nary", SUM, m("sub", "i=1"), m("sup", "n"), m("e", "i"))), "∑_(i=1)^n i"),
        (
            symbol("Symbol", "F06D") + symbol("Wingdings", "F0FC") + symbol("Other", "F0"),
            "μ✓\ufffd",
        ),
        (m("oMath", m("m", m("mr", m("e", "1"), m("e", "2")), m("mr", m("e", "3")))), "[1 2][3]"),
        (
            m(
                "oMath",
                m("f", '<m:fPr><m:type m:val="noBar"/></m:fPr>', m("num", "n"), m("den", "k")),
            ),
            "(n above k)",
        ),
        (m("oMath", "x", m("f", m("num", "<w:del><m:r><m:t>1</m:t></m:r></w:del>"))), "x"),
        (field('<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>'), "☒"),
        (field('<w:checkBox><w:default w:val="1"/><w:checked w:val="0"/></w:checkBox>'), "☐"),
        (field(f'<w:ddList><w:result w:val="1"/>{PLANS}</w:ddList>'), "Gold"),
        (field(f"<w:ddList>{PLANS}</w:ddList>"), "Basic"),
    ],
)
def test_words_equations_symbols_and_form_fields_are_spelled_out(inside, text):
    assert word(f"<w:p>{inside}</w:p>").text == text


def test_a_row_of_words_that_starts_in_a_later_column_stays_there():
    start = '<w:trPr><w:gridBefore w:val="1"/></w:trPr>'
    cell = "<w:tc><w:p><w:r><w:t>7</w:t></w:r></w:p></w:tc>"
    assert word(f"<w:tbl><w:tr>{start}{cell}{cell}</w:tr></w:tbl>").text == "| 7 | 7"


def test_a_document_that_is_embedded_in_words_is_not_lost_silently():
    assert "embeds" in word("<w:altChunk/>").fault
    assert "embeds" in word("<w:p><w:r><w:t>Cover</w:t></w:r></w:p><w:altChunk/>").warning


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<math><mfrac><mn>1</mn><mrow><mi>a</mi><mo>+</mo><mi>b</mi></mrow></mfrac>", "(1/(a+b))"),
        ("<math><msubsup><mi>x</mi><mn>1</mn><mn>2</mn></msubsup><msqrt><mn>9</mn>", "x_1^2√(9)"),
        ("<ol start=4><li>a<li value=9>b<li>c</ol><ol><li>d</ol>", "4. a\n9. b\n10. c\n\n1. d"),
        (
            "Name<input value=Ada><input type=password value=x><input type=hidden value=y>",
            "Name Ada",
        ),
        ("<input type=radio checked>Yes <input type=radio>No", "☒ Yes ☐ No"),
        ("<select><option>Basic<option selected>Gold</select>", "Basic\n☒ Gold"),
        ("<ol class=loweralpha><li>a</ol><ol type=i><li>b</ol>", "- a\n\n- b"),
        ("<math><msup><!-- x --><mi>x</mi><mn>2</mn></msup>", "x^2"),
        ('<?xml version="1.0"?><title/><p>One</p><script src="a.js"/><p>Two</p>', "One\n\nTwo"),
    ],
)
def test_a_pages_formulas_numbers_and_values_are_spelled_out(markup, text):
    assert read_html(markup.encode()).text == text


@pytest.mark.parametrize(
    ("broken", "whole"),
    [
        ("Do re|sign it", "Do re-sign it"),
        ("An exam|ple of Example and hyphen|ation", "An example of Example and hyphenation"),
        ("A no|te, a note, an x|ray, an X-ray", "A note, a note, an x-ray, an X-ray"),
    ],
)
def test_a_hyphen_at_a_pdfs_line_end_goes_by_the_other_words(broken, whole):
    assert _unbroken(broken.replace("|", "\ufffe")) == whole
