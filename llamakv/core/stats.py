"""What `Engine.stats()` and `Engine.health()` return."""

from dataclasses import dataclass
from typing import Literal

RequestState = Literal["queued", "prefilling", "generating", "parked"]


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestStats:
    """The progress of an unfinished request."""

    id: str
    """Its reply's `id`."""
    state: RequestState
    """`queued`, `prefilling`, `generating`, or `parked` while it is preempted or paused."""
    prompt_tokens: int
    """0 until the prompt has been tokenized."""
    prefilled_tokens: int
    """How many of the prompt's tokens are cached or computed by now."""
    cached_tokens: int = 0
    """The part of `prefilled_tokens` that was not computed for this request."""
    completion_tokens: int
    """The tokens sampled so far."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TierStats:
    """One place that holds KV."""

    hits: int
    """Finished requests that took tokens from it."""
    tokens_saved: int
    """The prompt tokens that it has served."""
    bytes: int
    """What it held when this engine last wrote to it. A shared tier counts every engine's."""
    faults: int
    """Failed calls and damaged chunks."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A snapshot of an engine. Counts of tokens, steps and seconds are totals since it opened."""

    n_ctx: int
    """The cells of the KV pool."""
    n_threads: int
    """The CPU threads in use."""
    n_gpu_layers: int
    """The layers on a GPU."""
    parallel: int
    """The most requests that run together."""
    kernels: tuple[str, ...]
    """Which of llamakv's own CPU kernels have run. Empty when llama.cpp computes everything."""

    queued: int
    """Requests that are waiting to start, or parked."""
    running: int
    """Requests that are prefilling or generating."""
    requests: tuple[RequestStats, ...]
    """Every unfinished request."""
    used_cells: int
    """The cells that hold running or cached tokens."""
    used_sequences: int
    """The sequences that hold them."""
    tiers: dict[str, TierStats]
    """By name, fastest first: `pool`, then those in use of `ram`, `disk` and `valkey`."""

    prompt_tokens: int
    """Of finished requests."""
    cached_tokens: int
    """The part of `prompt_tokens` that was not computed."""
    completion_tokens: int
    """Of finished requests."""
    decoded_tokens: int
    """Tokens that went through the model: uncached prompt, generated and drafted ones."""
    drafted_tokens: int
    """Draft tokens that went into a step."""
    accepted_tokens: int
    """The part of `drafted_tokens` that was right."""
    encoded_spans: int
    """Runs of the projector, each on a picture, a tile, a frame or a stretch of sound."""
    steps: int
    """Decode calls that completed."""
    decode_seconds: float
    """Time inside llama.cpp's decode call."""
    busy_seconds: float
    """All the time that the worker was not idle."""


@dataclass(frozen=True, slots=True)
class Health:
    """An engine's state. It is true while the engine takes requests."""

    state: Literal["new", "loading", "ready", "closed", "failed"]
    """`new`, `loading`, `ready`, `closed` or `failed`."""
    error: BaseException | None = None
    """What ended a `failed` engine."""

    @property
    def ok(self) -> bool:
        """Whether it is `ready`."""
        return self.state == "ready"

    def __bool__(self) -> bool:
        return self.ok
