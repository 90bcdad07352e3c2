"""What a request has dropped so far, and whether its policy must be asked."""

from dataclasses import dataclass

from llamakv.prompt.window import Window


@dataclass(slots=True)
class DropState:
    window: Window | None = None
    """What was left after the last drop, in this request or before it."""
    sampled_in_window: int = 0
    """How many of the request's sampled tokens that window covers."""
    handed_on: bool = False
    """Whether a later request will go on from the window."""
    compacts: bool = False
    """Whether the policy is to be applied at the end, even if there is room."""
    asked_policy: bool = False

    @property
    def private(self) -> bytes:
        return b"" if self.window is None else self.window.private

    def is_needed(self, *, ended: bool) -> bool:
        """Whether anyone will use the window's tree after the request has left it."""
        if self.window is None or not self.window.private:
            return True
        return self.window.holders.shared or (ended and self.handed_on)

    def current(self, tokens: list[int], sampled: list[int]) -> Window:
        """The window on a request's tokens as they are now."""
        if self.window is None:
            return Window.whole(tokens)
        return self.window.follow(self.window.logical + sampled[self.sampled_in_window :])
