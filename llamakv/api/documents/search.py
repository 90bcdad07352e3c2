"""Find the passages for each question, while its request waits in the queue."""

import functools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace

from llamakv.api.documents import ordering
from llamakv.api.documents.index import Index
from llamakv.api.documents.models import SearchModels
from llamakv.api.documents.question import Question
from llamakv.api.documents.ranking import rank
from llamakv.cache.tree import common_length
from llamakv.core.feed import Feed
from llamakv.core.options import Settings
from llamakv.core.results import Source
from llamakv.core.threads import Executor, Task
from llamakv.core.waiting import block
from llamakv.prompt.documents import passage_blocks, room_for_documents, token_counter
from llamakv.prompt.messages import Retrieval
from llamakv.prompt.prompt import Prompt
from llamakv.worker.port import Port, RequestSpec, Ticket

# The last tokens of a passage's block depend on what follows it.
_SEAM_TOKENS = 4

_Key = tuple[str, str]


@dataclass(frozen=True, slots=True)
class _Sent:
    ticket: Ticket
    settings: Settings
    tokens: list[int]


class Searcher:
    """A set's searches. They run one at a time, so each can follow the order of those before."""

    def __init__(self, port: Port, models: SearchModels, passages: int) -> None:
        self._port = port
        self._models = models
        self._passages = passages
        self._sent: list[_Sent] = []
        """Prompts that are not cached yet, and soon will be."""
        self._executor = Executor("llamakv-search")
        self._lock = threading.Lock()
        weakref.finalize(self, self._executor.close, 0).atexit = False

    def submit(self, index: Index, question: Question, spec: RequestSpec, feed: Feed) -> Ticket:
        """Queue a request, which runs once the passages for its question have been found."""
        done: Future[None] = Future()
        with self._lock:
            ticket = self._port.submit(replace(spec, after=done), feed)
            task = Task(lambda: block(self._search(index, question, spec.settings, ticket)), done)
            self._executor.put(task.run)
        return ticket

    async def _search(
        self, index: Index, question: Question, settings: Settings, ticket: Ticket
    ) -> None:
        if ticket.unwanted:
            return
        ranked = await rank(index, self._models, question.text, self._passages)
        bare = await self._prompt(question, [], settings)
        sizes = await self._port.with_prompts(
            lambda builder: _sizes(ranked, token_counter(builder))
        )
        context = self._port.context_for(settings)
        new, sources = _choose(question, ranked, sizes, settings, context, len(bare.tokens))
        self._sent = [sent for sent in self._sent if not sent.ticket.unwanted]
        if settings.cache and new and bare.token_map is None:
            if len(new) > 1:
                new = await self._ordered(question, new, bare, settings)
            prompt = await self._prompt(question, new, settings)
            self._sent.append(_Sent(ticket, settings, prompt.tokens))
        if not ticket.unwanted:
            question.retrieval.sources = sources
            question.retrieval.sent = new

    async def _ordered(
        self, question: Question, ranked: list[Source], bare: Prompt, settings: Settings
    ) -> list[Source]:
        """`bare` is the prompt with no passages."""
        coming = [sent.tokens for sent in self._sent if sent.settings.adapter == settings.adapter]
        probe = await self._port.probe_cache(settings)

        def cached(run: list[Source]) -> int:
            tokens = block(self._prompt(question, run, settings)).tokens
            after = len(bare.tokens) - common_length(bare.tokens, tokens)
            start = tokens[: len(tokens) - after - _SEAM_TOKENS]
            is_coming = any(other[: len(start)] == start for other in coming)
            return len(start) if is_coming or probe.matched(start) == len(start) else 0

        return ordering.cached_first(ranked, cached)

    async def _prompt(
        self, question: Question, passages: list[Source], settings: Settings
    ) -> Prompt:
        return await self._port.with_prompts(
            functools.partial(question.render, Retrieval(passages), settings)
        )


def _sizes(ranked: list[Source], count: Callable[[str], int]) -> dict[_Key, int]:
    return {_key(source): count(passage_blocks([source])) for source in ranked}


def _choose(
    question: Question,
    ranked: list[Source],
    sizes: dict[_Key, int],
    settings: Settings,
    context: int,
    used: int,
) -> tuple[list[Source], list[Source]]:
    """The passages to send, and all that the prompt will then hold. It has `used` tokens now."""
    room = min(room_for_documents(context), context - min(settings.max_tokens or 0, context // 2))
    earlier = {_key(source): source for source in question.earlier()}
    free = room - used
    if question.in_conversation:
        free //= 2  # The rest is for later turns.
    if settings.overflow is not None:
        free = max(free, room // 2)
        unsent = sum(size for key, size in sizes.items() if key not in earlier)
        if used + min(unsent, free) > room:
            earlier = {}  # The policy is about to drop tokens, and they could be those.
    new: list[Source] = []
    sources = []
    for source in ranked:
        if earlier.pop(_key(source), None) is not None:
            sources.append(source)
        elif sizes[_key(source)] <= free or not sources:  # Without the best, an error is better.
            free -= sizes[_key(source)]
            new.append(source)
            sources.append(source)
    return new, [*sources, *earlier.values()]


def _key(source: Source) -> _Key:
    """An edit elsewhere in its document does not make it another passage."""
    return source.document, source.text
