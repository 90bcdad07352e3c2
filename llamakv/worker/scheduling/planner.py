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
from llamakv.worker.scheduling.priorities import LOW_PRIORITY_PERIOD, taking_part
from llamakv.worker.scheduling.turns import PromptTokens
from llamakv.worker.step import PromptBudget, RequestSlice

# A prompt counts as this much shorter for every step that passes it over.
_AGEING = 0.9


class Planner:
    """The choice of how many of each running request's tokens go into a step."""

    def __init__(self, memory: Memory, budget: PromptBudget, n_batch: int) -> None:
        self.steps = 0
        self._memory = memory
        self._budget = budget
        self._n_batch = n_batch
        self._grouping = Grouping()
        self._prompt_tokens = PromptTokens()
        self._last_guest_step = -2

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
                or request.output.opening
                or request.adapters != running[0].adapters
                or (request.settings.priority < 0) != (running[0].settings.priority < 0)
                or request.cancelled
                or request.feed.should_pause()
            ):
                return []
            slices.append(RequestSlice(request, sequence.id, len(tokens) - 1, tokens[-1:], 1))
        return slices

    def choose(
        self, ready: list[Request], crowd: Shares | None = None, *, awaited: bool = False
    ) -> list[RequestSlice]:
        """Generating requests first, then prompts in the order of `_rank`.

        `crowd` counts the unfinished requests, if several users keep the engine busy. Steps are
        then short, for whoever comes next, unless they serve a guest among far heavier users.
        They are also short if they are `awaited`, by a reply that is not among the ready ones.
        """
        if not ready:
            return []
        if self.steps % LOW_PRIORITY_PERIOD:
            ready = taking_part(ready)
        group = self._grouping.group(ready, self.steps)
        budget = self._budget.shared()
        prompts = sorted((r for r in group if not r.generates), key=self._rank)
        heavy = {r for r in group if crowd and prompts and crowd.dwarfs(r, prompts[0])}
        brief = awaited or len(ready) > len(group) or (crowd is not None and not heavy)
        lone = budget if brief else self._budget.lone()
        if group[0].span is not None:
            request = min(group, key=self._rank)
            assert request.span is not None
            most = min(lone, self._n_batch) if request.span.causal else self._n_batch
            part = _slice(request, min(request.until_boundary, most))
            self._prompt_tokens.note({request: len(part.tokens)}, group)
            return [replace(part, media=request.media)]
        if heavy and prompts[0].pending <= budget and self.steps > self._last_guest_step + 1:
            self._last_guest_step = self.steps  # Its first token waits for none of theirs.
            group = [r for r in group if r not in heavy]
        slices = []
        room = self._n_batch - sum(r.generates for r in group)
        for request in group:
            if request.generates:
                slices.append(_slice(request, min(request.until_boundary, room + 1)))
                _add_opening(slices[-1], room + 1)
                room -= len(slices[-1].tokens) - 1
        read: dict[Request, int] = {}
        answered = None
        for request in (r for r in prompts if r in group):
            lead = self._prompt_tokens.lead(request)
            count = min(request.until_boundary, room, budget if slices else lone)
            if is_being_computed(request, slices, self._memory):
                request.last_step = self.steps
            elif count > 0 and (answered is None or lead <= answered):
                slices.append(_slice(request, count))
                _add_opening(slices[-1], room)
                read[request] = count
                room, budget = room - len(slices[-1].tokens), budget - count
                if slices[-1].outputs:  # No heavier user's prompt may delay this first token.
                    answered = lead
        if read:
            self._prompt_tokens.note(read, prompts)
        return slices

    def _rank(self, request: Request) -> tuple[float, ...]:
        """The highest priority, then the user who has had least of late, then the shortest."""
        length = request.pending * _AGEING ** (self.steps - request.last_step)
        return -request.settings.priority, *self._prompt_tokens.lead(request), length


def _add_opening(part: RequestSlice, most: int) -> None:
    """Let a prompt's last slice go on with what a grammar forces, if it may hold so many."""
    request = part.request
    opening = request.output.opening if part.outputs else []
    if len(opening) <= min(most - len(part.tokens), request.context - len(request.tokens)):
        part.tokens += opening
        part.opening = len(opening)


def _slice(request: Request, count: int) -> RequestSlice:
    assert request.sequence is not None
    start = request.computed
    outputs = int(request.samples and count == request.pending)
    return RequestSlice(
        request, request.sequence.id, start, request.tokens[start : start + count], outputs
    )
