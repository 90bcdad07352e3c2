"""`llamakv ask`."""

import json
import signal
import subprocess
from pathlib import Path

from tests.cli.command import COMMAND, PIPES, REFUSE_AND_SHOW, STEADY, finish, llamakv, only


def test_a_real_model_answers_about_piped_text():
    status, out, err = llamakv(
        *("ask", "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the name of the cat?"),
        *(*STEADY, "--max-tokens", "100", "--stop", "."),
        stdin="Anna has a cat. The name of the cat is Biscuit.\r\n".encode("utf-16"),
    )
    assert (status, err) == (0, "")
    assert "Biscuit" in out


def test_a_pipe_gets_the_exact_answer_and_stderr_says_that_it_was_cut_off(tiny):
    status, out, err = llamakv(
        "ask", tiny, *STEADY, *only(b"\x1b"), "--max-tokens", "3", stdin=b"Hello"
    )
    assert (status, out) == (0, "\x1b\x1b\x1b\n")
    assert err == "llamakv: The answer was cut off at --max-tokens 3.\n"


def test_a_terminal_gets_a_load_bar_and_neither_escapes_nor_what_it_cannot_encode(tiny, terminal):
    flags = [*only(b"\x1b\xff"), "--frequency-penalty", "2", "--max-tokens", "40"]
    status, shown = finish(terminal("ask", tiny, "Hi", *STEADY, *flags, PYTHONIOENCODING="ascii"))
    assert status == 0
    assert b"Loading" in shown
    assert shown.count(b"\\x1b") > 10
    assert b"?\\x1b" in shown


def test_a_slow_producer_is_waited_for_and_its_text_precedes_the_prompt(tiny, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(REFUSE_AND_SHOW, "utf-8-sig")
    flags = ["--chat-template", template, "--system", "- [/red] Be brief."]
    with subprocess.Popen([*COMMAND, "ask", tiny, "Why?", *STEADY, *flags], **PIPES) as child:
        assert b"Waiting for standard input" in child.stderr.readline()
        out, err = child.communicate(b"One\r\nTwo\r\n")
    assert (child.returncode, out, err.count(b"\n")) == (1, b"", 1)
    assert json.dumps(["- [/red] Be brief.", "One\nTwo\n\nWhy?"]) in err.decode()


def test_a_closed_pipe_ends_it_quietly(tiny):
    command = [*COMMAND, "ask", tiny, "Hi", *STEADY, *only(b"a")]
    with subprocess.Popen(command, **PIPES) as child:
        child.stdin.close()
        assert child.stdout.read(1) == b"a"
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)


def test_ctrl_c_ends_an_answer_with_130(tiny, terminal):
    child = terminal("ask", tiny, "Hi", *STEADY, *only(b"a"))
    child.expect("aaaa")
    child.sendintr()
    status, shown = finish(child)
    assert status == 130
    assert b"Traceback" not in shown


def test_ctrl_c_ends_loading_with_130(tiny, hub, terminal):
    hub.publish("acme/tiny", {"tiny-Q4_K_M.gguf": Path(tiny).read_bytes()})
    hub.stall = "tiny-Q4_K_M.gguf"
    child = terminal("ask", "acme/tiny", "Hi")
    child.expect("Downloading")
    assert hub.stalled.wait(60)
    child.kill(signal.SIGINT)
    status, shown = finish(child)
    assert status == 130
    assert b"Traceback" not in shown
    assert b"\x1b[?25h" in shown, "the cursor is shown again"
    assert hub.hung_up.wait(60)


def test_verbose_shows_the_log_and_a_full_context_names_its_flag(tiny):
    flags = ["--verbose", "--n-ctx", "256", "--n-gpu-layers", "-1", *only(b"a")]
    status, out, err = llamakv("ask", tiny, "Hi", *STEADY, *flags)
    assert (status, set(out)) == (0, {"a", "\n"})
    assert "INFO llamakv.llama_cpp: " in err
    assert "the context is full at 256 tokens" in err


def test_a_broken_template_is_reported_once(tiny):
    status, out, err = llamakv("ask", tiny, "Hi", *STEADY, "--chat-template", "{% bad %}")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "unknown tag 'bad'" in err
