import json
import signal
import subprocess

import pexpect
import pytest

from llamakv.cli.each import Journal, answer_each
from tests.cli.command import COMMAND, PIPES, STEADY, finish, llamakv, only
from tests.tiny_models import write_tiny

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def test_each_row_gets_a_typed_line_or_its_own_error(tiny, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    rows = ['"a"', "", '{"id": 1}', json.dumps("b" * 600), '[{"role": "user", "content": "c"}]']
    (tmp_path / "rows.jsonl").write_text("\r\n".join(rows), encoding="utf-8-sig")
    files = ["--each", tmp_path / "rows.jsonl", "--schema", tmp_path / "schema.json"]
    status, out, err = llamakv(
        "ask", tiny, "Is it?", *files, "--n-ctx", "256", "--no-thinking", *STEADY
    )
    records = [json.loads(line) for line in out.splitlines()]
    assert (status, [record["line"] for record in records]) == (1, [1, 3, 4, 5])
    assert [list(record.get("result", ())) for record in records] == [["ok"], ["ok"], [], ["ok"]]
    assert "--n-ctx is 256" in records[2]["error"]
    assert "1 of 4 rows failed" in err


def test_a_killed_run_resumes_and_prints_every_row_once(tiny, tmp_path):
    (tmp_path / "rows.txt").write_text("".join(f"row {n}\n" for n in range(60)))
    flags = [
        "--parallel",
        "1",
        "--max-tokens",
        "150",
        "--cache-dir-size",
        "0",
        *only(b"abc"),
        *STEADY,
    ]
    arguments = ["ask", tiny, "--each", str(tmp_path / "rows.txt"), *flags]
    with subprocess.Popen([*COMMAND, *arguments], **PIPES) as first:
        line = first.stdout.readline().decode()
        first.send_signal(signal.SIGKILL)
    status, out, err = llamakv(*arguments)
    assert (status, "Resuming: " in err, out.startswith(line)) == (0, True, True)
    assert [json.loads(line)["line"] for line in out.splitlines()] == list(range(1, 61))
    assert not list(tmp_path.glob("batches/*"))


def test_a_terminal_gets_a_bar_while_rows_go_to_a_file(tiny, tmp_path):
    (tmp_path / "rows.txt").write_text("a\nb\n")
    command = [*COMMAND, "ask", tiny, "--each", "rows.txt", "--max-tokens", "2"]
    shell = ["-c", 'TERM=xterm "$@" > out.jsonl', "sh", *command]
    status, shown = finish(pexpect.spawn("sh", shell, cwd=tmp_path, timeout=120))
    assert (status, b"Answering" in shown, b"2/2" in shown) == (0, True, True)
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 2


def test_a_bad_constraint_fails_once(tiny, tmp_path):
    (tmp_path / "rows.txt").write_text("a\nb\n")
    status, out, err = llamakv("ask", tiny, "--each", tmp_path / "rows.txt", "--regex", "(")
    assert (status, out, err.count("cannot be compiled")) == (1, "", 1)


def test_rows_from_other_weights_are_answered_again(open_engine, tmp_path, monkeypatch, capsys):
    def run(kind, *, interrupted):
        write_tiny(kind, tmp_path / "new.gguf").replace(tmp_path / "model.gguf")
        options = {"trial_run": False, "defaults": {"max_tokens": 8, "temperature": 0}}
        with (
            open_engine(tmp_path / "model.gguf", **options) as engine,
            monkeypatch.context() as patch,
        ):
            if not interrupted:
                answer_each(engine, {1: "a", 2: "b"}, Journal("the same command"))
                return capsys.readouterr()
            patch.setattr("llamakv.cli.streams.write", lambda text: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                answer_each(engine, {1: "a"}, Journal("the same command"))
        return None

    clean = run("gemma3", interrupted=False)
    run("llama", interrupted=True)
    mixed = run("gemma3", interrupted=False)
    assert (mixed.out, "Starting over" in mixed.err) == (clean.out, True)
