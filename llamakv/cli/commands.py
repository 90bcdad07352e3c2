"""The commands and their arguments."""

import os
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import llamakv
from llamakv.cli import cache, doctor, documents, models, stdin, streams
from llamakv.cli.bars import progress_bars
from llamakv.cli.chat import converse
from llamakv.cli.decoding import decode
from llamakv.cli.each import Journal, answer_each, read_rows
from llamakv.cli.flags import Verbose, make_engine_config, with_option_flags
from llamakv.cli.log import show_log
from llamakv.cli.serve import serve
from llamakv.cli.summary import why_cut_off
from llamakv.cli.usage import UsageError, make_app
from llamakv.core.config import EngineConfig
from llamakv.core.progress import LoadMonitor

app = make_app("llamakv", "Run GGUF language models, and compute no token twice.")
app.command(cache.app)
doctor.register(app)
models.register(app)
app.command(serve)

Model = Annotated[
    str,
    Parameter(
        help="A .gguf file, a folder, repo[:quant][@revision] on the Hugging Face Hub, or a name "
        "that `llamakv list` shows."
    ),
]
Question = Annotated[
    str, Parameter(help="What to ask. Piped text goes before it.", show_default=False)
]
Docs = Annotated[
    list[Path] | None,
    Parameter(
        help="Files and folders to answer from: text, Markdown, HTML, PDF and .docx. What does not "
        "fit the context is searched. The sources are named on stderr.",
        consume_multiple=True,
        negative=(),
        json_list=False,
    ),
]
Embedder = Annotated[
    str | None, Parameter(help="An embedding model, to search --docs by meaning as well as words.")
]
Reranker = Annotated[
    str | None, Parameter(help="A reranker, to pick among the passages that the search finds.")
]
Each = Annotated[
    Path | None,
    Parameter(
        help="Answer each line of this file after PROMPT, or each record of a .csv, .tsv, .xlsx, "
        ".json or .jsonl file. Prints a line of JSON for each. After an interruption, the same "
        "command resumes."
    ),
]
Sheet = Annotated[
    str | None, Parameter(help="The sheet of the --each workbook. Default: the largest.")
]
HeaderLine = Annotated[
    int | None,
    Parameter(help="The line of the --each table's header, or 0 for none. Default: it is found."),
]


@app.command
@with_option_flags
def chat(model: Model, /, *, verbose: Verbose = False, **flags: Any) -> int:
    """Hold a conversation. /help lists its commands, and Ctrl-D or /bye leaves."""
    show_log(verbose)
    with _open(model, make_engine_config(flags)) as engine:
        return converse(engine)


@app.command
@with_option_flags
def ask(
    model: Model,
    prompt: Question = "",
    /,
    *,
    docs: Docs = None,
    embedder: Embedder = None,
    reranker: Reranker = None,
    each: Each = None,
    sheet: Sheet = None,
    header_line: HeaderLine = None,
    verbose: Verbose = False,
    **flags: Any,
) -> int:
    """Answer one prompt, with any text that is piped in. Only the answer goes to stdout."""
    show_log(verbose)
    config = make_engine_config(flags)
    if not prompt.isprintable():  # It may be a file's bytes: "$(cat question.txt)".
        prompt = decode(os.fsencode(prompt), "PROMPT")
    wanted = documents.DocumentFlags(docs or [], embedder, reranker)
    if (embedder or reranker) and not docs:
        raise UsageError("--embedder and --reranker search documents. Pass --docs too.")
    if sheet is not None and each is None:
        raise UsageError("--sheet names a sheet of the --each workbook. Pass --each too.")
    if header_line is not None and each is None:
        raise UsageError("--header-line is about the --each table. Pass --each too.")
    if each is not None:
        if docs:
            raise UsageError("--each and --docs do not go together. Pass one.")
        rows = read_rows(each, prompt, sheet, header_line)
        with _open(model, config) as engine:
            command = [model, each.resolve(), flags, repr(config.defaults)]
            return answer_each(engine, rows, Journal(command))
    piped = "" if sys.stdin.isatty() else stdin.read_all().rstrip().lstrip("\n")
    message = "\n\n".join(part for part in (piped, prompt) if part.strip())
    if not message and docs:
        raise UsageError("The prompt is empty. Put it before --docs, which takes all that follows.")
    if not message and " " in model and not os.path.exists(model):  # noqa: PTH110
        raise UsageError("The model is missing. Write: llamakv ask MODEL PROMPT")
    if not message:
        raise UsageError("The prompt is empty. Give a PROMPT, or pipe text in.")
    if docs:
        wanted.check()

    with _open(model, config) as engine, _answer(engine, message, wanted) as reply:
        try:
            for piece in reply:
                streams.write(piece)
        finally:
            streams.write("\n")
        if reason := why_cut_off(reply.result(), config):
            streams.report(reason)
    return 0


@app.command
def pull(model: Model, /, *, verbose: Verbose = False) -> int:
    """Download or update a model, convert it if needed, and print the path of its file."""
    from llamakv.models import resolve

    show_log(verbose)
    with progress_bars() as draw:
        path = resolve(model, LoadMonitor(model, draw), refresh=True)
    streams.write(f"{path}\n")
    return 0


def _answer(
    engine: "llamakv.BlockingEngine", message: str, wanted: documents.DocumentFlags
) -> "AbstractContextManager[llamakv.BlockingReply]":
    if wanted.paths:
        return documents.answer(engine, message, wanted, _open)
    return engine.chat(message)


def _open(model: str, config: EngineConfig) -> "llamakv.BlockingEngine":
    with progress_bars() as draw:
        return llamakv.BlockingEngine(model, config=config, on_progress=draw)
