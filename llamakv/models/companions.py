"""Files that go with a model: find its projector and drafter, and check projectors and adapters.

llama.cpp asserts on the types of their keys, so they are checked before it sees them.
"""

import contextlib
from collections.abc import Callable, Collection
from pathlib import Path

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.core.gguf_header import Header
from llamakv.models import ollama
from llamakv.models.check import read_whole
from llamakv.models.choice import choose_drafter, choose_projector, is_quant
from llamakv.models.projector_memory import working_bytes
from llamakv.models.sources import list_folder

_CONVERT = "Convert it with llama.cpp's convert_lora_to_gguf.py"


def check_companions(config: EngineConfig) -> None:
    """The files that the options name, before any download."""
    if config.projector:
        check_projector(config.projector.expanduser())
    for path, _ in config.adapters.values():
        _check_adapter(path.expanduser())


def companion_bytes(config: EngineConfig, model: Path) -> int:
    """Their weights, and a projector's working memory."""
    size = sum(path.expanduser().stat().st_size for path, _ in config.adapters.values())
    if (projector := find_projector(model, config)) is not None:
        with contextlib.suppress(ModelError):  # A damaged one is reported as it loads.
            size += working_bytes(_header(projector).values, config.image_max_tokens)
        size += projector.stat().st_size
    return size


def find_projector(model: Path, config: EngineConfig) -> Path | None:
    if config.projector is None:
        return ollama.projector_of(model) or _beside(model.absolute(), choose_projector)
    return config.projector.expanduser() if config.projector else None


def find_drafter(model: Path) -> Path | None:
    """The file beside `model` that holds its MTP layers."""
    return _beside(model.absolute(), choose_drafter)


def _beside(model: Path, choose: Callable[[Collection[str], str], str | None]) -> Path | None:
    """In the model's folder, or above it if that holds only the shards of one quant."""
    folders = [model.parent, model.parent.parent]
    with contextlib.suppress(OSError):
        for folder in folders[: 1 + is_quant(model.parent.name)]:
            if name := choose(list_folder(folder), model.relative_to(folder).as_posix()):
                return folder / name
    return None


def check_projector(path: Path) -> str:
    """Returns the type of its vision part, if it has one."""
    values = _header(path).values
    if values.get("general.architecture") != "clip":
        raise ModelError(f"{path} is not a projector. Name the model's mmproj file.", "resolve")
    return str(values.get("clip.projector_type") or values.get("clip.vision.projector_type", ""))


def _check_adapter(path: Path) -> None:
    from gguf import GGUFValueType

    if path.is_dir() or path.suffix == ".safetensors":
        raise ModelError(f"The adapter {path} is not a GGUF file. {_CONVERT}.", "resolve")
    header = _header(path)
    values = header.values
    if values.get("general.type") != "adapter" or values.get("adapter.type") != "lora":
        raise ModelError(f"{path} is not a LoRA adapter. Name one.", "resolve")
    if "adapter.alora.invocation_tokens" in values:
        raise ModelError(
            f"{path} is an activated LoRA, which starts partway through a prompt. "
            "That is not supported: use a plain LoRA.",
            "resolve",
        )
    alpha = header.value_types.get("adapter.lora.alpha", GGUFValueType.FLOAT32)
    shapes = {name: [*dimensions, 1, 1] for name, dimensions in header.dimensions.items()}
    pairs = [(n, a, shapes.get(f"{n[:-1]}b", a)) for n, a in shapes.items() if n.endswith("lora_a")]
    if (
        not isinstance(values.get("general.architecture"), str)
        or alpha != GGUFValueType.FLOAT32
        or not pairs
        or not all(_fits(*pair) for pair in pairs)
    ):
        raise ModelError(f"The adapter {path} is malformed. {_CONVERT}.", "resolve")


def _fits(name: str, a: list[int], b: list[int]) -> bool:
    """What llama.cpp leaves unchecked until it builds a graph, where it aborts."""
    rank = a[0] if name.startswith("token_embd") else a[1]
    return 0 < rank == b[0] and a[2:4] == b[2:4] and (a[2:4] == [1, 1] or "_exps" in name)


def _header(path: Path) -> Header:
    try:
        return read_whole(path)
    except OSError as error:
        raise ModelError(
            f"Cannot read {path}: {error}. Check its permissions.", "resolve"
        ) from None
