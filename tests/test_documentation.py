"""Every example, and every Python snippet of the manual, runs on the real model."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from benchmarks.sdist import CACHE
from llamakv import EngineConfig, RequestOptions

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text(encoding="utf-8")
VOICE = ROOT / "examples/voice.py"
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {VOICE})
SNIPPETS = {
    f"{page.name}-{n}": code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "models/README.md")
    for n, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


def output_of(*arguments, cwd=None):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, cwd=cwd)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return lambda path: output_of("-m", "tests.seeding", path, cwd=tmp_path)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_each_example_answers_and_reuses_tokens(path, run_script):
    cached, total = re.findall(r"\[(\d+) of (\d+) tokens cached\]", run_script(path))[-1]
    assert int(cached) > 0.3 * int(total)


@pytest.mark.parametrize("name", SNIPPETS)
def test_each_snippet_runs_and_prints(name, tmp_path, run_script):
    (tmp_path / "snippet.py").write_text(SNIPPETS[name], encoding="utf-8")
    assert run_script("snippet.py").strip()


def test_a_script_samples_alike_in_every_run(tiny_model, tmp_path, run_script):
    (tmp_path / "draws.py").write_text(f"""
from llamakv import BlockingEngine
with BlockingEngine({str(tiny_model())!r}, n_threads=1, trial_run=False) as engine:
    for _ in range(2):
        print(engine.complete([1], max_tokens=20, ignore_eos=True).result().token_ids)
""")
    first, second = (run_script("draws.py").splitlines() for _ in range(2))
    assert first == second
    assert first[0] != first[1]


def voice_python():
    """A Python with the example's packages too, which are too heavy for the project's own."""
    folder, needs = CACHE / "voice", ROOT / "examples/voice-requirements.txt"
    if not (done := folder / needs.name).exists() or done.read_text() != needs.read_text():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run(
            [folder / "bin/pip", "install", "-q", "--no-compile", "-r", needs], check=True
        )
        shutil.copy(needs, done)
    link = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    (next(folder.glob("lib/*/site-packages")) / "project.pth").write_text(link)
    return folder / "bin/python"


@pytest.mark.timeout(1500)
def test_the_voice_agent_hears_is_interrupted_and_answers():
    done = subprocess.run([voice_python(), VOICE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    turns = r"User: .*Mars.*interrupted after (\d+) characters]\nAgent: (.*?)\ntranscript \d+ ms"
    found = re.search(rf"{turns}.*User: .*Agent: .*Paris.*tokens cached", done.stdout, re.DOTALL)
    assert found, done.stdout
    assert len(found[2]) == int(found[1]) > 0


def test_the_readmes_first_command_answers(monkeypatch):
    monkeypatch.delenv("LLAMAKV_ISA")
    command = re.search(r"^uv run (llamakv ask .*)$", README, re.MULTILINE)[1]
    assert (
        len(output_of("-m", *shlex.split(command), "--stop", ".", "--temperature", "0").split()) > 3
    )


def test_every_option_is_documented():
    page = (ROOT / "docs/options.md").read_text(encoding="utf-8")
    options = [*EngineConfig.model_fields, *RequestOptions.__annotations__]
    assert [name for name in options if f"`{name}`" not in page] == []


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "models/README.md"):
        for path, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / path if path else page
            text = target.read_text("utf-8") if anchor and target.exists() else ""
            headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
