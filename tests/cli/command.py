"""Run the real command in a subprocess."""

import json
import os
import re
import subprocess
import sys

import pexpect

# Importing llama_cpp opens the null device twice, and never closes it.
_LEAK = f"ignore:unclosed file <_io.TextIOWrapper name={os.devnull!r}:ResourceWarning"
COMMAND = [sys.executable, "-W", "error", "-W", _LEAK, "-m", "llamakv"]
STEADY = ["--n-threads", "1", "--temperature", "0"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
REFUSE_AND_SHOW = "{{ raise_exception(messages | map(attribute='content') | list | tojson) }}"
"""A chat template that fails, with the messages that reached it as the error."""


def llamakv(*arguments, stdin=b""):
    done = subprocess.run([*COMMAND, *arguments], input=stdin, capture_output=True, timeout=240)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def only(text):
    """Flags that make a tiny model write nothing but these bytes."""
    return ["--logit-bias", json.dumps(dict.fromkeys(text, 1000))]


def turns(stderr):
    """The prompt, cached and generated tokens of each turn."""
    found = re.findall(r"([\d,]+) prompt tokens \(([\d,]+) cached\), ([\d,]+) generated", stderr)
    return [tuple(int(number.replace(",", "")) for number in turn) for turn in found]


def finish(child):
    """The exit status of a command in a terminal, and what it wrote since the last `expect`."""
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus, child.before
