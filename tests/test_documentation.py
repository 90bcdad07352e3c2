"""Every example, and every Python snippet of the manual, runs on the real model."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from llamakv import EngineConfig, RequestOptions

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text(encoding="utf-8")
SNIPPETS = {
    f"{page.name}-{n}": code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "models/README.md")
    for n, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


def output_of(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_each_example_answers_and_reuses_tokens(path):
    cached, total = re.findall(r"\[(\d+) of (\d+) tokens cached\]", output_of(path))[-1]
    assert int(cached) > 0.3 * int(total)


@pytest.mark.parametrize("name", SNIPPETS)
def test_each_snippet_runs_and_prints(name):
    assert output_of("-c", SNIPPETS[name]).strip()


def test_the_readmes_first_command_answers():
    command = re.search(r"^uv run (llamakv ask .*)$", README, re.MULTILINE)[1]
    assert (
        len(output_of("-m", *shlex.split(command), "--stop", ".", "--temperature", "0").split()) > 3
    )


def test_every_option_is_documented():
    page = (ROOT / "docs/options.md").read_text(encoding="utf-8")
    options = [*EngineConfig.model_fields, *RequestOptions.__annotations__]
    assert [name for name in options if f"`{name}`" not in page] == []
