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


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def field(data):
    return f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar></w:r>'


PLANS = '<w:listEntry w:val="Basic"/><w:listEntry w:val="Gold"/>'
SQUARE = '<m:dPr><m:begChr m:val="["/><m:endChr m:val="]"/></m:dPr>'
RAISED, IN_SYMBOL = '<w:vertAlign w:val="superscript"/>', '<w:rFonts w:ascii="Symbol"/>'
LOG = m("sSub", m("e", "log"), m("sub", "2"))
SUM = '<m:naryPr><m:chr m:val="∑"/></m:naryPr>'


@pytest.mark.parametrize(
    ("inside", "text"),
    [
        (m("oMath", "1", m("f", m("num", "1"), m("den", "a+b"))), "1(1/(a+b))"),
        (m("oMath", m("sSup", m("e", "10"), m("sup", "3"))), "10^3"),
        (
            m("oMath", m("rad", m("deg"), m("e", "9")), m("rad", m("deg", "3"), m("e", "8"))),
            "√9 [3]√8",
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
        (m("oMath", LOG, "8+", m("func", m("fName", LOG), m("e", "4"))), "log_2 8+log_2 4"),
        (m("oMath", m("limLow", m("e", "lim"), m("lim", "n→0")), "1"), "lim_(n→0)1"),
        (m("oMath", m("acc", m("e", "x")), "-", m("bar", m("e", "x"))), "x\u0302-x\u0305"),
        (m("oMathPara", m("oMath", "x=1"), m("oMath", "2y=3")), "x=1\n2y=3"),
        (run("5") + run("m \uf057 ≤ 2÷", IN_SYMBOL), "5μ Ω ≤ 2÷"),
        (run("10") + run("-", RAISED) + run("1", RAISED) + run("2", RAISED), "10^-12"),
        (run("10") + run("", RAISED) + run("6", RAISED), "10^6"),
        (run("2", RAISED) + f"<w:ins>{run(' 10')}</w:ins>" + run("6", RAISED), "^2 10^6"),
        (run("2") + run("n", RAISED) + run("d", RAISED), "2nd"),
        (run("1") + run("st", RAISED) + run("2") + run("n", RAISED), "1st2^n"),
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
        ("<math><msubsup><mi>x</mi><mn>1</mn><mn>2</mn></msubsup><msqrt><mn>9</mn>", "x_1^2 √(9)"),
        ("<math><munderover><mo>∑</mo><mn>1</mn><mn>10</mn></munderover><mi>i</mi>", "∑_1^10 i"),
        ("<math><msub><mi>log</mi><mn>2</mn></msub><mn>8</mn>", "log_2 8"),
        ("<math><mn>2</mn><mfenced close=]><mn>3</mn><mn>4</mn></mfenced>", "2(3,4]"),
        ("10<sup>1.5</sup> 10<sup>\u20133</sup> 2<sup>nd</sup>", "10^1.5 10^\u20133 2nd"),
        ("<math><mover><mi>v</mi><mo>→</mo></mover>", "v→"),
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
        ("No|te, note: COVID|19, Jean|Paul, AL|SO", "Note, note: COVID-19, Jean-Paul, ALSO"),
        ("A no|te, a note, an x|ray, an X-ray", "A note, a note, an x-ray, an X-ray"),
    ],
)
def test_a_hyphen_at_a_pdfs_line_end_goes_by_the_other_words(broken, whole):
    assert _unbroken(broken.replace("|", "\ufffe")) == whole
