"""What an architecture tells the writer: its settings, and where each tensor comes from."""

from dataclasses import dataclass, field

from llamakv.models.convert.checkpoint import Floats

Metadata = dict[str, bool | int | float | str | bytes | list[str] | list[int] | list[float]]


@dataclass(frozen=True, slots=True)
class Weight:
    """One GGUF tensor, and the checkpoint's tensor (`source`, of `shape`) that it is made from."""

    name: str
    source: str
    shape: tuple[int, ...]
    transposed: bool = False
    rotary_head: int = 0
    """For queries and keys, the head size: transformers rotates a head's two halves against each
    other and llama.cpp its adjacent pairs, so the rows are reordered."""
    half: int | None = None
    """For experts whose gate and up projections are stored as one, the half to take."""
    exact: bool = False
    """Keep as F32, as all vectors are."""
    sensitive: bool = False
    """Keep as F16 in a Q8_0 file."""


@dataclass(frozen=True, slots=True)
class Layout:
    """A model as llama.cpp wants it."""

    architecture: str
    vocab_size: int
    settings: Metadata
    """Keys without the architecture's prefix."""
    weights: list[Weight]
    prefix: str
    """What a checkpoint may or may not put before the names of its tensors."""
    ignored: tuple[str, ...]
    """The endings of the names of stored buffers, which are not weights."""
    computed: dict[str, Floats] = field(default_factory=dict)
