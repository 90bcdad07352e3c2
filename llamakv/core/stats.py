"""What `Engine.stats()` and `Engine.health()` return."""

from dataclasses import dataclass
from typing import Literal

RequestState = Literal["queued", "prefilling", "generating", "parked"]


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestStats:
    """An unfinished request. `prompt_tokens` is 0 until the prompt has been tokenized."""

    id: str
    state: RequestState
    prompt_tokens: int
    prefilled_tokens: int
    """How many of the prompt's tokens are cached or computed by now."""
    completion_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class TierStats:
    """One place that holds KV."""

    hits: int
    """Finished requests that took tokens from it."""
    tokens_saved: int
    bytes: int
    """What it held when this engine last wrote to it. A shared tier counts every engine's."""
    faults: int
    """Failed calls and damaged chunks."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A snapshot of an engine. Counts of tokens, steps and seconds are totals since it opened."""

    n_ctx: int
    n_threads: int
    n_gpu_layers: int
    parallel: int
    kernels: tuple[str, ...]
    """Which of llamakv's own CPU kernels have run. Empty when llama.cpp computes everything."""

    queued: int
    """Requests that are waiting to start, or parked."""
    running: int
    requests: tuple[RequestStats, ...]
    used_cells: int
    used_sequences: int
    tiers: dict[str, TierStats]
    """By name, fastest first: `pool`, then those in use of `ram`, `disk` and `valkey`."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    decoded_tokens: int
    """Tokens that went through the model: uncached prompt, generated and drafted ones."""
    drafted_tokens: int
    accepted_tokens: int
    encoded_spans: int
    """Runs of the projector, each on a picture, a tile, a frame or a stretch of sound."""
    steps: int
    decode_seconds: float
    """Time inside llama.cpp's decode call."""
    busy_seconds: float
    """All the time that the worker was not idle."""


@dataclass(frozen=True, slots=True)
class Health:
    """True while the engine takes requests. `error` is what ended a `failed` one."""

    state: Literal["new", "loading", "ready", "closed", "failed"]
    error: BaseException | None = None

    @property
    def ok(self) -> bool:
        return self.state == "ready"

    def __bool__(self) -> bool:
        return self.ok
