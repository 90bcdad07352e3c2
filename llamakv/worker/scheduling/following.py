"""Who waits for tokens that another request is about to compute."""

from llamakv.cache.memory import Memory
from llamakv.worker.request.state import Request
from llamakv.worker.step import RequestSlice


def is_being_computed(request: Request, slices: list[RequestSlice], memory: Memory) -> bool:
    """Whether this step computes the request's next token already, for someone else."""
    start = request.computed
    for part in slices:
        leader = part.request
        if memory.can_roll_back:
            end = start + 1 if part.start == start else 0
        else:  # Only a checkpoint can be taken over.
            end = min((at for at in leader.checkpoints if at > max(start, part.start)), default=0)
        if (
            0 < end <= min(len(request.tokens) - request.samples, request.context)
            and leader.tree is request.tree
            and leader.tokens[:end] == request.tokens[:end]
        ):
            return True
    return False


def awaits_media(request: Request, running: list[Request], memory: Memory) -> bool:
    """Whether another request is ahead with the span that this one is about to begin."""
    if (span := request.span) is None or request.computed > span.start:
        return False
    earlier = running[: running.index(request)]
    for other in running:
        end = span.end
        if not memory.can_roll_back:  # Only a checkpoint can be taken over.
            end = min((at for at in other.checkpoints if at >= span.end), default=0)
        if (
            other.tree is request.tree
            and other.settings.priority >= request.settings.priority
            and span.start + (other not in earlier) <= other.computed < end
            and end <= len(request.tokens) - request.samples
            and other.tokens[:end] == request.tokens[:end]
        ):
            return True
    return False
