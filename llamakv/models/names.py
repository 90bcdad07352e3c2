"""Tell whether a model's name means a file, a folder or a hub repository."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from llamakv.core.errors import ModelError

_REPOSITORY = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[^:@\s]+))?(?:@(?P<revision>[^:@\s]+))?", re.ASCII
)
_URL = re.compile(r"https?://(?:(?:huggingface|hf)\.co/(?P<repo>[\w.-]{1,99}/[\w.-]{1,99}))?")


@dataclass(frozen=True, slots=True)
class FolderName:
    """`folder[:quant]`."""

    path: Path
    quant: str | None


@dataclass(frozen=True, slots=True)
class HubName:
    """`repo[:quant][@revision]`."""

    repo: str
    quant: str | None
    revision: str


def parse_name(model: str | os.PathLike[str]) -> Path | FolderName | HubName:
    """What exists on disk wins over a repository of the same name."""
    text = os.fspath(model)
    if not text.strip() or "\0" in text:
        raise ModelError(
            f"{text!r} does not name a model. Pass a .gguf file, a folder, or owner/repository.",
            "resolve",
        )
    try:
        return _parse(model, text)
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "It is not valid Unicode"
        raise ModelError(
            f"{text!r:.200} cannot be looked up: {cause}. Check the path.", "resolve"
        ) from None


def _parse(model: object, text: str) -> Path | FolderName | HubName:
    path = _absolute(text)
    if path.is_dir():
        return FolderName(path, None)
    if path.exists():
        return path
    folder, _, quant = text.rpartition(":")
    if folder and quant and _absolute(folder).is_dir():
        return FolderName(_absolute(folder), quant)

    if url := _URL.match(text):
        instead = url["repo"] or "owner/repository"
        raise ModelError(
            f"{text!r:.200} is a URL. Name a Hugging Face repository, as {instead}[:quant], or "
            "download the file and pass its path.",
            "resolve",
        )
    match = _REPOSITORY.fullmatch(text)
    is_file_name = text.lower().endswith(".gguf") and ":" not in text
    if match and isinstance(model, str) and not is_file_name:
        return HubName(match["repo"], match["quant"], match["revision"] or "main")
    raise ModelError(
        f"There is no file or folder {path}. Check the path, or name a Hugging Face repository "
        "as owner/repository[:quant][@revision].",
        "resolve",
    )


def _absolute(text: str) -> Path:
    # Symbolic links stay: in the hub's cache only the links have the shards' names.
    # `Path.expanduser` would raise for an unknown user, where a missing file is the better report.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
