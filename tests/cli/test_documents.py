import os
from pathlib import Path

from llamakv import Source
from llamakv.cli.documents import describe
from tests.api.documents.samples import RERANKER, filler, settle
from tests.cli.command import STEADY, llamakv


def test_a_large_folder_is_searched_and_its_index_kept_until_the_cache_is_cleared(tiny, tmp_path):
    (folder := tmp_path / "docs").mkdir()
    for name, text in filler().items():
        (folder / name).write_text(text)
    (folder / "today.txt").write_text("Roses.\fLunch is served at 12:30 pm every day.\f")
    (folder / "old.txt").write_bytes("Café".encode("cp1252"))
    settle()
    ask = [
        "ask",
        tiny,
        "What time is lunch?",
        "--docs",
        folder,
        "--n-ctx",
        "2048",
        "--max-tokens",
        "1",
        *STEADY,
    ]

    status, out, err = llamakv(*ask)
    assert (status, "Sources" in out, "Windows-1252" in err) == (0, False, True)
    assert err.endswith("Sources: today.txt (page 2)\n")
    (index,) = Path(os.environ["LLAMAKV_CACHE_DIR"]).glob("llamakv-documents/*")

    (folder / "a.md").write_text("Lunch time, what a lunch time it is!")
    status, _, err = llamakv(*ask, "--reranker", RERANKER)
    assert (status, "Windows-1252" in err) == (0, False)  # That file was not read again.
    assert err.endswith("Sources: today.txt (page 2), a.md\n")  # By words, a.md is first.

    assert "1 saved index" in llamakv("cache", "clear")[1]
    assert not index.exists()


def test_sources_are_named_once_each_on_one_line():
    places = [("b\n.pdf", 7), ("a.md", None), ("b\n.pdf", 2), ("a.md", None), ("b\n.pdf", 7)]
    sources = [Source(document=name, text="", start=0, end=0, page=page) for name, page in places]
    assert describe(sources) == "Sources: b .pdf (pages 7, 2), a.md"
    assert "--embedder" in describe([])
