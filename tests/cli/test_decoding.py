"""Text as people save it."""

import gzip
import io
import sys

import pytest

from llamakv import InvalidRequestError
from llamakv.cli import stdin
from llamakv.cli.decoding import decode

TEXT = "“CAFÉ” costs 5 €.\n\n\tDéjà vu, naïve reader?\n"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_way_to_save_a_text_reads_the_same(encoding, newline, capsys):
    assert decode(TEXT.replace("\n", newline).encode(encoding), "It") == TEXT
    assert ("Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lines_read_the_same_too(encoding, monkeypatch):
    pipe_in(monkeypatch, "Déjà vu\r\n5 €\r\n".encode(encoding))
    assert [line for line in stdin.read_lines() if line] == ["Déjà vu", "5 €"]


@pytest.mark.parametrize(
    "text", ["", "5 €\n", "ÀÉÎ", "a±b ≤ ∑ → ∞ ░░▒▒", "# coding: latin-1\ncafé", "😀", "日本"]
)
@pytest.mark.parametrize("start", ["", "\x1b[1m", "é", "kern½e│ "])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_short_and_odd_utf_8_is_taken_for_nothing_else(text, start, encoding, capsys):
    assert decode((start + text).encode(encoding), "It") == start + text
    assert not capsys.readouterr().err


@pytest.mark.parametrize("data", [TEXT.encode("utf-16-le"), TEXT.encode("utf-16-be")])
def test_text_whose_encoding_cannot_be_told_is_refused_and_not_garbled(data):
    with pytest.raises(InvalidRequestError, match="Save it as UTF-8"):
        decode(data, "It")


def test_another_code_page_is_never_misread_in_silence(capsys):
    decode("Привет, как дела? Это обычный русский текст.".encode("cp1251"), "It")
    assert "It is not valid UTF-8. Reading it as Windows-1252." in capsys.readouterr().err


def test_a_stray_byte_in_utf_8_is_never_passed_over_in_silence(capsys):
    assert decode("日本語 ".encode() + b"caf\xe9", "It").endswith(" café")
    assert "not valid UTF-8" in capsys.readouterr().err


def test_a_coloured_log_is_text():
    assert decode(b"\x1b[31mFAILED\x1b[0m\n" * 9, "It").count("FAILED") == 9


@pytest.mark.parametrize(
    "data",
    [gzip.compress(TEXT.encode(), mtime=0), bytes(64), bytes(range(1, 256)), b"\xff\xfe\x00\xd8a"],
)
def test_binary_is_refused(data):
    with pytest.raises(InvalidRequestError, match="It is binary"):
        decode(data, "It")


def test_more_input_than_any_context_holds_is_refused(monkeypatch):
    pipe_in(monkeypatch, b"y\n" * (33 << 20))
    with pytest.raises(InvalidRequestError, match="over 64 MiB"):
        stdin.read_all()
