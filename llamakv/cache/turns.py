"""Tell the checkpoints that serve one chat's next turn from those that many prompts share."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TurnMark:
    """Stands for the checkpoints before and after one reply. A store drops them together."""

    position: int
    """Where the reply is opened."""
    after_tool: bool
    """Whether the reply follows a tool's result, and so is a later round of its turn."""
