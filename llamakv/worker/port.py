"""The door: all that the rest of llamakv may ask of a worker. An import contract holds to that.

A `RequestSpec` goes in. Events come out on a `Feed`, and in the end an `Outcome`. Any thread may
call any method, and nothing that waits on a feed is ever run on the worker thread.

Importing this module loads neither llama.cpp, numpy nor Jinja. The worker thread does that.
"""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from operator import length_hint
from typing import TYPE_CHECKING, Any, TypeVar

from llamakv.cache.drops import Drops
from llamakv.core.config import EngineConfig
from llamakv.core.embedding import Reading
from llamakv.core.feed import Feed
from llamakv.core.options import Scope, Settings
from llamakv.core.progress import LoadMonitor
from llamakv.core.results import Usage
from llamakv.core.salts import calling_key
from llamakv.core.stats import Health, Stats
from llamakv.core.waiting import block, in_thread, raise_if_cancelled, result_of
from llamakv.worker.commands import Call, Reset
from llamakv.worker.facts import ModelFacts
from llamakv.worker.request.spec import Kind, Lineage, Outcome, RequestSpec
from llamakv.worker.worker import Worker

if TYPE_CHECKING:
    from llamakv.cache.pool import Pin
    from llamakv.cache.tiers.container import Container
    from llamakv.cache.tiers.tier import Tier
    from llamakv.cache.tree import PrefixTree
    from llamakv.prompt.builder import PromptBuilder
    from llamakv.prompt.prompt import Prompt
    from llamakv.worker.embedder import Vectors
    from llamakv.worker.intake import Intake
    from llamakv.worker.loading.load import Loaded
    from llamakv.worker.request.state import Request
    from llamakv.worker.session import Session
    from llamakv.worker.tiering.probe import CacheProbe

__all__ = ["Kind", "Lineage", "ModelFacts", "Outcome", "Port", "RequestSpec", "Ticket"]

T = TypeVar("T")

# Texts are tokenized this many at a time, so that a cancel or another caller gets in between.
_EMBEDDING_GROUP = 256


class Ticket:
    """The caller's hold on one submitted request."""

    def __init__(self, request: "Request", worker: Worker) -> None:
        self.feed = request.feed
        self._request = request
        self._worker = worker

    @property
    def sampled(self) -> list[int]:
        """A copy of the tokens sampled so far."""
        return self._request.sampled

    @property
    def continued(self) -> list[int]:
        """The tokens of the unfinished message that it goes on from."""
        prompt = self._request.prompt
        return [] if prompt is None else prompt.continued

    @property
    def unwanted(self) -> bool:
        """Whether it has ended or been cancelled, so that no more need be done for it."""
        return self._request.unwanted or self._request.outcome is not None

    def drops(self, before: Drops | None) -> Drops | None:
        """The outcome's drops, or those so far: a cancelled turn is not waited for.

        `before` are the drops that it started from. They still hold if it got no prompt.
        """
        request = self._request
        if request.prompt is None:
            return before
        return request.drops_so_far() if request.outcome is None else request.outcome.drops

    async def outcome(self) -> Outcome:
        """Wait for the end. Raises the request's error, and cancels it if the caller is."""
        try:
            await result_of(self.feed.outcome)
        except BaseException:
            self.cancel()
            raise
        assert self._request.outcome is not None
        return self._request.outcome

    def cancel(self) -> None:
        self._worker.cancel(self._request)

    def supersede(self) -> None:
        """Cancel, but let a step that is under way finish, as the next request will want it."""
        self._request.supersede()

    def resume(self) -> None:
        """Go on, after the feed has paused it."""
        self._worker.resume(self._request)


class Port:
    """One engine's worker. The worker stops when nothing refers to its port any more."""

    def __init__(
        self, model: str | os.PathLike[str], config: EngineConfig, monitor: LoadMonitor
    ) -> None:
        self.source = model
        """The model as it was named."""
        self._worker = Worker(model, config, monitor)
        # At exit the worker module closes engines itself, and waits for them.
        weakref.finalize(self, self._worker.stop).atexit = False

    async def open(self) -> None:
        """Load the model, unless that has been done. A cancel stops the load."""
        # anyio imports its backend now. Beside the worker's imports, that would take twice as long.
        await raise_if_cancelled()
        if self.health.state == "new":
            self._worker.start()
        elif self.health.state not in ("loading", "ready"):
            raise self._worker.refusal()
        try:
            await result_of(self._worker.ready)
        except BaseException:
            self._worker.stop()
            raise

    async def close(self) -> None:
        self._worker.stop()
        await result_of(self._worker.ended, shield=True)

    @property
    def health(self) -> Health:
        return self._worker.health

    def check(self) -> None:
        """Raise unless the engine is open. So does all that follows, except `stats`."""
        if not self._worker.health.ok:
            raise self._worker.refusal()

    def stats(self) -> Stats:
        ready = self._worker.ready
        if not ready.done() or ready.exception() is not None:
            raise self._worker.refusal()
        return self._worker.session.stats(self._worker.intake.requests())

    @property
    def facts(self) -> ModelFacts:
        return self._session.facts

    @property
    def loaded(self) -> "Loaded":
        """The model and its context, for `llamakv doctor` to describe."""
        return self._session.loaded

    def context_for(self, settings: Settings) -> int:
        """The most tokens that a request may hold. Raises if `max_context` asks for too many."""
        return self._session.prompts.context(settings)

    def check_ids(self, tokens: Iterable[int]) -> list[int]:
        """The ids as a list. Raises unless the model has them all."""
        return self._session.prompts.tokenizer.check(tokens)

    def submit(self, spec: RequestSpec, feed: Feed | None = None) -> Ticket:
        """Queue a request, or raise `BusyError`. Errors in its prompt come later, on the feed."""
        return Ticket(self._intake.submit(spec, feed or Feed()), self._worker)

    async def encode(self, text: str, *, add_bos: bool, parse_special: bool) -> list[int]:
        encode = self._session.prompts.tokenizer.encode
        return await self.with_prompts(
            lambda _: encode(text, add_bos=add_bos, parse_special=parse_special), len(text)
        )

    async def decode(self, ids: list[int], *, skip_special_tokens: bool) -> str:
        decode = self._session.prompts.tokenizer.decode
        return await self.with_prompts(
            lambda _: decode(ids, skip_special_tokens=skip_special_tokens), len(ids)
        )

    async def with_prompts(self, function: "Callable[[PromptBuilder], T]", length: int = 0) -> T:
        """Run a function that needs the template or the vocabulary, holding up no request.

        `length` is that of its text, if known. If it builds a long prompt, it may be begun twice.
        """
        call = Call(functools.partial(function, self._session.prompts))
        result: T = await _finished(functools.partial(self._intake.aside, length=length), call)
        return result

    def with_prompts_now(self, function: "Callable[[PromptBuilder], T]") -> T:
        """The same for a plain call. It may block an event loop, so it skips the others."""
        call = Call(functools.partial(function, self._session.prompts))
        result: T = block(_finished(functools.partial(self._intake.aside, blocks=True), call))
        return result

    async def call(self, function: Callable[[], T]) -> T:
        """Run the user's function on the worker thread, between two steps."""
        result: T = await _finished(self._intake.control, Call(function))
        return result

    async def reset(self, scope: Scope) -> None:
        command = Reset(scope)
        self._intake.control(command)
        await result_of(command.done)

    async def pin(self, pin: "Pin") -> None:
        """Keep the pin's tokens in the pool, for as long as the pin lives."""
        await self.call(functools.partial(self._session.scheduler.pool.pins.add, pin))

    async def probe_cache(self, settings: Settings) -> "CacheProbe":
        """A way to look prompts up in what is cached for requests with these settings."""
        from llamakv.worker.tiering.probe import CacheProbe

        session = self._session
        pool, links = session.scheduler.pool, session.tiers.links
        _, adapter_digest = session.adapters.choose(settings.adapter)
        return await self.call(lambda: CacheProbe(pool, links, settings.cache_salt, adapter_digest))

    async def read_trees(self, salt: str | None, read: "Callable[[list[PrefixTree]], T]") -> T:
        """Let a function of `cache/` look at a salt's prefix trees, while they stand still."""
        pool = self._session.scheduler.pool
        return await self.call(lambda: read(pool.trees(salt)))

    async def embed(
        self, inputs: list[Any], reading: Reading
    ) -> "tuple[Vectors, Usage, tuple[int, ...]]":
        """A row for each input, with its vector or its score; the tokens; and which were cut."""
        embedder = self._session.embedder
        request = await self._aside(embedder.new_request, reading)
        request.key = calling_key.get()
        texts = []
        for first in range(0, len(inputs), _EMBEDDING_GROUP):
            group = inputs[first : first + _EMBEDDING_GROUP]
            length = sum(map(length_hint, group))
            texts += await self._aside(embedder.prompts.read, group, first, reading, length=length)
        request.texts = [text.tokens for text in texts]
        try:
            await self.call(functools.partial(embedder.add, request))
            rows = await result_of(request.done)
        finally:
            request.done.cancel()
        tokens = sum(map(len, request.texts))
        usage = Usage(prompt_tokens=tokens, cached_tokens=request.reused, completion_tokens=0)
        return rows, usage, tuple(n for n, text in enumerate(texts) if text.truncated)

    async def model_digest(self) -> bytes:
        """Covers the weights, and every engine option that shapes KV."""
        session = self._session
        return await in_thread(functools.partial(session.stores.model_digest, session.loaded))

    async def weights_digest(self, adapter: str | Mapping[str, float] | None) -> bytes:
        """Covers all that `model_digest` does, and the chosen adapters and the projector too."""
        session = self._session
        projector = await in_thread(session.media.projector_digest)
        return await self.model_digest() + session.adapters.choose(adapter)[1] + projector

    async def file_tier(self, file: "Container") -> "Tier | None":
        """A saved file, to restore from or export to. None if this model's KV cannot be saved."""
        session = self._session
        return await in_thread(functools.partial(session.stores.file_tier, session.loaded, file))

    async def export(self, tier: "Tier", prompt: "Prompt", settings: Settings) -> bool:
        """Copy a prompt's KV from the pool to a file's tier. False if the pool lacks some."""
        session = self._session
        _, adapter_digest = session.adapters.choose(settings.adapter)
        start = functools.partial(
            session.tiers.export, tier, settings.cache_salt, adapter_digest, prompt
        )
        return await result_of(await self.call(start))

    async def _aside(self, function: Callable[..., T], *arguments: object, length: int = 0) -> T:
        return await self.with_prompts(lambda _: function(*arguments), length)

    @property
    def _session(self) -> "Session":
        self.check()
        return self._worker.session

    @property
    def _intake(self) -> "Intake":
        self.check()
        return self._worker.intake


async def _finished(send: Callable[[Call], None], call: Call) -> Any:
    """Send a call and wait for it. If the caller is cancelled first, the call is never run."""
    send(call)
    try:
        return await result_of(call.done)
    finally:
        call.done.cancel()
