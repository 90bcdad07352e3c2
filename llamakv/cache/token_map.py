"""Which of a prompt's tokens are still there after drops."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

from llamakv.cache.tree import common_length


@dataclass(slots=True)
class Holders:
    """All windows on one private tree have the same, so a running request learns of a fork."""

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
    holders: Holders = field(default_factory=Holders, compare=False)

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
        holders = self.holders if private == self.private else Holders()
        return replace(self, tokens=tokens, origins=origins, private=private, holders=holders)

    def rebased(self, base: int) -> Self:
        """With a later base."""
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
        return cls(tokens, origins, logical, int(saved["base"]), private, Holders(shared=True))
