"""`llamakv chat`."""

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
    assert "n_ctx is 256" in err
    assert "The conversation is kept" in err
    assert "tokens/s" in err
    assert "\x1b" not in err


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
    child.sendeof()
    assert finish(child)[0] == 0
    assert list(tmp_path.iterdir()) == []
