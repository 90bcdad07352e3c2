"""Answer each row of a file, and remember finished rows until all are done."""

import contextlib
import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llamakv
from llamakv.cli import streams
from llamakv.cli.bars import counting_bar
from llamakv.cli.cache import default_folder
from llamakv.cli.decoding import decode
from llamakv.cli.tables import TABLES, WORKBOOKS, read_table
from llamakv.cli.usage import UsageError
from llamakv.core.audience import reworded
from llamakv.core.errors import OutputError
from llamakv.core.waiting import block

_STARTS_AS_JSON = re.compile(r'\s*([{\[]|/[/*]|".*"\r?$)', re.MULTILINE)
_MOST_BYTES = 1 << 30
Prompt = str | list[Any]


def read_rows(
    path: Path, instruction: str, sheet: str | None = None, header_line: int | None = None
) -> dict[int, Prompt]:
    """By line number. The instruction leads, so that all rows share its tokens."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--each {path} cannot be read: {error.strerror}. Name a file.") from None
    if len(data) > _MOST_BYTES:
        raise UsageError(f"{path} is over {_MOST_BYTES >> 30} GiB. Split it.")
    if sheet is not None and path.suffix.lower() not in WORKBOOKS:
        raise UsageError(f"{path} is not a workbook, so it has no sheets. Leave --sheet out.")
    if path.suffix.lower() in TABLES:
        return {
            number: _instructed(json.dumps(record, ensure_ascii=False), instruction)
            for number, record in read_table(path, data, sheet, header_line).items()
        }
    if header_line is not None:
        raise UsageError(f"{path} is not a table, so it has no header. Leave --header-line out.")
    text = decode(data, str(path))
    if path.suffix.lower() == ".json" and (items := _json_list(path, text)) is not None:
        return {n: _instructed(_as_prompt(item), instruction) for n, item in enumerate(items, 1)}
    is_json = path.suffix.lower() in (".jsonl", ".ndjson") or (
        path.suffix.lower() == ".json" and _STARTS_AS_JSON.match(text) is not None
    )
    lines = text.split("\n")
    if not is_json and len(lines) > 1 and all("\t" in line.strip() for line in lines[:2]):
        # Excel saves tab-separated text as .txt.
        streams.report(f"{path} has tabs, but is read as lines. If it is a table, name it .tsv.")
    rows = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            row = _from_json(line, f"Line {number} of {path}") if is_json else line.strip()
            rows[number] = _instructed(row, instruction)
    if not rows:
        raise UsageError(f"{path} has no rows. Put one on each line.")
    return rows


def _json_list(path: Path, text: str) -> list[Any] | None:
    """None for a file with a value on each line, which is often named .json too."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().partition("\n")[0].strip() not in ("[", "{", "[{"):
            return None
        raise UsageError(f"{path} is not JSON: {error}. Correct it there.") from None
    if isinstance(value, list) and value:
        return value
    if isinstance(value, list) or "\n" in text.strip():
        raise UsageError(f"{path} has no list of rows at its top. Save the rows as one JSON list.")
    parts = value.values() if isinstance(value, dict) and "messages" not in value else ()
    has_records = any(isinstance(part, list) and dict in map(type, part) for part in parts)
    if has_records or (parts and all(isinstance(part, dict | list) for part in parts)):
        streams.report(
            f"{path} is read as one row. If it is a table, save its rows as one JSON list, as "
            "pandas does with orient='records'."
        )
    return None


def _from_json(line: str, where: str) -> Prompt:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not JSON: {error}. Put one value on each line.") from None
    return _as_prompt(value)


def _as_prompt(value: object) -> Prompt:
    messages = value.get("messages") if isinstance(value, dict) else value
    if (
        isinstance(messages, list)
        and messages
        and all(isinstance(m, dict) and "role" in m for m in messages)
    ):
        return messages
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _instructed(row: Prompt, instruction: str) -> Prompt:
    if not instruction.strip():
        return row
    if isinstance(row, str):
        return f"{instruction}\n\n{row}"
    return [*row, {"role": "user", "content": instruction}]


class Journal:
    """The finished rows of one command, by their content and by what answered them.

    Between two runs the file may be edited, and so may the model that a name stands for.
    """

    def __init__(self, command: object) -> None:
        self.path = default_folder().with_name("batches") / f"{_digest(command)}.jsonl"
        self.answerer = ""
        """A digest of the model. Rows that another has answered are not found."""
        self._done: dict[str, Any] = {}
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError):  # A run ended in mid-line.
                    key, self._done[key] = json.loads(line)

    @property
    def is_empty(self) -> bool:
        return not self._done

    def get(self, number: int, row: Prompt) -> dict[str, Any] | None:
        return self._done.get(_digest([self.answerer, number, row]))

    @contextlib.contextmanager
    def writer(self) -> Iterator[Callable[[int, Prompt, dict[str, Any]], None]]:
        """The journal is deleted if the block ends without an exception."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.path.open("a", encoding="ascii", buffering=1) as file:
            yield lambda number, row, record: print(
                "\n" + json.dumps([_digest([self.answerer, number, row]), record]), file=file
            )
        self.path.unlink(missing_ok=True)


def _answerer(engine: "llamakv.BlockingEngine") -> str:
    """The weights, and what flags have read from files."""
    from llamakv.api.engine import port_of

    config = engine.config
    weights = block(port_of(engine._inner).weights_digest(config.defaults.get("adapter")))
    return _digest([weights.hex(), config.chat_template, repr(config.reply_format)])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()[:32]


def answer_each(engine: "llamakv.BlockingEngine", rows: dict[int, Prompt], journal: Journal) -> int:
    """Print a line of JSON for each row, in order. Returns the exit status."""
    journal.answerer = _answerer(engine)
    ready = {n: record for n, row in rows.items() if (record := journal.get(n, row)) is not None}
    todo = [n for n in rows if n not in ready]
    unprinted = list(reversed(rows))
    failed = 0
    if ready:
        streams.report(f"Resuming: {len(ready):,} of {len(rows):,} rows are done.")
    elif not journal.is_empty:
        streams.report("The model or the rows have changed since the last run. Starting over.")

    def show() -> None:
        while unprinted and unprinted[-1] in ready:
            streams.write(json.dumps(ready.pop(unprinted.pop()), ensure_ascii=False) + "\n")

    with engine.chat("?", max_tokens=1, cache=False):
        pass  # A bad flag, such as a regex, fails here once, and not in every row.
    typed = "schema" in engine.config.defaults
    answers = engine.map((rows[n] for n in todo), ordered=False)
    with journal.writer() as keep, _bar(len(rows), len(ready)) as advance, answers:
        show()
        for row in answers:
            number = todo[row.index]
            ready[number] = {"line": number, **_record(row, typed)}
            if row.error is None:
                keep(number, rows[number], ready[number])
            failed += row.error is not None
            advance()
            show()
    if failed:
        streams.report(f"{failed:,} of {len(rows):,} rows failed. Their lines hold an 'error'.")
    return int(failed > 0)


def _record(row: "llamakv.Row", typed: bool) -> dict[str, Any]:
    if row.result is None:
        partial = {"text": row.error.result.text} if isinstance(row.error, OutputError) else {}
        cause = str(row.error).encode(errors="replace").decode()  # It may quote half a character.
        return {"error": reworded(cause, "terminal"), **partial}
    cut = {"cut_off": True} if row.result.finish_reason == "length" else {}
    return {"result": row.result.parsed if typed else row.result.text, **cut}


@contextlib.contextmanager
def _bar(total: int, done: int) -> Iterator[Callable[[], None]]:
    """Rows on the same terminal show the progress themselves, and would tear a bar."""
    if not streams.can_draw(sys.stderr) or sys.stdout.isatty():
        yield lambda: None
        return
    with counting_bar("Answering", "rows") as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda: bar.advance(task)
