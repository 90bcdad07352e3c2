"""Compute embeddings on the worker, one bounded slice between two steps."""

import functools
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from time import perf_counter as _clock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamakv.core.bounds import is_collection
from llamakv.core.config import EngineConfig
from llamakv.core.errors import (
    BusyError,
    ContextOverflowError,
    InvalidRequestError,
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
from llamakv.native.embedding import EmbeddingContext, framed
from llamakv.native.sizes import Sizes
from llamakv.prompt.builder import PromptBuilder
from llamakv.worker.loading.load import Loaded
from llamakv.worker.step import PromptBudget

Vectors = NDArray[np.float32]

# llama.cpp computes a generating model's logits for every token too, and needs room for them.
_GENERATING_SLICE = 128
# Texts in one slice share one square of attention, so more of them are slower for each.
_ENCODER_SLICE = 512
_FEWEST_CELLS = 512


@dataclass(frozen=True, slots=True, eq=False)
class EmbeddingJob:
    """Texts to embed. Cancelling `done` stops it after the slice that is running."""

    texts: list[list[int]]
    done: Future[Vectors] = field(default_factory=Future)


class Embedder:
    """The queue of `embed` calls, which alternate whenever no text is half read."""

    def __init__(self, loaded: Loaded, config: EngineConfig) -> None:
        self.budget = PromptBudget()
        self.budget.seed(loaded.pace)
        self._loaded = loaded
        self._config = config
        self._jobs: deque[tuple[EmbeddingJob, Generator[bool, None, Vectors]]] = deque()
        self._context = loaded.context if isinstance(loaded.context, EmbeddingContext) else None
        self._tokens = 0

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs)

    def new_request(self) -> EmbeddingJob:
        return EmbeddingJob([])

    def tokenize(self, inputs: list[Any], first: int, builder: PromptBuilder) -> list[list[int]]:
        """Check and tokenize the inputs numbered from `first`. For the tokenizer's thread."""
        loaded, tokenizer = self._loaded, builder.tokenizer
        encode = functools.partial(tokenizer.encode_plain, leading_space=True)
        # Whitespace and unknown words can make a text far longer than its tokens, hence the slack.
        longest = loaded.limit * max(loaded.model.vocabulary.longest_piece, 128)
        texts = []
        for number, given in enumerate(inputs, first):
            if isinstance(given, str):
                if len(given) > longest:
                    raise _overflow(loaded, number, f"{len(given):,} characters")
                tokens = framed(loaded.model, encode, given)
            elif is_collection(given):
                tokens = tokenizer.check(given)
            else:
                raise InvalidRequestError(
                    f"Input {number} is {type(given).__name__}. Pass text or a list of token ids."
                )
            if not tokens:
                raise InvalidRequestError(f"Input {number} is empty. Leave it out.")
            if len(tokens) > loaded.limit:
                raise _overflow(loaded, number, f"{len(tokens):,} tokens")
            texts.append(tokens)
        return texts

    def add(self, job: EmbeddingJob) -> None:
        if sum(not other.done.done() for other, _ in self._jobs) > self._config.max_queue:
            raise BusyError(
                f"The queue of embed() calls is full, with max_queue={self._config.max_queue}. "
                "Try again later, pass more texts to each call, or raise max_queue."
            )
        self._jobs.append((job, self._slices(job.texts)))

    def step(self, *, shared: bool) -> None:
        """Compute one slice. `shared` says that someone's next token waits for it."""
        self._tokens = self.budget.shared() if shared else self.budget.lone()
        job, slices = self._jobs[0]
        try:
            if not job.done.cancelled():
                if next(slices):
                    self._jobs.rotate(-1)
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

    def close(self, error: LlamaKVError) -> None:
        while self._jobs:
            fail(self._jobs.popleft()[0].done, error)
        if self._context is not None:
            self._context.close()

    def _slices(self, texts: list[list[int]]) -> Generator[bool, None, Vectors]:
        """Yields whether the context holds nothing that this job still needs."""
        model = self._loaded.model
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
                    self._pool(vectors[at], rows, start, len(texts[at]))
                    start += len(part)
                at += 1
                continue
            runs: list[TokenSlice] = []
            room = self._room(context)
            for tokens in texts[at : at + context.sizes.n_seq_max]:
                if runs and len(tokens) > room:
                    break
                runs.append(TokenSlice(tokens, 0, len(runs), len(tokens)))
                room -= len(tokens)
            rows = self._compute(context, runs)
            for run in runs:
                self._pool(vectors[at], rows[: run.outputs], 0, run.outputs)
                rows = rows[run.outputs :]
                at = at + 1
        return vectors

    def _room(self, context: EmbeddingContext) -> int:
        return min(self._tokens, context.sizes.n_batch, _ENCODER_SLICE)

    def _compute(self, context: EmbeddingContext, runs: list[TokenSlice]) -> Vectors:
        started = _clock()
        rows = context.hidden_states(runs)
        self.budget.learn(len(rows), _clock() - started)
        return rows

    def _pool(self, vector: Vectors, rows: Vectors, start: int, length: int) -> None:
        """Take in the rows of a text's tokens from `start` on."""
        match self._loaded.model.pooling:
            case "cls" if start == 0:
                vector[:] = rows[0]
            case "last":
                vector[:] = rows[-1]
            case "mean":
                vector += rows.sum(0) / length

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
        tokens = min(_GENERATING_SLICE, main.n_batch)
        sequences = 2 if model.recurrent else 16
        sizes = replace(main, n_ctx=cells, n_batch=tokens, n_outputs=tokens, n_seq_max=sequences)
        self._check_room(sizes)
        self._context = EmbeddingContext(model, self._config, sizes)
        return self._context

    def _check_room(self, sizes: Sizes) -> None:
        """A GPU refuses what it has no room for. RAM is promised, and the process killed later."""
        if self._loaded.model.n_gpu_layers and not any(gpu.shares_ram for gpu in devices.gpus()):
            return
        shape = self._loaded.shape
        # Its logits are in the graph as well as in the output.
        need = shape.pool_bytes(sizes) + shape.graph_bytes(sizes) + 2 * shape.logits_bytes(sizes)
        if need > (free := free_memory()):
            raise ModelError(
                f"Embedding up to {sizes.n_ctx:,} tokens needs {size_text(need)} more RAM, and "
                f"{size_text(free)} is free. Shorten the texts, or lower n_ctx."
            )


def _overflow(loaded: Loaded, number: int, size: str) -> ContextOverflowError:
    limit = loaded.limit
    fix = ", or raise n_ctx" if limit < loaded.model.n_ctx_train else ""
    return ContextOverflowError(
        f"Input {number} has {size}, but at most {limit:,} tokens can be embedded. "
        f"Split it into shorter texts{fix}."
    )
