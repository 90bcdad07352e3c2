"""Compute embeddings and a reranker's scores on the worker, one bounded slice between two steps."""

from collections import Counter, deque
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from time import perf_counter as _clock

import numpy as np
from numpy.typing import NDArray

from llamakv.cache.tree import common_length
from llamakv.core.config import EngineConfig
from llamakv.core.embedding import Reading
from llamakv.core.errors import (
    BusyError,
    LlamaKVError,
    ModelChangedError,
    ModelError,
    WorkerError,
)
from llamakv.core.threads import fail
from llamakv.host import free_memory
from llamakv.models.plan import size_text
from llamakv.native import devices
from llamakv.native.context import TokenSlice
from llamakv.native.embedding import EmbeddingContext, framing_of, makes_logits
from llamakv.native.ranking import RankingContext, embedding_context
from llamakv.native.sizes import Sizes
from llamakv.prompt.embedding import EmbeddingPrompts
from llamakv.prompt.tokenizer import Tokenizer
from llamakv.worker.loading.load import Loaded
from llamakv.worker.step import PromptBudget

Vectors = NDArray[np.float32]
Slices = Generator[bool, None, Vectors]
"""After each slice, it yields whether the context holds nothing that its job still needs."""

# Where every token gets logits too, they need room.
_LOGITS_SLICE = 128
# Texts in one slice share one square of attention, so more of them are slower for each.
_ENCODER_SLICE = 512
_FEWEST_CELLS = 512


@dataclass(slots=True, eq=False)
class EmbeddingJob:
    """Texts to embed, or pairs to score. Cancelling `done` stops it after the running slice."""

    texts: list[list[int]]
    unpooled: int = 0
    """How many of each text's first tokens are left out of its mean."""
    done: Future[Vectors] = field(default_factory=Future)
    """A row for each text: its vector, or its score."""
    reused: int = 0
    """Tokens that texts have in common, and that were computed for the first alone."""
    key: str | None = None
    """The salt of the API key that it is for."""


class Embedder:
    """The queue of `embed` and `rerank` calls, which alternate whenever no text is half read.

    Keys take turns, and a full queue refuses the latest call of the key with the most.
    """

    def __init__(self, loaded: Loaded, config: EngineConfig, tokenizer: Tokenizer) -> None:
        self.framing = framing_of(loaded.model, config)
        can_grow = loaded.limit < loaded.model.n_ctx_train
        self.prompts = EmbeddingPrompts(tokenizer, self.framing, loaded.limit, can_grow)
        """For the tokenizer's thread."""
        self.budget = PromptBudget()
        self.budget.seed(loaded.pace)
        self._loaded = loaded
        self._config = config
        self._jobs: deque[tuple[EmbeddingJob, Slices]] = deque()
        self._context = loaded.context if isinstance(loaded.context, EmbeddingContext) else None
        self._tokens = 0

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs)

    def new_request(self, reading: Reading) -> EmbeddingJob:
        """For the tokenizer's thread."""
        return EmbeddingJob([], self.prompts.unpooled(reading))

    def add(self, job: EmbeddingJob) -> None:
        unfinished = [other for other, _ in self._jobs if not other.done.done()]
        if len(unfinished) > self._config.max_queue:
            error = BusyError(
                f"The queue to embed or rerank is full, with max_queue={self._config.max_queue}. "
                "Try again later, pass more texts to each call, or raise max_queue."
            )
            calls = Counter(other.key for other in (*unfinished, job))
            refused = max(reversed([*unfinished, job]), key=lambda other: calls[other.key])
            if refused is job:
                raise error
            fail(refused.done, error)
        model = self._loaded.model
        if not model.reranks:
            slices = self._vectors(job)
        elif model.generates and job.texts:
            slices = self._scores_after_query(job)
        else:
            slices = self._scores(job)
        self._jobs.append((job, slices))

    def step(self, *, shared: bool) -> None:
        """Compute one slice. `shared` says that someone's next token waits for it."""
        self._tokens = self.budget.shared() if shared else self.budget.lone()
        job, slices = self._jobs[0]
        try:
            if not job.done.done():
                if next(slices):
                    self._jobs.rotate(-1)
                    self._send_back(job.key)
                return
        except StopIteration as stop:
            if job.done.set_running_or_notify_cancel():
                job.done.set_result(stop.value)
        except ModelChangedError:
            raise  # It stops the worker, which fails every job.
        except LlamaKVError as error:
            fail(job.done, error)
        except Exception as cause:
            failure = WorkerError(f"Embedding failed: {cause}. Send the texts again.")
            failure.__cause__ = cause
            fail(job.done, failure)
        self._jobs.popleft()
        self._send_back(job.key)

    def _send_back(self, key: str | None) -> None:
        """Put a key's calls behind all others."""
        self._jobs = deque(sorted(self._jobs, key=lambda entry: entry[0].key == key))

    def close(self, error: LlamaKVError) -> None:
        while self._jobs:
            fail(self._jobs.popleft()[0].done, error)
        if self._context is not None:
            self._context.close()

    def _vectors(self, job: EmbeddingJob) -> Slices:
        model, texts = self._loaded.model, job.texts
        vectors = np.zeros((len(texts), model.width), np.float32)
        at = 0
        while at < len(texts):
            if at:
                yield True
            context = self._context_for(len(texts[at]))
            context.clear()
            if model.generates and len(texts[at]) > self._room(context):
                start = 0
                while part := texts[at][start : start + self._room(context)]:
                    if start:
                        yield False
                    rows = self._compute(context, [TokenSlice(part, start, 0, len(part))])
                    self._pool(vectors[at], rows, start, len(texts[at]), job.unpooled)
                    start += len(part)
                at += 1
                continue
            runs = self._whole_texts(context, texts, at)
            rows = self._compute(context, runs)
            for run in runs:
                self._pool(vectors[at], rows[: run.outputs], 0, run.outputs, job.unpooled)
                rows = rows[run.outputs :]
                at = at + 1
        return vectors

    def _scores(self, job: EmbeddingJob) -> Slices:
        """In an encoder the query sees the text, so pairs have nothing in common."""
        scores: list[float] = []
        while (at := len(scores)) < len(job.texts):
            if at:
                yield True
            context = self._context_for(len(job.texts[at]))
            context.clear()
            scores += self._score(context, self._whole_texts(context, job.texts, at))
        return np.array(scores, np.float32).reshape(-1, 1)

    def _scores_after_query(self, job: EmbeddingJob) -> Slices:
        """Sequence 0 holds the start that all pairs have in common, and the others share it."""
        texts = job.texts
        context = self._context_for(max(map(len, texts)))
        context.clear()
        shared = min(common_length(min(texts), max(texts)), min(map(len, texts)) - 1)
        job.reused = shared * (len(texts) - 1)
        done = 0
        while part := texts[0][done : min(done + self._room(context), shared)]:
            self._score(context, [TokenSlice(part, done, 0, len(part))])
            done += len(part)
            yield False
        scores: list[float] = []
        ids = deque(range(1, context.sizes.n_seq_max))
        # A slice may end within a text. That one has `done` tokens, and its id is the first.
        while len(scores) < len(texts):
            runs = []
            room = min(self._room(context), context.sizes.n_ctx - done)
            for tokens, sequence_id in zip(
                texts[len(scores) : len(scores) + len(ids)], ids, strict=False
            ):
                if done == shared and shared:
                    context.memory.share(0, sequence_id, shared)
                part = tokens[done : done + room]
                runs.append(TokenSlice(part, done, sequence_id, len(part)))
                room -= len(part)
                done = shared if done + len(part) == len(tokens) else done + len(part)
                if not room:
                    break
            finished = len(runs) - (done > shared)
            for score in self._score(context, runs)[:finished]:
                scores.append(score)
                context.memory.truncate(ids[0], 0)
                ids.rotate(-1)
            yield False
        return np.array(scores, np.float32).reshape(-1, 1)

    def _whole_texts(
        self, context: EmbeddingContext, texts: list[list[int]], at: int
    ) -> list[TokenSlice]:
        """As many from `at` on as a slice has room for, and at least one."""
        runs: list[TokenSlice] = []
        room = self._room(context)
        for tokens in texts[at : at + context.sizes.n_seq_max]:
            if runs and len(tokens) > room:
                break
            runs.append(TokenSlice(tokens, 0, len(runs), len(tokens)))
            room -= len(tokens)
        return runs

    def _room(self, context: EmbeddingContext) -> int:
        return min(self._tokens, context.sizes.n_batch, _ENCODER_SLICE)

    def _compute(self, context: EmbeddingContext, runs: list[TokenSlice]) -> Vectors:
        started = _clock()
        rows = context.hidden_states(runs)
        self.budget.learn(len(rows), _clock() - started)
        return rows

    def _score(self, context: EmbeddingContext, runs: list[TokenSlice]) -> list[float]:
        assert isinstance(context, RankingContext)
        started = _clock()
        scores = context.scores(runs)
        self.budget.learn(sum(run.outputs for run in runs), _clock() - started)
        return scores

    def _pool(self, vector: Vectors, rows: Vectors, start: int, length: int, unpooled: int) -> None:
        """Take in the rows of a text's tokens from `start` on."""
        match self._loaded.model.pooling:
            case "cls" if start == 0:
                vector[:] = rows[0]
            case "last":
                vector[:] = rows[-1]
            case "mean":
                skipped = min(unpooled, length - 1)
                vector += rows[max(skipped - start, 0) :].sum(0) / (length - skipped)

    def _context_for(self, length: int) -> EmbeddingContext:
        """A generating model gets a second context, as large as its longest text so far needs."""
        if self._context is not None and length <= self._context.sizes.n_ctx:
            return self._context
        if self._context is not None:
            self._context.close()
            self._context = None
        model, main = self._loaded.model, self._loaded.context.sizes
        cells = min(max(1 << (length - 1).bit_length(), _FEWEST_CELLS), main.n_ctx)
        cells = model.with_same_rope(cells, main.cells)
        tokens = min(_LOGITS_SLICE if makes_logits(model) else _ENCODER_SLICE, main.n_batch)
        sequences = 2 if model.recurrent else 16
        sizes = replace(main, n_ctx=cells, n_batch=tokens, n_outputs=tokens, n_seq_max=sequences)
        self._check_room(sizes)
        self._context = embedding_context(model, self._config, sizes)
        return self._context

    def _check_room(self, sizes: Sizes) -> None:
        """A GPU refuses what it has no room for. RAM is promised, and the process killed later."""
        if self._loaded.model.n_gpu_layers and not any(gpu.shares_ram for gpu in devices.gpus()):
            return
        shape = self._loaded.shape
        need = shape.pool_bytes(sizes) + shape.graph_bytes(sizes)
        if makes_logits(
            self._loaded.model
        ):  # Its logits are in the graph as well as in the output.
            need += 2 * shape.logits_bytes(sizes)
        if need > (free := free_memory()):
            raise ModelError(
                f"Embedding up to {sizes.n_ctx:,} tokens needs {size_text(need)} more RAM, and "
                f"{size_text(free)} is free. Shorten the texts, or lower n_ctx."
            )
