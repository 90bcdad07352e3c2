"""The path of a request in docs/architecture.md is the one that a request takes."""

import re
import sys
import threading
from pathlib import Path

import llamakv
from llamakv.core.threads import spawn

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text(encoding="utf-8")
ROOT = Path(llamakv.__file__).parent
THREADS = {"Caller's": "caller", "Prompts": "llamakv-prompts", "Worker": "llamakv-worker"}


def test_each_function_of_the_path_runs_on_its_thread(open_engine):
    rows = re.findall(r"^\| \d+ \| ?(.*?) \| `(.*?)` \| `(.*?)`", PAGE, re.MULTILINE)
    assert 10 < len(rows) <= 20
    ran = set()

    def note(frame, *_):
        name = frame.f_code.co_qualname.removesuffix(".__post_init__")
        ran.add((threading.current_thread().name, frame.f_code.co_filename, name))

    engine = open_engine()
    threading.setprofile(note)  # For the caller's thread, and those that its call starts.
    engine.run(sys.setprofile, note)
    try:
        spawn("caller", lambda: engine.chat("Hello", max_tokens=3).result()).result()
    finally:
        threading.setprofile(None)
        engine.run(sys.setprofile, None)
    expected, thread = set(), None
    for named, file, function in rows:
        thread = THREADS[named] if named else thread
        expected.add((thread, str(ROOT / file), function))
    assert expected - ran == set()


def test_every_file_that_it_names_exists():
    names = re.findall(r"`(\w+/[\w/]+\.py)`", PAGE)
    assert [n for n in names if not (ROOT / n).exists() and not (ROOT.parent / n).exists()] == []
