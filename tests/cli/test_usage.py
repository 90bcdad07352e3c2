"""Help, the version, and command lines that are refused."""

import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.cli.command import llamakv


def test_the_installed_script_prints_the_version():
    script = Path(sysconfig.get_path("scripts"), "llamakv")
    assert subprocess.check_output([script, "--version"], text=True).strip() == version("llamakv")


def test_help_lists_the_flags_without_importing_llama_cpp():
    command = [sys.executable, "-X", "importtime", "-m", "llamakv", "chat", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {"llama_cpp", "huggingface_hub", "prompt_toolkit"}
    for text in ("--n-ctx", "--no-thinking", "repo[:quant][@revision]"):
        assert text in done.stdout
    assert "](" not in done.stdout  # The links of the options' docstrings.


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "words"),
    [
        (["Hi", "--temprature", "0"], b"", 2, "--temperature"),
        (["Hi", "--top-p", "7"], b"", 2, "Bad --top-p"),
        (["Why", "not?"], b"", 2, "quotes"),
        ([], b" \r\n", 2, "The prompt is empty"),
        (["Hi"], b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", 1, "binary"),
        (["Hi"], b"", 1, "[red]missing.gguf"),
    ],
)
def test_a_refusal_is_one_line_and_comes_before_the_model_is_read(arguments, stdin, status, words):
    actual, out, err = llamakv("ask", "./[red]missing.gguf", *arguments, stdin=stdin)
    assert (actual, out, err.count("\n")) == (status, "", 1)
    assert words in err


def test_a_question_in_the_models_place_is_named():
    status, _, err = llamakv("ask", "Why is the sky blue?")
    assert status == 2
    assert "The model is missing" in err
