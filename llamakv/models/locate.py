"""Turn a model's name into a checked GGUF file, doing as little as the disk's state allows."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llamakv.core.errors import ModelError, UnreadableModelError
from llamakv.core.progress import LoadMonitor
from llamakv.models import lmstudio, store
from llamakv.models.check import check_gguf
from llamakv.models.child import run_in_child
from llamakv.models.choice import choose_gguf
from llamakv.models.names import FolderName, HubName, Name, parse_name
from llamakv.models.ollama import OllamaModel
from llamakv.models.sources import default_quant, list_folder, source_files


def resolve(
    model: str | os.PathLike[str],
    monitor: LoadMonitor,
    *,
    refresh: bool = False,
    projector: bool = True,
) -> Path:
    """Find, download or convert `model`, and return its GGUF file (the first shard, if split).

    `model` is a .gguf path, `folder[:quant]`, `repo[:quant][@revision]`, or the name of a model
    that Ollama or LM Studio has. A name that has been resolved before needs no network, unless
    `refresh` asks the hub for the newest commit.
    A repository's MTP drafter is downloaded with it, and its projector unless `projector` is False.
    This blocks, and calls `monitor` on the calling thread only. Failures are `ModelError`s.
    """
    monitor.check()
    name = parse_name(model)
    if not (refresh and isinstance(name, HubName)) and (found := _on_disk(model, name, projector)):
        return found
    if isinstance(name, FolderName):
        path = run_in_child(monitor, "folder", str(name.path), name.quant)
        store.remember(FolderName(name.path.resolve(), name.quant), path)
        return path
    assert isinstance(name, HubName)
    path = run_in_child(monitor, "hub", name.repo, name.quant, name.revision, refresh, projector)
    store.remember(name, path, projector=projector)
    return path


def on_disk(model: str) -> Path | None:
    """As `resolve`, but None for what would have to be downloaded or converted."""
    return _on_disk(model, parse_name(model), projector=False)


def saved_options(model: str | os.PathLike[str]) -> dict[str, Any]:
    """The request options that are kept with a model outside its file, as by Ollama."""
    name = parse_name(model)
    return name.request_options() if isinstance(name, OllamaModel) else {}


@contextlib.contextmanager
def explaining_layout(model: str | os.PathLike[str]) -> Iterator[None]:
    """Around a load. A whole file of Ollama's that llama.cpp refuses has another fix."""
    try:
        yield
    except UnreadableModelError as error:
        lacks_memory = "alloc" in error.reason
        if not lacks_memory and isinstance(name := parse_name(model), OllamaModel):
            raise name.unreadable(error.reason) from error
        raise


def _on_disk(model: str | os.PathLike[str], name: Name, projector: bool) -> Path | None:
    try:
        match name:
            case Path():
                return check_gguf(name)
            case FolderName():
                return _in_folder(name)
            case HubName():
                return _whole(store.recall(name, projector=projector)) or _in_lm_studio(name)
            case _:
                return name.gguf()
    except OSError as error:
        raise ModelError(
            f"Cannot read {os.fspath(model)}: {error}. Check the path and its permissions.",
            "resolve",
        ) from error


def _in_folder(name: FolderName) -> Path | None:
    folder = name.path
    if shards := choose_gguf(str(folder), list_folder(folder), name.quant):
        return check_gguf(folder / shards[0])
    folder = folder.resolve()
    quant = name.quant or default_quant(folder)
    return _whole(store.conversion_path(str(folder), folder.name, source_files(folder), quant))


def _in_lm_studio(name: HubName) -> Path | None:
    """Its copy of a repository saves the download, unless a revision is asked for."""
    with contextlib.suppress(ModelError, OSError):
        if name.revision == "main" and (found := lmstudio.find(name.repo, name.quant)):
            return found.gguf()
    return None


def _whole(path: Path | None) -> Path | None:
    """A kept file that has been deleted or damaged is made again, so it is not an error."""
    try:
        return check_gguf(path) if path else None
    except (ModelError, OSError):
        return None
