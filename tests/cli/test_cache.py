import os
import re
from pathlib import Path

import pytest

from tests.cli.command import STEADY, finish, llamakv, turns

SHOW = "{% if messages[-1].content == 'show' %}{{ raise_exception(messages[0].content | tojson) }}"
SHOW += "{% endif %}{% for m in messages %}{{ m.content }}|{% endfor %}"


def listed():
    status, out, err = llamakv("cache")
    assert (status, err) == (0, "")
    return re.findall(r"^ +\d+ +([\d,]+) .* (\w+) +tiny.gguf", out, re.MULTILINE)


def test_the_commands_keep_a_disk_cache_that_can_be_looked_after(tiny):
    def cached(*flags):
        _, _, err = llamakv("chat", tiny, *STEADY, "--max-tokens", "1", *flags, stdin=b"7" * 600)
        return turns(err)[0][1]

    assert [cached(), cached(), cached("--cache-dir-size", "0"), cached("--cache-salt", "a")] == [
        0,
        613,
        0,
        0,
    ]
    assert sorted((tokens, salt == "none") for tokens, salt in listed()) == [
        ("614", False),
        ("614", True),
    ]
    assert llamakv("cache", "clear", "--cache-salt", "a")[0] == 0
    assert llamakv("cache", "prune", "300kB")[0] == 0
    assert listed() == [("512", "none")]
    assert llamakv("cache", "verify") == (0, "Checked 2 chunks. Removed 0 damaged ones.\n", "")
    os.truncate(next(Path(os.environ["LLAMAKV_CACHE_DIR"]).glob("*/chunks/*/*")), 9)
    assert llamakv("cache", "verify")[:2] == (1, "Checked 2 chunks. Removed 1 damaged ones.\n")
    assert llamakv("cache", "clear")[0] == 0
    assert not list(Path(os.environ["LLAMAKV_CACHE_DIR"]).glob("*/chunks/*/*"))


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["cache", "prune", "some"], 2, "not a size"),
        (["cache", "prune", "500"], 2, "not a size"),
        (["cache", "clear", "--cache-salt", "typo"], 0, "Nothing is stored"),
        (["ask", "model", "--docs", "notes", "why"], 2, "before --docs"),
        (["cache", "clear", "--cache-dir", "nowhere"], 1, "holds no cache"),
        (["ask", "model", "why", "--docs", "nowhere"], 2, "does not exist"),
        (["ask", "model", "why", "--docs", os.devnull], 2, "no text"),
        (["ask", "model", "why", "--embedder", "other"], 2, "Pass --docs too"),
    ],
)
def test_a_mistake_is_named(arguments, status, words):
    done = llamakv(*arguments)
    assert (done[0], words in done[2]) == (status, True)


def test_documents_read_the_same_however_they_were_saved_and_binary_ones_are_skipped(
    tiny, tmp_path
):
    folder, text = tmp_path / "docs", "café \u2013 one\ntwo"
    (folder / "sub").mkdir(parents=True)
    (folder / ".git").mkdir()
    for name in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        (folder / "sub" / name).write_bytes(text.replace("\n", "\r\n").encode(name))
    (folder / "logo.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    (folder / ".git" / "config").write_text("secret")
    (tmp_path / "alone.txt").write_text(text, "utf-8")
    paths = [folder, tmp_path / "alone.txt", folder]
    _, _, err = llamakv("ask", tiny, "show", "--docs", *paths, "--chat-template", SHOW)
    assert err.count(text.replace("\n", "\\n")) == err.count("document name") == 5
    assert "sub/cp1252" in err
    assert f"Skipping {folder / 'logo.png'}: it is not a text file." in err


def test_reading_documents_shows_a_bar_and_is_done_once(terminal, tiny, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("7" * 3000)
    arguments = ["ask", tiny, "Why?", "--docs", str(notes), "--max-tokens", "2", *STEADY]
    status, shown = finish(terminal(*arguments))
    assert (status, b"Reading" in shown) == (0, True)
    before = listed()
    assert llamakv(*arguments)[0] == 0
    assert listed() == before != []
