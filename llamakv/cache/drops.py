"""What is known about dropped tokens. No other module keeps any state about them.

`TokenMap` says which tokens are left. `Drops` is the frozen record that one request hands to the
next, and `DropState` is what a running request changes.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

from llamakv.cache.tree import common_length

Mark = tuple[str, int]
"""A message's role, and the position of the token at which its text starts, or -1."""


@dataclass(slots=True)
class _Holders:
    """Common to all maps of one private tree, so that a running request learns of a fork."""

    shared: bool = False
    """Whether someone else may still need the tree after the next drop."""


@dataclass(frozen=True, slots=True)
class TokenMap:
    """Maps logical tokens, which the text spells, to resident ones, which the model sees."""

    tokens: list[int]
    """The resident tokens."""
    origins: list[int]
    """The logical position of each."""
    logical: list[int]
    """The logical tokens from `base` on. Those before it are settled, and not compared again."""
    base: int = 0
    private: bytes = b""
    """Names the tree that holds its approximate KV. Empty if the KV is exact."""
    holders: _Holders = field(default_factory=_Holders, compare=False)

    @classmethod
    def whole(cls, tokens: list[int]) -> Self:
        return cls(list(tokens), list(range(len(tokens))), list(tokens))

    def follow(self, logical: list[int]) -> Self:
        """The token map on other tokens from `base` on. Drops hold as far as those are the same."""
        same = common_length(self.logical, logical)
        count = bisect_left(self.origins, self.base + same)
        exact = count == self.base + same
        return replace(
            self,
            tokens=self.tokens[:count] + logical[same:],
            origins=[*self.origins[:count], *range(self.base + same, self.base + len(logical))],
            logical=list(logical),
            private=b"" if exact else self.private,
        )

    def keep(self, indices: Sequence[int], private: bytes) -> Self:
        tokens, origins = ([items[n] for n in indices] for items in (self.tokens, self.origins))
        holders = self.holders if private == self.private else _Holders()
        return replace(self, tokens=tokens, origins=origins, private=private, holders=holders)

    def share(self) -> None:
        """Note that it has a second holder, who needs its KV even after the first drops more."""
        self.holders.shared = True

    def rebased(self, base: int) -> Self:
        """The same map, with the tokens before `base` settled."""
        return replace(self, base=base, logical=self.logical[base - self.base :])

    def resident(self, position: int) -> int:
        """How many resident tokens come before a logical position."""
        return bisect_left(self.origins, position)

    def to_json(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("tokens", "origins", "logical", "base")}
        return {**fields, "private": self.private.hex()}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        tokens, origins, logical = (
            [int(n) for n in saved[name]] for name in ("tokens", "origins", "logical")
        )
        if len(tokens) != len(origins) or any(a >= b for a, b in pairwise([-1, *origins])):
            raise ValueError("its map of dropped tokens is out of order")
        private = bytes.fromhex(saved["private"])
        return cls(tokens, origins, logical, int(saved["base"]), private, _Holders(shared=True))


@dataclass(frozen=True, slots=True)
class Drops:
    """What a conversation's last prompt was made of, if it has lost tokens."""

    messages: Sequence[Mapping[str, Any]]
    marks: list[Mark]
    token_map: TokenMap
    head: str = ""

    def before(self, n: int) -> "Drops | None":
        """What still holds when message `n` is replaced, even by the same text."""
        starts = [start for _, start in self.marks[n:] if start >= 0]
        if not starts:
            return self
        if (kept := starts[0] - self.token_map.base) < 0:
            return None
        token_map = self.token_map.follow(self.token_map.logical[:kept])
        return replace(
            self, messages=self.messages[: n + 1], marks=self.marks[: n + 1], token_map=token_map
        )


@dataclass(slots=True)
class DropState:
    """What a running request has dropped so far, and whether its policy must be asked."""

    token_map: TokenMap | None = None
    """What was left after the last drop, in this request or before it."""
    sampled_in_map: int = 0
    """How many of the request's sampled tokens that map covers."""
    handed_on: bool = False
    """Whether a later request will go on from the map."""
    compacts: bool = False
    """Whether the policy is still to be applied at the end, even if there is room."""
    asked_policy: bool = False

    @property
    def private(self) -> bytes:
        return b"" if self.token_map is None else self.token_map.private

    def is_needed(self, *, ended: bool) -> bool:
        """Whether anyone will use the map's tree after the request has left it."""
        if self.token_map is None or not self.token_map.private:
            return True
        return self.token_map.holders.shared or (ended and self.handed_on)

    def current(self, tokens: list[int], sampled: list[int]) -> TokenMap:
        """The map of a request's tokens as they are now."""
        if self.token_map is None:
            return TokenMap.whole(tokens)
        return self.token_map.follow(self.token_map.logical + sampled[self.sampled_in_map :])

    def note_asked(self, *, to_compact: bool) -> None:
        self.asked_policy = True
        if to_compact:
            self.compacts = False

    def note_dropped(self, token_map: TokenMap, sampled: int) -> None:
        self.token_map = token_map
        self.sampled_in_map = sampled
