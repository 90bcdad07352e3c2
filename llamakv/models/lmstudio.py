"""Read LM Studio's models folder, which holds `PUBLISHER/REPOSITORY/` as Hugging Face has them.

Nothing here writes to it.
"""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from llamakv.core.errors import ModelError
from llamakv.models.check import check_gguf
from llamakv.models.choice import choose_gguf
from llamakv.models.sources import list_folder

PREFIX = "lmstudio:"


@dataclass(frozen=True, slots=True)
class LmStudioModel:
    """A repository's folder, and the quant that was asked for."""

    folder: Path
    quant: str | None = None

    @property
    def repo(self) -> str:
        return "/".join(self.folder.parts[-2:])

    def gguf(self) -> Path:
        files = list_folder(self.folder)
        if not any(name.lower().endswith(".gguf") for name in files):
            is_mlx = any(name.endswith(".safetensors") for name in files)
            fault = "is for MLX, which llama.cpp cannot read" if is_mlx else "has no whole file"
            raise ModelError(
                f"LM Studio's {self.repo} {fault}. Download a GGUF build of it in LM Studio.",
                "resolve",
            )
        ggufs = [name for name in files if name != "config.json"]  # So that none is converted.
        shards = choose_gguf(PREFIX + self.repo, ggufs, self.quant)
        assert shards is not None
        return check_gguf(self.folder / shards[0])


def models_folder() -> Path:
    """Where LM Studio's own `lms` command looks: its settings' `downloadsFolder`, if it has one."""
    home = _home()
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if chosen := json.loads((home / "settings.json").read_bytes())["downloadsFolder"]:
            return Path(chosen)
    return home / "models"


def installed() -> list[LmStudioModel]:
    try:
        folders = sorted(models_folder().glob("[!.]*/[!.]*"))
        return [LmStudioModel(folder) for folder in folders if folder.is_dir()]
    except (OSError, ValueError):
        return []


def find(repo: str, quant: str | None) -> LmStudioModel | None:
    for found in installed():
        if found.repo.lower() == repo.lower():
            return LmStudioModel(found.folder, quant)
    return None


def _home() -> Path:
    user = Path(os.path.expanduser("~"))  # noqa: PTH111
    with contextlib.suppress(OSError, ValueError):
        if pointed := (user / ".lmstudio-home-pointer").read_text(encoding="utf-8-sig").strip():
            return Path(pointed)
    older = user / ".cache" / "lm-studio"
    return older if os.path.exists(older) else user / ".lmstudio"  # noqa: PTH110
