"""What a request's caller is told: its progress, its usage, and in the end its result."""

import time
from dataclasses import replace
from itertools import groupby

from llamakv.cache.spans import FIRST_CELL
from llamakv.core.events import Reasoning
from llamakv.core.results import CacheReport, FinishReason, Result, Timings, Usage
from llamakv.core.stats import RequestState, RequestStats
from llamakv.worker.request.state import EXCERPT, Request, Status


def progress(request: Request) -> RequestStats:
    sampled = 0 if request.prompt is None else len(request.output.token_ids)
    state: RequestState
    match request.status:
        case Status.PREPARING | Status.WAITING:
            state = "queued"
        case Status.PREEMPTED | Status.PAUSED:
            state = "parked"
        case Status.RUNNING | Status.FINISHED:
            state = "generating" if sampled else "prefilling"
    return RequestStats(
        id=request.feed.id,
        state=state,
        prompt_tokens=0 if request.prompt is None else len(request.prompt.tokens),
        prefilled_tokens=request.account.reached,
        cached_tokens=request.account.cached,
        completion_tokens=sampled,
    )


def usage(request: Request) -> Usage:
    prompt = request.prompt
    return Usage(
        prompt_tokens=0 if prompt is None else len(prompt.tokens),
        cached_tokens=request.account.cached,
        dropped_tokens=request.account.dropped,
        completion_tokens=len(request.sampled),
        reasoning_tokens=0 if prompt is None else request.output.stream.reasoning_tokens,
    )


def finish(request: Request, reason: FinishReason) -> None:
    """Emit what was held back, make the result, and finish the request with it."""
    prompt = request.prompt
    if prompt is not None:
        request.output.flush(reason)
    feed = request.feed
    ids = request.sampled
    message = feed.message()
    if reason == "cancelled":
        request.cancel()  # A cancel_event may be cleared again.
    if ids and prompt is not None and prompt.remember is not None:
        prompt.remember(message, ids, lambda: not request.spec.lineage.is_reset)
    result = Result(
        text=feed.text(),
        reasoning=feed.text(Reasoning),
        tool_calls=feed.calls(),
        stop_string=None if prompt is None else request.output.stream.stop_string,
        finish_reason="tool_calls" if reason == "stop" and "tool_calls" in message else reason,
        token_ids=ids,
        messages=[message] if request.spec.chat and ids else [],
        logprobs=None if prompt is None else request.output.logprobs,
        parsed=None if prompt is None else request.output.parsed,
        usage=usage(request),
        timings=_timings(request, len(ids)),
        cache=_cache(request),
        sources=[] if prompt is None else list(prompt.sources),
    )
    request.finish(result)


def _timings(request: Request, sampled: int) -> Timings:
    now = time.perf_counter()
    called = request.called_at
    first = request.output.first_token_at if sampled else None
    return Timings(
        queued=(request.started_at or now) - called,
        first_token=None if first is None else first - called,
        total=now - called,
        tokens_per_second=(sampled - 1) / (now - first) if first and sampled > 1 else None,
    )


def _cache(request: Request) -> CacheReport:
    length, theirs = request.account.nearest
    tier = next((name for name, _ in request.account.served().most_common()), None)
    report = CacheReport(tier=tier, matched_tokens=length)
    if not request.settings.explain_cache or request.prompt is None:
        return report
    ours = request.prompt.tokens[length : length + EXCERPT]
    return replace(report, prompt_text=_spell(request, ours), cached_text=_spell(request, theirs))


def _spell(request: Request, tokens: list[int]) -> str:
    piece = request.output.vocabulary.piece
    runs = groupby(tokens, lambda token: token >= FIRST_CELL)
    pieces = (b"[media]" if media else b"".join(map(piece, run)) for media, run in runs)
    return b"".join(pieces).decode(errors="replace")
