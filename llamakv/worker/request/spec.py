"""What goes into the worker, and what comes back. Both are frozen, so any thread may hold them.

They refer to two flags that can be raised once, from any thread: `Lineage.is_reset`, and a token
map's `share`. Each tells a running request of something that happened after it was sent.
"""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from llamakv.cache.drops import Drops
from llamakv.core.options import Settings
from llamakv.core.results import Result
from llamakv.prompt.inputs import PromptInput

if TYPE_CHECKING:
    from llamakv.cache.tiers.tier import Tier

Kind = Literal["generate", "prefill", "warm", "compact"]
"""What a request is for. Only the first samples tokens.

- `generate`: compute the prompt, and write a reply, or score the prompt's continuations.
- `prefill`: compute the prompt into the cache.
- `warm`: a prefill that runs only while no other request can.
- `compact`: a prefill that ends by applying the overflow policy, even if there is room.
"""


@dataclass(eq=False)
class Lineage:
    """A token that all requests of one call share: a reply's rounds, and the warming after them."""

    is_reset: bool = False
    """Set by the worker's side when a reset covers the call. Its requests then cache nothing."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestSpec:
    """The description of one request."""

    kind: Kind
    prompt: PromptInput
    settings: Settings
    """`max_tokens` is 0 for every kind but `generate`."""
    chat: bool = False
    """Whether the reply is an assistant's message, which may hold reasoning and tool calls."""
    hands_on_drops: bool = False
    """Whether a later request will go on from this one's drops, so that their KV must stay."""
    source: "Tier | None" = None
    """A saved file to restore from, ahead of the tiers."""
    after: Future[Any] | None = None
    """Work that its prompt is built from, such as a search. Later requests do not wait for it."""
    lineage: Lineage = field(default_factory=Lineage)

    def __post_init__(self) -> None:
        assert (self.kind == "generate") == (self.settings.max_tokens != 0)


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a request ended."""

    result: Result | BaseException
    drops: Drops | None
    """What the next request must go on from, if this one or an earlier one dropped tokens."""
