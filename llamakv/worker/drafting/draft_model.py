"""Draft with a small model, which has a prefix cache of its own."""

from time import perf_counter as _clock

from llamakv.cache.tree import Sequence
from llamakv.core.errors import ModelError
from llamakv.core.vocabulary import Vocabulary
from llamakv.native.sampling import Logits
from llamakv.worker.drafting.draft_pool import DraftPool
from llamakv.worker.drafting.drafter import Acceptance, Drafter
from llamakv.worker.loading.load import Loaded
from llamakv.worker.request.state import Request
from llamakv.worker.step import RequestSlice

# The most tokens of a prompt that it reads per step, so that streams keep flowing meanwhile.
_CATCH_UP = 128


class DraftModel(Drafter):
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
        self._acceptance = Acceptance()
        self._context = loaded.context
        self._limit = loaded.limit
        self._pool = DraftPool(loaded.context)

    def chances(self, request: Request, most: int) -> list[float]:
        return self._acceptance.chances(request, most)

    def draft(self, request: Request, count: int) -> list[int]:
        """Greedy tokens after the request's. Empty while it is still reading the prompt."""
        tokens = request.tokens
        if len(tokens) + count > self._limit or max(tokens) >= self._shared:
            return []
        sequence = self._pool.acquire(self._pool.tree_for(request), tokens[:-1])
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
        self._acceptance.expect(request, draft)
        return draft

    def tidy(self) -> None:
        self._pool.tidy()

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
