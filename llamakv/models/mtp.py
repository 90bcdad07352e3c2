"""Find a model's multi-token prediction (MTP) layers, check them, and count their memory."""

from dataclasses import dataclass, replace
from pathlib import Path

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.models.check import read_whole
from llamakv.models.companions import find_drafter
from llamakv.models.shape import Cost, Shape

# By the model's architecture, that of its drafter. llama.cpp aborts on layers that do not fit.
_DRAFTERS = {"qwen35": "qwen35", "qwen35moe": "qwen35moe", "gemma4": "gemma4-assistant"}
_SAME_KEYS = ("key_length", "value_length", "key_length_swa", "value_length_swa")
_BYTES_PER_VOCABULARY_TOKEN = 2 * 64 * 4
"""Its context has rows of logits for about 64 sequences, in the graph and in the output."""


@dataclass(frozen=True, slots=True)
class Mtp:
    """Where MTP layers are."""

    path: Path
    is_inside: bool
    """Whether that is the model's own file."""
    extra_bytes: int
    """Their weights and buffers."""


def find_mtp(model: Path, shape: Shape, config: EngineConfig) -> Mtp | None:
    """Those that the engine will use. A `draft_model` takes their place."""
    if not config.speculation or config.draft_model or shape.architecture not in _DRAFTERS:
        return None
    buffers = shape.n_vocabulary * _BYTES_PER_VOCABULARY_TOKEN
    if shape.has_mtp:
        return Mtp(model, is_inside=True, extra_bytes=shape.layers[-2].weights.size + buffers)
    if (path := find_drafter(model)) is None:
        return None
    return Mtp(path, is_inside=False, extra_bytes=path.stat().st_size + buffers)


def with_mtp_cells(shape: Shape) -> Shape:
    """A hybrid's MTP layer has cells like any of its attention layers. Gemma's has none."""
    if not shape.recurrent:
        return shape
    *blocks, output = shape.layers
    cells = Cost(per_cell=max(block.kv.per_cell for block in blocks))
    return replace(shape, layers=[*blocks, replace(output, kv=cells)])


def check_drafter(path: Path, model: Path) -> None:
    header, theirs = read_whole(path), read_whole(model).values
    ours, kind = header.values, theirs["general.architecture"]
    own_kind = _DRAFTERS[kind]
    width = ours.get(f"{own_kind}.embedding_length_out") or ours.get(f"{own_kind}.embedding_length")
    if (
        ours.get("general.architecture") != own_kind
        or width != theirs.get(f"{kind}.embedding_length")
        or len(ours.get("tokenizer.ggml.tokens", ())) != len(theirs["tokenizer.ggml.tokens"])
        or not any("nextn." in name for name, _, _ in header.tensors)
        or any(
            ours.get(f"{own_kind}.attention.{key}") != theirs.get(f"{kind}.attention.{key}")
            for key in _SAME_KEYS
        )
    ):
        raise ModelError(f"It was made for another model than {model.name}. Replace or remove it.")
