"""The models that are on this machine: those that llamakv fetched or made, and other apps'."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.core.shards import shard_paths
from llamakv.models import lmstudio, ollama, store
from llamakv.models.choice import quant_names, quant_of
from llamakv.models.companions import find_drafter, find_projector
from llamakv.models.locate import on_disk
from llamakv.models.names import FolderName, HubName, Name, parse_name
from llamakv.models.sources import list_folder

Origin = Literal["Hugging Face", "converted", "Ollama", "LM Studio"]


@dataclass(frozen=True, slots=True)
class Listed:
    """A model, under a name that runs it without the network."""

    name: str
    origin: Origin
    files: list[Path]
    """Its weights first, and then any projector and drafter."""
    is_gguf: bool = True
    records: list[store.Record] = field(default_factory=list)
    """Every name that has resolved to it."""

    @property
    def is_ours(self) -> bool:
        return self.origin in ("Hugging Face", "converted")

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def modified(self) -> float:
        return self.files[0].stat().st_mtime


def list_models() -> list[Listed]:
    listed = {model.name: model for model in reversed([*own_models(), *_ollamas(), *_lm_studios()])}
    return sorted(listed.values(), key=lambda model: (not model.is_ours, model.name.lower()))


def own_models() -> list[Listed]:
    """One for each file that a name has resolved to, or that a conversion has left."""
    by_file: dict[Path, list[store.Record]] = {path: [] for path in store.conversions()}
    for record in store.records():
        if os.path.isfile(record.path):  # noqa: PTH113
            by_file.setdefault(record.path, []).append(record)
    return [
        Listed(
            min(
                (str(record.name) for record in records if record.name), key=len, default=str(path)
            ),
            "converted" if store.is_conversion(path) else "Hugging Face",
            files_of(path),
            records=records,
        )
        for path, records in by_file.items()
    ]


def own_model(text: str) -> Listed | None:
    """The one that `text` means: by a name that it has had, with its quant too, or its file."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    models = own_models()
    for model in models:
        if text == model.name or path.absolute() == model.files[0]:
            return model
    name = parse_name(text)
    if not isinstance(name, HubName | FolderName):
        return None
    quant = (name.quant or "").upper()
    by_tag = None
    for model in models:
        for known in (record.name for record in model.records):
            same_revision = getattr(known, "revision", None) == getattr(name, "revision", None)
            if known is not None and _source(known) == _source(name) and same_revision:
                if quant == (known.quant or "").upper():
                    return model
                if quant == quant_of(model.files[0].name):
                    by_tag = model
    return by_tag


def local_file(text: str) -> Path:
    """The GGUF that `text` means, with nothing downloaded or converted."""
    if (model := own_model(text)) is not None:
        return model.files[0]
    if (path := on_disk(text)) is not None:
        return path
    raise not_here(text, f"Run `llamakv pull {text}`, or see `llamakv list`.")


def not_here(text: str, fix: str) -> ModelError:
    similar = variants_of(parse_name(text))
    hint = f" These are: {', '.join(sorted(similar))}." if similar else ""
    return ModelError(f"{text} is not among the models that are here.{hint} {fix}", "resolve")


def variants_of(name: Name) -> list[str]:
    """The names of llamakv's models from the same repository or folder."""
    if not isinstance(name, HubName | FolderName):
        return []
    return [
        model.name
        for model in own_models()
        if any(record.name and _source(record.name) == _source(name) for record in model.records)
    ]


def files_of(path: Path) -> list[Path]:
    """All that is loaded with a model."""
    companions = find_projector(path, EngineConfig()), find_drafter(path)
    return [*shard_paths(path), *filter(None, companions)]


def _source(name: HubName | FolderName) -> object:
    return name.repo.lower() if isinstance(name, HubName) else name.path.resolve()


def _ollamas() -> Iterator[Listed]:
    for model in ollama.installed():
        with contextlib.suppress(ModelError, OSError):  # Running it says what is wrong.
            weights = model.blobs("model")[-1:]
            files = [*weights, *model.blobs("projector"), *model.blobs("tensor")]
            if files and all(file.is_file() for file in files):
                yield Listed(ollama.PREFIX + model.name, "Ollama", files, is_gguf=bool(weights))


def _lm_studios() -> Iterator[Listed]:
    for model in lmstudio.installed():
        name = lmstudio.PREFIX + model.repo
        with contextlib.suppress(OSError):
            files = list_folder(model.folder)
            quants = quant_names(files)
            for quant, file in quants.items():
                tag = f":{quant}" if len(quants) > 1 else ""
                yield Listed(name + tag, "LM Studio", files_of(model.folder / file))
            weights = [model.folder / file for file in files if file.endswith(".safetensors")]
            if weights and not quants:
                yield Listed(name, "LM Studio", weights, is_gguf=False)
