"""What a model is called, and what its users are told about it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from llamakv.core.model_info import ModelInfo
from llamakv.core.shards import model_stem
from llamakv.core.vocabulary import Vocabulary
from llamakv.models.names import FolderName, parse_name

if TYPE_CHECKING:  # It loads llama.cpp.
    from llamakv.models.shape import Shape


def name_of(source: str | os.PathLike[str]) -> str:
    """A repository, or another app's model, keeps its name. A path shows only its last part."""
    match parse_name(source):
        case FolderName(path, quant):
            return f"{path.name}:{quant}" if quant else path.name
        case Path() as path:
            return model_stem(path.name)
        case _:
            return os.fspath(source)


def model_info(
    source: str | os.PathLike[str], shape: "Shape", vocabulary: Vocabulary, context: int
) -> ModelInfo:
    specials = {text: token.id for text, token in vocabulary.specials.items()}
    return ModelInfo(
        name=name_of(source),
        context=context,
        trained_context=shape.n_ctx_train,
        vocabulary_size=vocabulary.size,
        bos_id=vocabulary.bos,
        eos_id=vocabulary.eos,
        end_ids=vocabulary.end_of_generation,
        special_ids=specials,
        metadata=dict(shape.metadata),
    )
