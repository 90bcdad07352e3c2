"""Delete a model that llamakv downloaded or converted, and nothing else."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants

from llamakv.core.errors import ModelError
from llamakv.models import store
from llamakv.models.catalog import Listed, not_here, own_model, own_models, variants_of
from llamakv.models.lmstudio import LmStudioModel
from llamakv.models.locate import on_disk
from llamakv.models.names import HubName, parse_name
from llamakv.models.ollama import OllamaModel
from llamakv.models.sources import source_files


@dataclass(frozen=True, slots=True)
class Removal:
    """What removing some models deletes. Making one deletes nothing."""

    models: list[Listed]
    conversions: list[Path]
    downloads: dict[Path, list[hub.CachedFileInfo]]
    """By the Hugging Face cache that holds them."""

    def sizes(self) -> dict[Path, int]:
        """Of each file. A blob that several commits link to counts once."""
        sizes = {path: path.stat().st_size for path in self.conversions}
        counted = set()
        for file in (file for files in self.downloads.values() for file in files):
            sizes[file.file_path] = 0 if file.blob_path in counted else file.size_on_disk
            counted.add(file.blob_path)
        return sizes

    def kept(self) -> list[Path]:
        """The models' files that are the user's, or that another model needs."""
        going = {path.parent.resolve() / path.name for path in self.sizes()}
        files = dict.fromkeys(path for model in self.models for path in model.files)
        return [path for path in files if path.parent.resolve() / path.name not in going]

    def carry_out(self) -> None:
        for cache, files in self.downloads.items():
            hub.scan_cache_dir(cache).delete_files(*files).execute()
        for path in self.conversions:
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                (path.parent / "lock").unlink(missing_ok=True)
                path.parent.rmdir()
        for record in (record for model in self.models for record in model.records):
            record.file.unlink(missing_ok=True)


def plan_removal(names: Collection[str]) -> Removal:
    """Files that another of llamakv's models needs are left out."""
    going = list({model.name: model for model in map(_removable, names)}.values())
    staying = [model for model in own_models() if model not in going]
    needed = {file.file_path for model in staying for _, file in _downloads(model, older=False)}
    downloads: dict[Path, list[hub.CachedFileInfo]] = {}
    for model in going:
        for cache, file in _downloads(model, older=True):
            if file.file_path not in needed and file not in downloads.setdefault(cache, []):
                downloads[cache].append(file)
    conversions = [model.files[0] for model in going if model.origin == "converted"]
    return Removal(going, conversions, downloads)


def _removable(text: str) -> Listed:
    if (model := own_model(text)) is not None:
        return model
    name = parse_name(text)
    if isinstance(name, OllamaModel):
        reason = f"is Ollama's. Run `ollama rm {name.name}`"
    elif isinstance(name, LmStudioModel) or (isinstance(name, HubName) and on_disk(text)):
        reason = "is LM Studio's. Delete it there, under My Models"
    elif isinstance(name, HubName) or variants_of(name):
        raise not_here(text, "Nothing was deleted. See `llamakv list`.")
    else:
        reason = "is yours, and llamakv deletes only what it downloaded or converted"
    raise ModelError(f"Nothing was deleted: {text} {reason}.", "resolve")


def _downloads(model: Listed, *, older: bool) -> Iterator[tuple[Path, hub.CachedFileInfo]]:
    """Its files in the hub's cache, or those it was converted from, each with that cache.

    `older` adds the same files in other commits, which `pull` leaves behind.
    """
    repos = {record.repo for record in model.records}
    snapshot = next((p for p in model.files[0].parents if p.parent.name == "snapshots"), None)
    cache = snapshot.parents[2] if snapshot else Path(constants.HF_HUB_CACHE).expanduser()
    if not any(repos) or not cache.is_dir():
        return
    scanned = [r for r in hub.scan_cache_dir(cache).repos if r.repo_type == "model"]
    scanned = [repo for repo in scanned if repo.repo_id in repos]
    if snapshot is not None and older and not scanned:
        raise ModelError(
            f"Nothing was deleted: {snapshot.parents[1]} is damaged, so what else needs its files "
            "cannot be told. Delete that folder yourself.",
            "resolve",
        )
    for repo in scanned:
        # The hub's client links to its blobs, or on Windows may not. All else is the user's.
        files = [file for revision in repo.revisions for file in revision.files]
        copies = sys.platform == "win32" and all(f.blob_path == f.file_path for f in files)
        for revision in sorted(repo.revisions, key=lambda revision: revision.commit_hash):
            folder = revision.snapshot_path
            if store.is_conversion(model.files[0]):
                wanted = set(source_files(folder))
            elif snapshot is not None and (older or folder.name == snapshot.name):
                inside = (path for path in model.files if path.is_relative_to(snapshot))
                wanted = {folder / path.relative_to(snapshot) for path in inside}
            else:
                continue
            for file in sorted(revision.files, key=lambda file: file.file_path):
                fetched = copies or file.blob_path.parent == repo.repo_path / "blobs"
                if fetched and file.file_path in wanted:
                    yield cache, file
