"""A step: the tokens of one decode call, and how many it may hold."""

from dataclasses import dataclass

from llamakv.cache.tree import Sequence
from llamakv.worker.loading.pace import UPLOAD_WIDTH, Pace
from llamakv.worker.request.spans import MediaSpans
from llamakv.worker.request.state import Request

_SHARED_SECONDS = 0.08
_LONE_SECONDS = 0.5
# Where a plain step is slow, a budget is this many of them, so that little goes to its fixed cost.
_SHARED_STEPS = 2
_LONE_STEPS = 8
_SHARED_FEWEST = 16
_LONE_FEWEST = 64
_FULL_SPEED = 512
"""A lone step may take twice its time to hold this many tokens, since each unpacks all weights."""
_ROUND = 16


@dataclass(slots=True)
class RequestSlice:
    """One request's part of a step. Its last `drafted` tokens are guesses."""

    request: Request
    sequence_id: int
    start: int
    tokens: list[int]
    outputs: int
    drafted: int = 0
    ahead: int = 0
    """How many of its last tokens were drawn natively, each in a step of its own."""
    opening: int = 0
    """How many of its last tokens follow the prompt, because the reply must begin with them."""
    media: MediaSpans | None = None
    """Set if its tokens are cells of media. It then has the step to itself."""
    fork: Sequence | None = None
    """The sequence as it was before the step, if a wrong draft could not be cut off."""

    @property
    def is_prompt(self) -> bool:
        """Whether it is more than a token to sample after, with any replay and drafts."""
        request = self.request
        replays = self.outputs and request.is_rewound and request.generates
        return self.outputs < len(self.tokens) and not replays


class PromptBudget:
    """Turns time into prompt tokens, at the speed that recent steps had."""

    def __init__(self) -> None:
        self.seconds_per_token = _LONE_SECONDS / _LONE_FEWEST
        self._step_seconds = 0.0
        self._telling_width = _SHARED_FEWEST

    def seed(self, pace: Pace | None) -> None:
        if pace is not None and pace.wide is not None:
            # Narrower steps upload no weights, and so say nothing about a prompt's.
            pace = pace.wide
            self._telling_width = UPLOAD_WIDTH
        if pace is not None:
            self._step_seconds, self.seconds_per_token = pace.step_seconds, pace.token_seconds

    def shared(self) -> int:
        """Prompt tokens for a step that someone else's next token waits for."""
        return self._tokens(_SHARED_SECONDS, _SHARED_STEPS, _SHARED_FEWEST)

    def lone(self) -> int:
        """Prompt tokens for a step that holds nobody up. Larger steps cost less per token."""
        stretched = self._tokens(2 * _LONE_SECONDS, _LONE_STEPS, _LONE_FEWEST)
        return self._tokens(_LONE_SECONDS, _LONE_STEPS, min(stretched, _FULL_SPEED))

    def learn(self, tokens: int, seconds: float) -> None:
        if tokens >= self._telling_width:
            self._step_seconds = min(self._step_seconds, seconds)
            # Charged to its tokens, a GPU's fixed cost would keep small steps small.
            speed = max(seconds - self._step_seconds, seconds / 4) / tokens
            # A slow step is often just a busy machine, so it counts for less than a fast one.
            weight = 0.9 if speed < self.seconds_per_token else 0.4
            self.seconds_per_token += weight * (speed - self.seconds_per_token)

    def _tokens(self, seconds: float, steps: int, fewest: int) -> int:
        spare = max(seconds, steps * self._step_seconds) - self._step_seconds
        return max(fewest, int(spare / max(self.seconds_per_token, 1e-9)) // _ROUND * _ROUND)
