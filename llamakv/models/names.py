"""Tell whether a model's name means a file, a folder, a hub repository or another app's."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from llamakv.core.errors import ModelError
from llamakv.models import lmstudio, ollama
from llamakv.models.lmstudio import LmStudioModel
from llamakv.models.ollama import OllamaModel

_REPOSITORY = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[^:@\s]+))?(?:@(?P<revision>[^:@\s]+))?", re.ASCII
)
_URL = re.compile(r"https?://(?:(?:huggingface|hf)\.co/(?P<repo>[\w.-]{1,99}/[\w.-]{1,99}))?")


@dataclass(frozen=True, slots=True)
class FolderName:
    """`folder[:quant]`."""

    path: Path
    quant: str | None

    def __str__(self) -> str:
        return f"{self.path}:{self.quant}" if self.quant else str(self.path)


@dataclass(frozen=True, slots=True)
class HubName:
    """`repo[:quant][@revision]`."""

    repo: str
    quant: str | None
    revision: str

    def __str__(self) -> str:
        quant = f":{self.quant}" if self.quant else ""
        return self.repo + quant + ("" if self.revision == "main" else f"@{self.revision}")


Name = Path | FolderName | HubName | OllamaModel | LmStudioModel


def parse_name(model: str | os.PathLike[str]) -> Name:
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


def _parse(model: object, text: str) -> Name:
    path = _absolute(text)
    if path.is_dir():
        return FolderName(path, None)
    if path.exists():
        return path
    if isinstance(model, str) and text.startswith((ollama.PREFIX, lmstudio.PREFIX)):
        return _of_another_app(text)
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
    if isinstance(model, str) and (found := ollama.find(text)):
        return found
    raise ModelError(
        f"There is no file or folder {path}. Check the path, or name a Hugging Face repository "
        "as owner/repository[:quant][@revision], or a model that `llamakv list` shows.",
        "resolve",
    )


def _of_another_app(text: str) -> OllamaModel | LmStudioModel:
    name = text.partition(":")[2]
    found: OllamaModel | LmStudioModel | None
    if text.startswith(ollama.PREFIX):
        found = ollama.find(name)
        places = " or ".join(map(str, ollama.stores()))
        missing = f"Ollama has no {name!r:.200} in {places}. Run `ollama pull`, set OLLAMA_MODELS"
    else:
        repo, _, quant = name.partition(":")
        found = lmstudio.find(repo, quant or None)
        missing = f"LM Studio has no {repo!r:.200} in {lmstudio.models_folder()}. Download it there"
    if found is None:
        raise ModelError(f"{missing}, or name a model that `llamakv list` shows.", "resolve")
    return found


def _absolute(text: str) -> Path:
    # Symbolic links stay: in the hub's cache only the links have the shards' names.
    # `Path.expanduser` would raise for an unknown user, where a missing file is the better report.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
