"""Find the files under some paths, and read those that have changed."""

import logging
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llamakv.api.documents.reading.formats import read_file
from llamakv.api.documents.reading.outcome import Reading
from llamakv.api.documents.reading.pdf import read_pdfs
from llamakv.core.errors import InvalidRequestError, StorageError

_logger = logging.getLogger("llamakv")

LONGEST_NAME = 1024
_MOST_CHARACTERS = 1 << 30
_HIDDEN_ON_WINDOWS = ("thumbs.db", "desktop.ini")
# File times move in ticks, so a file this new could change again and keep its times.
_TICK_NANOSECONDS = 20_000_000


@dataclass(frozen=True, slots=True)
class SyncReport:
    """What `Documents.sync_folder` did."""

    read: list[str]
    """The documents that were read, because their files were new or had changed."""
    removed: list[str]
    """The documents that left the set."""
    skipped: dict[str, str]
    """Each file that could not be read, with the reason."""


@dataclass(frozen=True, slots=True)
class Stamp:
    """What a file was like when it was read."""

    state: str
    """Its size, times and inode."""
    fault: str | None
    """Why it was skipped."""


@dataclass(frozen=True, slots=True)
class Folder:
    """The texts of a folder, the longest unchanged first, so that an edit recomputes little."""

    texts: dict[str, str]
    stamps: dict[str, Stamp]
    report: SyncReport


@dataclass(frozen=True, slots=True)
class File:
    path: str
    name: str
    status: os.stat_result

    @property
    def state(self) -> str:
        status = self.status
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


Skip = Callable[[str, str, str], None]
"""Takes the path and the name of what cannot be read, and the reason."""


def read_folder(
    paths: Sequence[Path],
    texts: Mapping[str, str],
    stamps: Mapping[str, Stamp],
    check: Callable[[], None],
) -> Folder:
    """`texts` and `stamps` are from the last time. `check` may raise, to stop."""
    skipped: dict[str, str] = {}

    def skip(path: str, name: str, fault: str) -> None:
        skipped[name] = fault
        _logger.warning("Skipping %s: %s.", path, fault)

    settled = time.time_ns() - _TICK_NANOSECONDS
    files = sorted(find_files(paths, skip), key=lambda file: (file.status.st_mtime_ns, file.name))
    known = {
        file.name: Reading(texts.get(file.name, ""), stamps[file.name].fault)
        for file in files
        if file.name in stamps and stamps[file.name].state == file.state
    }
    fresh = _read_all([file for file in files if file.name not in known], check)
    new_texts, new_stamps = {}, {}
    for file in files:
        reading = known.get(file.name) or fresh[file.name]
        if reading.fault is not None:
            skip(file.path, file.name, reading.fault)
        elif reading.text and not reading.text.isspace():
            new_texts[file.name] = reading.text
        if reading.warning is not None:
            _logger.warning("%s %s", file.path, reading.warning.lstrip())
        is_settled = stat.S_ISREG(file.status.st_mode) and file.status.st_ctime_ns < settled
        if reading.lasting and is_settled:
            new_stamps[file.name] = Stamp(file.state, reading.fault)
    read = [name for name in fresh if name in new_texts]
    removed = [name for name in texts if name not in new_texts]
    return Folder(new_texts, new_stamps, SyncReport(read, removed, skipped))


def find_files(paths: Sequence[Path], skip: Skip) -> Iterator[File]:
    """Each file once, named by its path in the folder, or by its whole path if that is taken."""
    names: set[str] = set()
    seen: set[object] = set()
    for path in paths:
        try:
            status = path.stat()
            if stat.S_ISDIR(status.st_mode):
                found = _walk(str(path), skip)
            else:
                found = [File(str(path), path.name, status)]
        except OSError as error:  # Or a folder that is not mounted would empty the set.
            raise StorageError(
                f"{path} cannot be read: {error.strerror}. Check the path."
            ) from None
        for file in found:
            identity = (file.status.st_dev, file.status.st_ino or file.path)
            if identity not in seen:
                name = _as_text(file.path if _as_text(file.name) in names else file.name)
                seen.add(identity)
                names.add(name)
                yield File(file.path, name, file.status)


def _walk(root: str, skip: Skip) -> list[File]:
    files = []
    folders = [(root, "")]
    for folder, prefix in folders:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            if not prefix:
                raise
            skip(folder, _as_text(prefix), error.strerror or str(error))
            continue
        names = {entry.name for entry in entries}
        for entry in (entry for entry in entries if not _is_clutter(entry.name, names)):
            name = prefix + entry.name
            try:
                status = os.stat(entry.path)  # noqa: PTH116 (An entry's own has no inode on Windows)
            except OSError as error:
                skip(entry.path, _as_text(name), error.strerror or str(error))
                continue
            if stat.S_ISREG(status.st_mode):
                files.append(File(entry.path, name, status))
            elif stat.S_ISDIR(status.st_mode) and entry.is_symlink():
                skip(entry.path, _as_text(name), "it is a link to a folder. Name it to read it")
            elif stat.S_ISDIR(status.st_mode):
                folders.append((entry.path, f"{name}/"))
    return files


def _is_clutter(name: str, siblings: set[str]) -> bool:
    """Hidden files, Word's locks, and the scripts and pictures that a browser saves with a page."""
    page = name.removesuffix("_files")
    of_a_page = page != name and not siblings.isdisjoint((f"{page}.html", f"{page}.htm"))
    return name.startswith((".", "~$")) or name.lower() in _HIDDEN_ON_WINDOWS or of_a_page


def _as_text(name: str) -> str:
    """A file's name may be any bytes."""
    return os.fsencode(name).decode(errors="backslashreplace")[-LONGEST_NAME:]


def _read_all(files: list[File], check: Callable[[], None]) -> dict[str, Reading]:
    readings = {}
    pdfs = []
    characters = 0
    for file in files:
        check()
        if (reading := read_file(file.path)) is None:
            pdfs.append(file)
            continue
        readings[file.name] = reading
        if (characters := characters + len(reading.text)) > _MOST_CHARACTERS:
            raise InvalidRequestError(f"There is over 1 GiB of text at {file.path}. Name less.")
    from_pdfs = read_pdfs([file.path for file in pdfs], check)
    return readings | {file.name: reading for file, reading in zip(pdfs, from_pdfs, strict=True)}
