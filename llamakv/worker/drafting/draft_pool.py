"""The prefix cache of a drafter that has a context of its own."""

from weakref import WeakKeyDictionary

from llamakv.cache.pool import Pool
from llamakv.cache.tree import PrefixTree
from llamakv.native.context import Context
from llamakv.worker.request.state import Request


class DraftPool(Pool):
    """It has a tree for each of the engine's, so that salts and resets hold here too."""

    def __init__(self, context: Context) -> None:
        super().__init__(context.memory, context.sizes.n_ctx, context.sizes.n_seq_max)
        self._twins: WeakKeyDictionary[PrefixTree, PrefixTree] = WeakKeyDictionary()

    def tree_for(self, request: Request) -> PrefixTree:
        assert request.tree is not None
        return self._twins.setdefault(request.tree, PrefixTree(keeps=True))

    def tidy(self) -> None:
        """Drop what was computed for requests whose cache has been reset or is not kept."""
        kept = {own for theirs, own in self._twins.items() if theirs.keeps}
        for tree in {sequence.tree for sequence in self.sequences.values()} - kept:
            self.drop_idle(tree)
