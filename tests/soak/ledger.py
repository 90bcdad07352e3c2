"""Audit every request that reaches the engine, whoever made it, when the engine is at rest."""

import asyncio
import gc
import weakref
from collections import Counter

from llamakv.worker.request import report
from tests.engines import forcing, worker_of
from tests.soak.scene import expect

_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
_ENOUGH_FOR_A_MEAN = 100


class Ledger:
    """`cold` is a second engine, which runs one request at a time and caches nothing."""

    def __init__(self, scene, cold, tolerance):
        self.worst = self.mean = 0.0
        """Of the differences from cold runs' logprobs."""
        self._tokens = 0
        self._scene, self._cold, self._tolerance = scene, cold, tolerance
        self._requests, self._alive, self._totals = [], weakref.WeakSet(), Counter()
        self._worker = worker_of(scene.engine)
        submit = self._worker.intake.submit

        def noting(spec, feed):
            request = submit(spec, feed)
            self._alive.add(request)
            if not request.background:
                self._requests.append(request)
            return request

        self._worker.intake.submit = noting

    async def audit(self, dice, comparisons):
        engine = self._scene.engine
        # A request whose client has gone may still be on its way through the server.
        while True:
            count = len(self._requests)
            if await engine.run(self._is_at_rest):
                stats = engine.stats()
                if count == len(self._requests) and not self._worker.intake._requests:
                    break
            await asyncio.sleep(0.005)
        requests, self._requests[:count] = self._requests[:count], []
        for request in requests:
            self._count(request)
        totals = {name: getattr(stats, name) for name in _COUNTS}
        expect(Counter(totals) == self._totals, "Usage adds up to the totals", totals, self._totals)
        exact = [request for request in requests if await self._is_comparable(request)]
        dice.shuffle(exact)
        exact.sort(key=lambda request: not request.account.restored)  # The rarer path goes first.
        half = comparisons // 2
        rest = exact[half:]
        for request in [*exact[:half], *dice.sample(rest, min(half, len(rest)))]:
            await self._compare(request)
        self._scene.pictured.clear()

    async def check_nothing_is_left(self):
        """With no conversation or set alive, and after a reset."""
        await self._scene.engine.reset()
        stats = self._scene.engine.stats()
        expect(stats.used_cells == stats.used_sequences == 0, "No sequence leaks", stats)
        while not await self._scene.engine.run(self._is_written):
            await asyncio.sleep(0.02)
        for _ in range(20):  # Another thread may be about to let go of one.
            gc.collect()
            if not self._alive:
                return
            await asyncio.sleep(0.02)
        expect(False, "No request leaks", len(self._alive))

    def _is_written(self):
        """Chunks that wait for a slow tier would look like a leak, or hide a later one."""
        savers = self._worker.session.tiers._savers
        return not any(s.jobs or s.link._is_writing() or s._backlog() for s in savers)

    def _is_at_rest(self):
        scheduler = self._worker.session.scheduler
        scheduler.pool.check()
        used = {n for n, sequence in scheduler.pool.sequences.items() if sequence.in_use}
        expect(used == {r.sequence.id for r in scheduler.running}, "No sequence leaks", used)
        return not scheduler.requests()

    def _count(self, request):
        expect(request.feed.outcome.done(), "Every request ends", report.progress(request))
        usage, most = report.usage(request), request.settings.max_tokens
        self._totals.update({name: getattr(usage, name) for name in _COUNTS})
        computed = bool(usage.completion_tokens and not usage.dropped_tokens)
        reusable = usage.prompt_tokens - computed if request.settings.cache else 0
        expect(0 <= usage.cached_tokens <= reusable, "Cached tokens are the prompt's", usage)
        expect(most is None or usage.completion_tokens <= most, "max_tokens holds", most, usage)
        self._scene.seen.update(requests=1, drops=bool(usage.dropped_tokens))

    async def _compare(self, request):
        result = request.feed.outcome.result()
        messages = self._scene.pictured.get(request.feed.id)
        cold = await (self._cold.chat if messages else self._cold.complete)(
            messages or request.prompt.tokens,
            adapter=request.settings.adapter,
            cache=False,
            logprobs=True,
            max_tokens=len(result.token_ids),
            logits_processor=forcing(result.token_ids),
        )
        pairs = zip(result.logprobs, cold.logprobs, strict=True)
        gaps = [abs(ours.logprob - theirs.logprob) for ours, theirs in pairs]
        alike = all(gap <= self._tolerance for gap in gaps)
        expect(alike, "An answer is a cold run's", gaps, result.usage, result.cache)
        self.worst, self._tokens = max(self.worst, *gaps), self._tokens + len(gaps)
        self.mean += (sum(gaps) - self.mean * len(gaps)) / self._tokens
        # One token's bound must allow for rare noise, which leaves room for a small, steady error.
        unbiased = self._tokens < _ENOUGH_FOR_A_MEAN or self.mean <= self._tolerance / 10
        expect(unbiased, "Answers are cold runs' on average", self.mean)
        self._scene.seen["compared"] += 1
        self._scene.seen["compared with pictures"] += bool(messages)
        self._scene.seen["compared with adapters"] += bool(request.settings.adapter)

    async def _is_comparable(self, request):
        """KV that has survived a drop is approximate, and ids cannot bring a picture."""
        outcome = request.feed.outcome
        if outcome.exception() is not None or not outcome.result().logprobs:
            return False
        if messages := self._scene.pictured.get(request.feed.id):
            return await self._cold.tokenize(messages) == list(request.prompt.tokens)
        return not (request.prompt.private or request.account.dropped)
