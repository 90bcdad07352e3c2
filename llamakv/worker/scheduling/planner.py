"""Decide which tokens of the running requests go into the next step.

There is no prefill mode and no decode mode: a request has tokens that are not computed yet, and
a step spends one budget on them.
"""

from dataclasses import replace

from llamakv.cache.memory import Memory
from llamakv.worker.request.shares import Shares
from llamakv.worker.request.state import Request
from llamakv.worker.scheduling.following import is_being_computed
from llamakv.worker.scheduling.grouping import Grouping
from llamakv.worker.step import PromptBudget, RequestSlice

# A prompt counts as this much shorter for every step that passes it over.
_AGEING = 0.9
# Beside ordinary requests, those of negative priority get one step in this many.
_LOW_PRIORITY_PERIOD = 32
# A user's prompt tokens count half as much once this many more have been read for anyone.
_HALF_LIFE_TOKENS = 512
# Users whose recent tokens differ by less count as equals, of whom the shortest prompt goes first.
_EQUAL_TOKENS = 128


class Planner:
    """The choice of how many of each running request's tokens go into a step."""

    def __init__(self, memory: Memory, budget: PromptBudget, n_batch: int) -> None:
        self.steps = 0
        self._memory = memory
        self._budget = budget
        self._n_batch = n_batch
        self._grouping = Grouping()
        self._recent_tokens = Shares()

    def steady(self, running: list[Request]) -> list[RequestSlice]:
        """The commonest step, planned in one pass. Empty unless everyone just generates."""
        slices: list[RequestSlice] = []
        for request in running:
            sequence, tokens = request.sequence, request.tokens
            if (
                sequence is None
                or len(tokens) != len(sequence.tokens) + 1
                or len(tokens) > request.context
                or not request.samples
                or request.adapters != running[0].adapters
                or (request.settings.priority < 0) != (running[0].settings.priority < 0)
                or request.cancelled
                or request.feed.should_pause()
            ):
                return []
            slices.append(RequestSlice(request, sequence.id, len(tokens) - 1, tokens[-1:], 1))
        return slices

    def choose(self, ready: list[Request], *, brief: bool = False) -> list[RequestSlice]:
        """Generating requests first, then prompts in the order of `_rank`.

        A `brief` step is as short as if someone's next token waited for it.
        """
        if not ready:
            return []
        if self.steps % _LOW_PRIORITY_PERIOD:
            ready = [r for r in ready if r.settings.priority >= 0] or ready
        group = self._grouping.group(ready, self.steps)
        budget = self._budget.shared()
        lone = budget if brief or len(ready) > len(group) else self._budget.lone()
        if group[0].span is not None:
            request = min(group, key=self._rank)
            assert request.span is not None
            most = min(lone, self._n_batch) if request.span.causal else self._n_batch
            part = self._read(request, min(request.until_boundary, most))
            return [replace(part, media=request.media)]
        slices = []
        prompts = []
        room = self._n_batch - sum(r.generates for r in group)
        for request in group:
            if request.generates:
                slices.append(_slice(request, min(request.until_boundary, room + 1)))
                room -= len(slices[-1].tokens) - 1
            else:
                prompts.append(request)
        prompts.sort(key=self._rank)
        heaviness = {request: self._heaviness(request) for request in prompts}
        answered = None
        for request in prompts:
            count = min(request.until_boundary, room, budget if slices else lone)
            if is_being_computed(request, slices, self._memory):
                request.last_step = self.steps
            elif count > 0 and (answered is None or heaviness[request] <= answered):
                slices.append(self._read(request, count))
                room, budget = room - count, budget - count
                if slices[-1].outputs:  # No heavier user's prompt may delay this first token.
                    answered = heaviness[request]
        return slices

    def _read(self, request: Request, count: int) -> RequestSlice:
        """A slice of a prompt, which counts against its user."""
        self._recent_tokens.fade(0.5 ** (count / _HALF_LIFE_TOKENS))
        self._recent_tokens.add(request, count)
        return _slice(request, count)

    def _heaviness(self, request: Request) -> tuple[float, float]:
        key, salt = self._recent_tokens.of(request)
        return key // _EQUAL_TOKENS, salt // _EQUAL_TOKENS

    def _rank(self, request: Request) -> tuple[float, ...]:
        """The highest priority, then the user who has had least of late, then the shortest."""
        length = request.pending * _AGEING ** (self.steps - request.last_step)
        return -request.settings.priority, *self._heaviness(request), length


def _slice(request: Request, count: int) -> RequestSlice:
    assert request.sequence is not None
    start = request.computed
    outputs = int(request.samples and count == request.pending)
    return RequestSlice(
        request, request.sequence.id, start, request.tokens[start : start + count], outputs
    )
