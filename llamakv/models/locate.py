"""Turn a model's name into a checked GGUF file, doing as little as the disk's state allows."""

import os
from pathlib import Path

from llamakv.core.errors import ModelError
from llamakv.core.progress import LoadMonitor
from llamakv.models import store
from llamakv.models.check import check_gguf
from llamakv.models.child import run_in_child
from llamakv.models.choice import choose_gguf
from llamakv.models.names import FolderName, HubName, parse_name
from llamakv.models.sources import default_quant, list_folder, source_files


def resolve(
    model: str | os.PathLike[str],
    monitor: LoadMonitor,
    *,
    refresh: bool = False,
    projector: bool = True,
) -> Path:
    """Find, download or convert `model`, and return its GGUF file (the first shard, if split).

    `model` is a .gguf path, `folder[:quant]` or `repo[:quant][@revision]`. A name that has been
    resolved before needs no network, unless `refresh` asks the hub for the newest commit.
    A repository's MTP drafter is downloaded with it, and its projector unless `projector` is False.
    This blocks, and calls `monitor` on the calling thread only. Failures are `ModelError`s.
    """
    monitor.check()
    try:
        name = parse_name(model)
        if isinstance(name, Path):
            return check_gguf(name)
        found = (
            _in_folder(name) if isinstance(name, FolderName) else _fetched(name, refresh, projector)
        )
    except OSError as error:
        raise ModelError(
            f"Cannot read {os.fspath(model)}: {error}. Check the path and its permissions.",
            "resolve",
        ) from error
    if found is not None:
        return found

    if isinstance(name, FolderName):
        return run_in_child(monitor, "folder", str(name.path), name.quant)
    path = run_in_child(monitor, "hub", name.repo, name.quant, name.revision, refresh, projector)
    store.remember(name, path, projector=projector)
    return path


def _in_folder(name: FolderName) -> Path | None:
    folder = name.path
    if shards := choose_gguf(str(folder), list_folder(folder), name.quant):
        return check_gguf(folder / shards[0])
    folder = folder.resolve()
    quant = name.quant or default_quant(folder)
    return _whole(store.conversion_path(str(folder), folder.name, source_files(folder), quant))


def _fetched(name: HubName, refresh: bool, projector: bool) -> Path | None:
    return None if refresh else _whole(store.recall(name, projector=projector))


def _whole(path: Path | None) -> Path | None:
    """A kept file that has been deleted or damaged is made again, so it is not an error."""
    try:
        return check_gguf(path) if path else None
    except (ModelError, OSError):
        return None
