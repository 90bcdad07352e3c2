"""What `Engine.model` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    """An engine's model. Any thread may read it."""

    name: str
    """A repository as it was named, a folder's name, or a file's stem."""
    context: int
    """The most tokens that one request may hold in this engine."""
    trained_context: int
    """The context that the model's file declares. `context` is less where `n_ctx` is."""
    vocabulary_size: int
    """Token ids go from 0 up to this."""
    bos_id: int | None
    """The token that starts a text, if the model has one."""
    eos_id: int | None
    """The token that ends a text, if the model has one."""
    end_ids: frozenset[int]
    """Every token that ends a reply."""
    special_ids: Mapping[str, int] = field(repr=False)
    """The id of each special token, by its text."""
    metadata: Mapping[str, Any] = field(repr=False)
    """The values in the file's header by key, after `kv_overrides`. Lists of texts, long lists and
    those of the vocabulary are left out.
    """
