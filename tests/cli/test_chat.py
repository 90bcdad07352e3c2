"""`llamakv chat`."""

import pytest

from llamakv import InvalidRequestError
from llamakv.cli.chat_input import command_in, joined, unquoted
from tests.cli.command import STEADY, finish, llamakv, only, turns

# prompt_toolkit turns bracketed paste on once it has the terminal in raw mode.
READY = b"\x1b[?2004h"


def test_piped_turns_build_on_each_other_and_an_overflow_loses_none(tiny):
    lines = ["Hi", "", "Hi", "x" * 300, "Hi", "/reset", "Hi", "/exit", "Hi"]
    status, out, err = llamakv(
        *("chat", tiny, *STEADY, *only(b"a"), "--max-tokens", "4", "--n-ctx", "256"),
        stdin="\r\n".join(lines).encode("utf-16"),
    )
    assert (status, out) == (1, "aaaa\n" * 4)
    first, second, after_overflow, after_reset = turns(err)
    assert second[1] >= first[0] > first[1] == 0
    assert after_overflow[0] - second[0] == second[0] - first[0] > 0
    assert after_reset[0] == first[0]
    assert "--n-ctx is 256. Raise --n-ctx, or shorten the prompt. The conv" in err
    assert "The conversation is kept" in err
    assert "tokens/s" in err
    assert "\x1b" not in err


def test_commands_are_never_sent_and_a_saved_chat_goes_on_from_its_cache(
    tiny, tmp_path, open_engine
):
    saved, last, notes = (tmp_path / name for name in ("my chat", "last", "notes.txt"))
    notes.write_text("Mine.")
    lines = [
        *('/system """Be', 'brief."""', '"""', "One", "", "/bye", '"""', f"/save '{saved}'"),
        *("/sytem Shout.", "/set parameter x 1", "/", "/save", f"/save {notes}", f"/load {notes}"),
        *('/system ""', "/clear", "/system", "/help", f"/load {saved}", "/etc/hosts is?"),
        *(f"/save {last}", "/BYE", "Unsent"),
    ]
    status, out, err = llamakv(
        *("chat", tiny, *STEADY, *only(b"a"), "--max-tokens", "2", "--cache-dir-size", "0"),
        stdin="\r\n".join(lines).encode(),
    )
    assert (status, out, notes.read_text()) == (1, "aa\n" * 2, "Mine.")
    said = [message["content"] for message in open_engine(tiny).load_conversation(last).messages]
    assert said == ["Be\nbrief.", "One\n\n/bye", "aa", "/etc/hosts is?", "aa"]
    first, second = turns(err)
    assert second[1] > first[0]
    assert (err.count("llamakv: "), err.count("is not a command")) == (6, 3)
    for words in ("Did you mean /system?", "no system message", "/load FILE", "Loaded 3 messages"):
        assert words in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--timeout", "0.05", "--ignore-eos", "--max-tokens", "60000"), "within its timeout"),
        (("--schema", '{"type": "object", "required": ["a"]}', "--max-tokens", "1"), "cut off"),
    ],
)
def test_a_reply_that_fails_does_not_end_the_chat(tiny, flags, cause):
    status, _, err = llamakv("chat", tiny, *STEADY, *flags, stdin=b"Hi\n/system\n")
    assert status == 1
    assert err.index(cause) < err.index("There is no system message")


def test_quotes_hold_code_that_has_quotes_and_must_be_closed():
    code = ["def f():", '    """Adds.', '    """', '    """Again."""', "    pass"]
    entered = [*joined(['"""', *code, '"""', '"""/no_think"""', '"""Doc.""" is?', "/* C */"])]
    assert [*map(unquoted, entered)] == ["\n".join(code), "/no_think", *entered[2:]]
    assert [*map(command_in, entered)] == [None] * 4
    with pytest.raises(InvalidRequestError, match="was not sent"):
        list(joined(['"""', "Half"]))


def test_ctrl_c_keeps_what_was_shown_and_the_up_arrow_recalls_a_message(tiny, terminal, tmp_path):
    child = terminal(
        "chat",
        tiny,
        *STEADY,
        *only(b"Z"),
        "--cache-dir-size",
        "0",
        "--no-trial-run",
        HOME=str(tmp_path),
    )

    def stopped_turn(keys):
        child.expect_exact(READY)
        child.send(keys)
        child.expect("Z")
        child.sendintr()
        child.expect("stopped")
        assert b"\x1b[2m" in child.before, "the summary is dim"
        [(prompt, cached, generated)] = turns(child.before.decode())
        return prompt, cached, generated, 1 + child.before.count(b"Z")

    first, _, generated, shown = stopped_turn("[/red] Hi\r")
    child.expect_exact(READY)
    child.send("discarded\x03")
    child.expect_exact(READY)
    child.send("\x1b[A")
    child.expect_exact("[/red] Hi")
    child.send("\x15/nope\r")
    child.expect("/nope is not a command")
    second, cached, _, _ = stopped_turn("[/red] Hi\r")

    # Each Z is one token, and two more close the turn. Ctrl-C may flush the terminal's last Zs.
    assert shown <= second - 2 * first - 2 <= generated
    assert cached >= first
    child.expect_exact(READY)
    child.send("/reset\r")
    # Quotes, Alt-Enter and a paste each give one message of two lines, as long as the first.
    for keys in ('"""[/red]\rHi"""\r', "[/red]\x1b\rHi\r", "\x1b[200~[/red]\rHi\x1b[201~\r"):
        assert stopped_turn(keys)[0] == first
        child.expect_exact(READY)
        child.send("/reset\r")
    child.expect_exact(READY)
    child.sendeof()
    assert finish(child)[0] == 0
    folders = {path.parent.name for path in tmp_path.rglob("*") if path.is_file()}
    assert folders <= {"fingerprints", "probed", "sized"}, "only notes on the model and machine"
