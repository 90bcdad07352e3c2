"""Draft with a small model, which has a prefix cache of its own."""

from time import perf_counter as _clock
from weakref import WeakKeyDictionary

from llamakv.cache.pool import Pool
from llamakv.cache.tree import PrefixTree, Sequence
from llamakv.core.errors import ModelError
from llamakv.core.vocabulary import Vocabulary
from llamakv.native.sampling import Logits
from llamakv.worker.loading.load import Loaded
from llamakv.worker.request.state import Request
from llamakv.worker.step import RequestSlice

# The most tokens of a prompt that it reads per step, so that streams keep flowing meanwhile.
_CATCH_UP = 128


class DraftModel:
    """A small model that guesses the next tokens of the large one."""

    def __init__(self, loaded: Loaded, target: Vocabulary) -> None:
        own = loaded.model.vocabulary
        # Sizes of one family pad their vocabularies differently.
        self._shared = min(own.size, target.size)
        if self._shared < 0.99 * max(own.size, target.size) or any(
            own.piece(token) != target.piece(token) for token in range(0, self._shared * 9 // 10, 7)
        ):
            raise ModelError(
                "draft_model has another vocabulary than the model. "
                "Choose a smaller model of the same family."
            )
        if not loaded.context.memory.can_roll_back:
            raise ModelError(
                "draft_model has recurrent layers, so it cannot take a wrong draft back. "
                "Choose an attention-only model."
            )
        self.seconds_per_token = 0.0
        self._context = loaded.context
        self._limit = loaded.limit
        sizes = loaded.context.sizes
        self._pool = Pool(loaded.context.memory, sizes.n_ctx, sizes.n_seq_max)
        self._trees: WeakKeyDictionary[PrefixTree, PrefixTree] = WeakKeyDictionary()

    def guess(self, request: Request, count: int) -> list[int]:
        """Greedy tokens after the request's. Empty while it is still reading the prompt."""
        tokens = request.tokens
        if len(tokens) + count > self._limit or max(tokens) >= self._shared:
            return []
        assert request.tree is not None
        tree = self._trees.setdefault(request.tree, PrefixTree(keeps=True))
        sequence = self._pool.acquire(tree, tokens[:-1])
        done = len(sequence.tokens)
        unread = tokens[done : done + min(_CATCH_UP, self._context.sizes.n_batch)]
        draft: list[int] = []
        while len(draft) < count:
            logits = self._decode(request, sequence, unread)
            if logits is None or len(sequence.tokens) < len(tokens):
                break
            unread = [int(logits[0, : self._shared].argmax())]
            draft += unread
        self._pool.release(sequence)
        return draft

    def forget_retired(self) -> None:
        """Drop what was computed for requests whose cache has been reset or is not kept."""
        kept = {own for theirs, own in self._trees.items() if theirs.keeps}
        for tree in {sequence.tree for sequence in self._pool.sequences.values()} - kept:
            self._pool.drop_idle(tree)

    def _decode(self, request: Request, sequence: Sequence, tokens: list[int]) -> Logits | None:
        self._pool.make_room(len(tokens))
        started = _clock()
        logits = self._context.decode(
            [RequestSlice(request, sequence.id, len(sequence.tokens), tokens, 1)]
        )
        if len(tokens) <= 2:
            self.seconds_per_token += 0.3 * (_clock() - started - self.seconds_per_token)
        self._pool.extend(sequence, tokens)
        return logits
