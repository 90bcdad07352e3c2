"""What a request has dropped so far, and whether its policy must be asked."""

from dataclasses import dataclass

from llamakv.cache.token_map import TokenMap


@dataclass(slots=True)
class DropState:
    token_map: TokenMap | None = None
    """What was left after the last drop, in this request or before it."""
    sampled_in_map: int = 0
    """How many of the request's sampled tokens that token map covers."""
    handed_on: bool = False
    """Whether a later request will go on from the token map."""
    compacts: bool = False
    """Whether the policy is to be applied at the end, even if there is room."""
    asked_policy: bool = False

    @property
    def private(self) -> bytes:
        return b"" if self.token_map is None else self.token_map.private

    def is_needed(self, *, ended: bool) -> bool:
        """Whether anyone will use the token map's tree after the request has left it."""
        if self.token_map is None or not self.token_map.private:
            return True
        return self.token_map.holders.shared or (ended and self.handed_on)

    def current(self, tokens: list[int], sampled: list[int]) -> TokenMap:
        """The token map on a request's tokens as they are now."""
        if self.token_map is None:
            return TokenMap.whole(tokens)
        return self.token_map.follow(self.token_map.logical + sampled[self.sampled_in_map :])
