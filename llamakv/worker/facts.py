"""What callers may know about a loaded model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamakv.core.embedding import Framing
from llamakv.core.model_info import ModelInfo
from llamakv.core.reply_format import ReplyFormat, ToolSupport


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFacts:
    """Fixed once the model has loaded, so any thread may read them."""

    model: ModelInfo
    file_name: str
    limit: int
    """The most tokens that one request may hold."""
    parallel: int
    defaults: Mapping[str, Any]
    """The request options of the model's file, under the engine's own."""
    end_of_generation: frozenset[int]
    needs_checkpoints: bool
    """Whether its state can be resumed only where a checkpoint was taken."""
    generates: bool
    scores_pairs: bool
    """Whether it is a reranker."""
    width: int
    """The numbers in a vector."""
    framing: Framing
    reply_format: ReplyFormat
    tool_support: ToolSupport
    media: tuple[str, ...]
