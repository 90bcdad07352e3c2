"""What `score` and `classify` return."""

import math
from dataclasses import dataclass

from llamakv.core.results import Logprob


@dataclass(frozen=True, slots=True)
class Score:
    """How likely the model finds one continuation of a prompt."""

    logprobs: list[Logprob]
    """One for each of its tokens, given the prompt and the tokens before."""

    @property
    def logprob(self) -> float:
        """The natural logarithm of the whole continuation's probability."""
        return math.fsum(entry.logprob for entry in self.logprobs)

    @property
    def token_ids(self) -> list[int]:
        """The continuation's tokens."""
        return [entry.token_id for entry in self.logprobs]

    @property
    def perplexity(self) -> float:
        """The inverse of the geometric mean of its tokens' probabilities."""
        try:
            return math.exp(-self.logprob / len(self.logprobs))
        except OverflowError:
            return math.inf

    def __repr__(self) -> str:
        return f"<Score logprob={self.logprob:.4f} of {len(self.logprobs)} tokens>"


@dataclass(frozen=True, slots=True)
class Verdict:
    """The model's choice among labels."""

    label: str
    """The likeliest label."""
    probabilities: dict[str, float]
    """Each label's share, in the order given. They sum to 1."""

    def __str__(self) -> str:
        return self.label
