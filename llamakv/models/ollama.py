"""Read Ollama's store: a manifest for each name, and blobs that are named by their digests.

Nothing here writes to it.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamakv.core.errors import InvalidRequestError, ModelError
from llamakv.core.options import check_options
from llamakv.models.check import check_gguf, read_whole

PREFIX = "ollama:"
_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_LINUX_SERVICE = "/usr/share/ollama/.ollama/models"
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_PARAMETERS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repeat_penalty",
    "repeat_last_n": "penalty_last_n",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
_USE_A_GGUF = "Use a GGUF build of it from Hugging Face; such repositories usually end in -GGUF."


@dataclass(frozen=True, slots=True)
class OllamaModel:
    """One manifest: `manifests/HOST/NAMESPACE/MODEL/TAG` in a store."""

    manifest: Path

    @property
    def name(self) -> str:
        """As `ollama list` shows it."""
        host, namespace, model, tag = self.manifest.parts[-4:]
        if host != _HOST:
            return f"{host}/{namespace}/{model}:{tag}"
        return f"{model}:{tag}" if namespace == _NAMESPACE else f"{namespace}/{model}:{tag}"

    def blobs(self, kind: str) -> list[Path]:
        """The files of its layers of one kind, such as `model` or `projector`."""
        try:
            layers = json.loads(self.manifest.read_bytes())["layers"] or []
            digests = [
                _DIGEST.fullmatch(layer["digest"])
                for layer in layers
                if layer["mediaType"] == _LAYER + kind
            ]
        except (ValueError, LookupError, TypeError):
            raise self._damaged("has a damaged manifest") from None
        if not all(digests):
            raise self._damaged("has a damaged manifest")
        folder = self.manifest.parents[4] / "blobs"
        return [folder / f"sha256-{digest[1]}" for digest in digests if digest]

    def gguf(self) -> Path:
        """Its checked weights, if they alone are the model that Ollama would run."""
        if self.blobs("tensor"):
            raise self.unreadable("its weights are safetensors, and not a GGUF file")
        if not (weights := self.blobs("model")):
            raise ModelError(
                f"Ollama's {self.name} has no weights on this machine, as with a cloud model. "
                "Name one that `llamakv list` shows.",
                "resolve",
            )
        path = weights[-1]
        if adapters := self.blobs("adapter"):
            raise ModelError(
                f"Ollama's {self.name} is a model with a LoRA adapter. Name its file {path}, and "
                f"pass {adapters[0]} in adapters=.",
                "resolve",
            )
        if not path.exists():
            raise self._damaged(f"lacks its file {path}")
        try:
            values = read_whole(path).values
        except ModelError as error:
            raise self._damaged(f"is damaged: {_cause(error)}") from None
        # llama.cpp would load this one, with its own default for the base, and answer badly.
        if "gemma3.rope.global.freq_base" in values and "gemma3.rope.freq_base" not in values:
            raise self.unreadable("its RoPE settings have other names")
        try:
            return check_gguf(path)
        except ModelError as error:
            raise self.unreadable(_cause(error)) from None

    def request_options(self) -> dict[str, Any]:
        """Its Modelfile's system text and sampling parameters."""
        given: dict[str, Any] = {}
        try:
            for blob in self.blobs("params"):
                saved = json.loads(blob.read_bytes())
                given |= {ours: saved.get(theirs) for theirs, ours in _PARAMETERS.items()}
            for blob in self.blobs("system"):
                given["system"] = blob.read_text(encoding="utf-8") or None
        except (OSError, ValueError, AttributeError) as error:
            raise self._damaged(f"has settings that cannot be read ({error})") from None
        options: dict[str, Any] = {}
        for name, value in given.items():
            with contextlib.suppress(InvalidRequestError):  # As for a GGUF's own suggestions.
                options |= check_options({name: value})
        return options

    def unreadable(self, cause: str) -> ModelError:
        return ModelError(
            f"llama.cpp cannot read Ollama's {self.name}: {cause}. Ollama keeps some models in "
            f"layouts of its own. {_USE_A_GGUF}"
        )

    def _damaged(self, fault: str) -> ModelError:
        return ModelError(
            f"Ollama's {self.name} {fault}. Run `ollama pull {self.name}`.", "resolve"
        )


def stores() -> list[Path]:
    """`OLLAMA_MODELS`, or else the user's store and that of Ollama's service on Linux."""
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(chosen).absolute()]
    return [Path(os.path.expanduser("~/.ollama/models")), Path(_LINUX_SERVICE)]  # noqa: PTH111


def installed() -> Iterator[OllamaModel]:
    for store in stores():
        yield from _in_store(store)


def find(name: str) -> OllamaModel | None:
    """`name` is `[[host/]namespace/]model[:tag]`, in any case."""
    *place, last = name.lower().split("/")
    model, _, tag = last.partition(":")
    wanted = [*[_HOST, _NAMESPACE][: max(2 - len(place), 0)], *place, model, tag or _TAG]
    for found in installed():
        if [part.lower() for part in found.manifest.parts[-4:]] == wanted:
            return found
    return None


def projector_of(blob: Path) -> Path | None:
    """The projector that a manifest puts with this model. None for any file but a blob."""
    if blob.parent.name == "blobs" and _DIGEST.fullmatch(blob.name):
        for model in _in_store(blob.parent.parent):
            with contextlib.suppress(ModelError, OSError):
                if blob in model.blobs("model"):
                    for projector in filter(Path.is_file, model.blobs("projector")):
                        return projector
    return None


def _in_store(store: Path) -> list[OllamaModel]:
    try:
        paths = sorted(store.glob("manifests/*/*/*/[!.]*"))
        return [OllamaModel(path) for path in paths if path.is_file()]
    except OSError:  # The service's store belongs to another user.
        return []


def _cause(error: ModelError) -> str:
    """Without the fix, which is another here."""
    return str(error).rpartition(". ")[0]
