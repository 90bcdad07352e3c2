"""Which files of a safetensors model a conversion reads."""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path

INDEX = "model.safetensors.index.json"
MODULES, POOLING = "modules.json", "1_Pooling/config.json"
PROMPTS = "config_sentence_transformers.json"
DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "sentence_bert_config.json",
    MODULES,
    POOLING,
    PROMPTS,
    INDEX,
)


def default_quant(folder: Path) -> str:
    """BERT is small, and as Q8_0 its vectors can miss a cosine of 0.999 with the true ones."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # For the converter to report.
        if json.loads((folder / "config.json").read_bytes()).get("model_type") == "bert":
            return "F16"
    return "Q8_0"


def description_files(files: Collection[str]) -> list[str]:
    """The small files: all that is needed to decide whether a model can be converted."""
    return [
        name
        for name in sorted(files)
        if name in DESCRIPTIONS or name.startswith("additional_chat_templates/")
    ]


def list_folder(folder: Path) -> list[str]:
    """The files in `folder` and one level below it, where large quants keep their shards."""
    paths = [*folder.glob("*"), *folder.glob("[!.]*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def source_files(folder: Path) -> list[Path]:
    """Every file whose change calls for a new conversion."""
    files = list_folder(folder)
    weights = [name for name in files if name.endswith(".safetensors") and "/" not in name]
    return [folder / name for name in description_files(files) + weights]
