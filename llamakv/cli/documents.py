"""Read the files and folders that `--docs` names."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from llamakv.cli import streams
from llamakv.cli.decoding import decode
from llamakv.cli.usage import UsageError
from llamakv.core.errors import InvalidRequestError

_MOST_BYTES = 64 << 20
_SNIFF_BYTES = 8192
# These can be all printable, and would still be nonsense to a model.
_NOT_PROSE = (b"%PDF-", b"{\\rtf")


def read_documents(paths: Sequence[Path]) -> dict[str, str]:
    """Texts by name, the longest unchanged first, so that an edit recomputes little."""
    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on some names)
            raise UsageError(f"--docs names {path}, which does not exist. Check the path.")
    found: dict[Path, tuple[int, str, str]] = {}
    names: set[str] = set()
    room = _MOST_BYTES
    for path, name in (file for named in paths for file in _files(named)):
        try:
            if (real := path.resolve()) in found:
                continue
            data = _read(path, room)
            text = decode(data, str(path))
            changed = path.stat().st_mtime_ns
        except OSError as error:
            streams.report(f"Skipping {path}: {error.strerror}.")
            continue
        except InvalidRequestError:
            streams.report(f"Skipping {path}: it is not a text file.")
            continue
        if (room := room - len(data)) < 0:
            raise UsageError(
                f"--docs has over {_MOST_BYTES >> 20} MiB at {path}. Name fewer files."
            )
        name = os.fsencode(real if name in names else name).decode(errors="replace")
        names.add(name)
        found[real] = (changed, name, text)
    if not (texts := {name: text for _, name, text in sorted(found.values()) if text.strip()}):
        raise UsageError("--docs found no text. Name text files, or folders that hold some.")
    return texts


def _files(path: Path) -> Iterator[tuple[Path, str]]:
    """Hidden files and folders are read only when they are named."""
    if not path.is_dir():
        yield path, path.name
        return
    for folder, folders, files in os.walk(path, onerror=_report):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for file in (Path(folder, name) for name in sorted(files) if not name.startswith(".")):
            if file.is_file():
                yield file, file.relative_to(path).as_posix()


def _read(path: Path, room: int) -> bytes:
    """One byte more than there is room for, at most. Only the start of a binary file is read."""
    with path.open("rb") as file:
        start = file.read(_SNIFF_BYTES)
        if start.startswith(_NOT_PROSE) or b"\0" * 8 in start:
            raise InvalidRequestError
        return start + file.read(room + 1)


def _report(error: OSError) -> None:
    streams.report(f"Skipping {error.filename}: {error.strerror}.")
