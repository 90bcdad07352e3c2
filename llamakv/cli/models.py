"""`llamakv list`, `show` and `rm`: the models that are on this machine."""

import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter
from pydantic import ByteSize

from llamakv.cli import streams

_SWITCH = Parameter(negative=(), show_default=False)


def register(app: App) -> None:
    app.command(list_, name="list", alias="ls")
    app.command(show)
    app.command(rm)


def list_() -> int:
    """List the models on this machine, with those of Ollama and LM Studio."""
    from llamakv.models.catalog import list_models

    rows = [
        (
            model.name,
            _size(model.size),
            time.strftime("%Y-%m-%d", time.localtime(model.modified)),
            model.origin + ("" if model.is_gguf else " (cannot run: not GGUF)"),
        )
        for model in list_models()
    ]
    _write_table([("NAME", "SIZE", "MODIFIED", "FROM"), *rows], sizes=1)
    if not rows:
        streams.note("There is no model yet. Fetch one with: llamakv pull OWNER/REPOSITORY")
    return 0


def show(model: str, /, *, template: Annotated[bool, _SWITCH] = False) -> int:
    """Describe a model that is on this machine, without loading it.

    Args:
        model: A name that `llamakv list` shows, a .gguf file or a folder.
        template: Print only its chat template.
    """
    from llamakv.models.catalog import files_of, local_file
    from llamakv.models.check import read_whole

    path = local_file(model)
    if not template:
        _write_table([(label, value) for label, value in _facts(model, path) if value])
        streams.write("\n")
        _write_table([(_size(file.stat().st_size), str(file)) for file in files_of(path)], sizes=0)
    elif source := read_whole(path).values.get("tokenizer.chat_template"):
        streams.write(f"{source}\n")
    else:
        streams.report(f"{model} has no chat template. To chat with it, pass --chat-template.")
        return 1
    return 0


def rm(
    models: Annotated[list[str], Parameter(negative=(), json_list=False, metavar="MODEL")],
    /,
    *,
    yes: Annotated[bool, _SWITCH, Parameter(alias="-y")] = False,
    dry_run: Annotated[bool, _SWITCH] = False,
) -> int:
    """Delete models that llamakv downloaded or converted. Your own files are never deleted.

    Args:
        models: Names that `llamakv list` shows.
        yes: Do not ask first. Only a terminal is asked.
        dry_run: Only say what would be deleted.
    """
    from llamakv.models.removal import plan_removal

    removal = plan_removal(models)
    names = ", ".join(model.name for model in removal.models)
    sizes = removal.sizes()
    total = _size(sum(sizes.values()))
    streams.write(streams.printable(f"Removing {names} deletes {total}:\n"))
    _write_table([(_size(size), str(path)) for path, size in sizes.items()], sizes=0)
    for path in removal.kept():
        streams.note(f"{path} stays: it is yours, or another model needs it.")
    if any(removal.downloads.values()):
        streams.note("Other programs that use Hugging Face's cache would download these again.")
    if dry_run:
        return 0
    if not yes and sys.stdin.isatty() and not _agreed("Delete them? [y/N] "):
        streams.note("Nothing was deleted.")
        return 1
    removal.carry_out()
    streams.write(f"Deleted {total}.\n")
    return 0


def _facts(model: str, path: Path) -> Iterator[tuple[str, str]]:
    from gguf import LlamaFileType

    from llamakv.core.shards import shard_paths
    from llamakv.models.check import read_whole
    from llamakv.models.locate import saved_options

    headers = [read_whole(shard) for shard in shard_paths(path)]
    values = headers[0].values
    architecture = values["general.architecture"]
    parameters = sum(count for header in headers for _, _, count in header.tensors)
    types = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}

    def number(key: str) -> str:
        value = values.get(f"{architecture}.{key}")
        return f"{value:,}" if isinstance(value, int) else ""

    yield "Name", str(values.get("general.name", ""))
    yield "Architecture", architecture
    yield "Parameters", _count(parameters)
    kind = values.get("general.file_type")
    yield "Quantization", types.get(kind, "") if isinstance(kind, int) else ""
    yield "Context", number("context_length")
    yield "Layers", number("block_count")
    yield "Experts", number("expert_count")
    yield "Embedding size", number("embedding_length")
    yield "Vocabulary", f"{len(values['tokenizer.ggml.tokens']):,}"
    yield "Chat template", "yes" if values.get("tokenizer.chat_template") else "no"
    yield "Licence", str(values.get("general.license", ""))
    for option, value in saved_options(model).items():
        yield f"--{option.replace('_', '-')}", " ".join(str(value).split())


def _agreed(question: str) -> bool:
    sys.stderr.write(question)
    sys.stderr.flush()
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _write_table(rows: Sequence[Sequence[str]], sizes: int | None = None) -> None:
    """The column `sizes` is aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.rjust(width) if n == sizes else cell.ljust(width)
            for n, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        streams.write(streams.printable("  ".join(cells).rstrip()) + "\n")


def _size(count: int) -> str:
    return ByteSize(count).human_readable(decimal=True)


def _count(parameters: int) -> str:
    if parameters >= 1e9:
        return f"{parameters / 1e9:.1f}B"
    return f"{parameters / 1e6:.0f}M" if parameters >= 1e6 else f"{parameters:,}"
