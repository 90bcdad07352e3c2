"""What a request makes of its computed branches. A reply goes on in the fork that it chooses."""

from llamakv.cache.pool import Pool
from llamakv.cache.tree import Sequence
from llamakv.core.results import FinishReason
from llamakv.native.sampling import Logits
from llamakv.worker.request.state import Request
from llamakv.worker.scheduling.branches import Brancher, BranchSlice

Computed = list[tuple[BranchSlice, Logits]]
"""One request's slices of a step, each with its rows of logits."""


def decide(
    brancher: Brancher, pool: Pool, request: Request, computed: Computed
) -> tuple[FinishReason | BaseException | None, list[BranchSlice]]:
    """Bring the pool up to date, and let the request go on if it needs no more branches.

    Returns how it ends, if it does, and the slices that now are its own tokens.
    """
    lookahead, start = brancher.waiting[request], len(request.tokens)
    forks: dict[Sequence, list[int]] = {}
    rows: dict[tuple[int, ...], Logits] = {}
    for part, logits in computed:
        if not part.is_fork:
            pool.extend(part.sequence, part.tokens)
            continue
        tokens = forks[part.sequence] = forks.get(part.sequence, []) + part.tokens
        rows |= {tuple(tokens[: len(tokens) - n]): row for n, row in enumerate(logits[::-1])}
    outcome: FinishReason | BaseException | None = None
    taken = None
    try:
        for part, logits in computed:
            for node, row in zip(part.nodes, logits, strict=False):
                lookahead.read(node, row)
        if lookahead.is_done:
            brancher.end(request)
            outcome = _go_on(request, rows)
            written = request.tokens[start:]
            right = (fork for fork, tokens in forks.items() if written[: len(tokens)] == tokens)
            taken = max(right, key=lambda fork: len(forks[fork]), default=None)
    except Exception as error:
        outcome = error
    if taken is not None:
        _move_to(pool, request, taken, forks.pop(taken))
        if outcome is None and not request.pending:
            assert request.output.lookahead is not None
            brancher.start(request, request.output.lookahead)
    for fork in forks:
        pool.drop(fork)
    return outcome, [part for part, _ in computed if part.sequence is taken]


def _go_on(request: Request, rows: dict[tuple[int, ...], Logits]) -> FinishReason | None:
    """For as long as `rows` has the logits after what it writes."""
    output, tokens = request.output, request.tokens
    start = len(tokens)
    outcome = output.resume(tokens)
    while not (outcome or output.lookahead) and (written := tuple(tokens[start:])) in rows:
        outcome = output.step(rows[written], tokens)
    return outcome


def _move_to(pool: Pool, request: Request, fork: Sequence, tokens: list[int]) -> None:
    left = request.sequence
    assert left is not None
    pool.extend(fork, tokens)
    fork.reused = left.reused
    request.hold(fork)
    pool.drop(left)
