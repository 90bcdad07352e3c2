"""llama.cpp with our kernels and nothing of the engine above it."""

import contextlib
import random
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.shapes import SHAPES, shaped_model
from llamakv.core.errors import ModelError
from llamakv.core.progress import LoadMonitor
from llamakv.models import resolve
from llamakv.native.kernels import Kernels, binding, packing
from llamakv.native.library import lib
from llamakv.native.sampling import Logits
from llamakv.native.tensors import tensors

KERNEL_SOURCE = Path(binding.__file__).with_name("src")
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDEST_STEP = 512


def find_model(name: str) -> Path:
    """One of the shapes, or whatever an engine takes."""
    if name in SHAPES:
        return shaped_model(name, find_model(REAL_MODEL))
    try:
        return resolve(name, LoadMonitor(name))
    except ModelError as error:
        raise SystemExit(f"{error} The shapes are {', '.join(SHAPES)}.") from error


def compile_against_kernels(sources: list[Path], target: Path, *flags: str) -> None:
    options = ["-std=c++17", "-O2", f"-I{KERNEL_SOURCE}", *flags]
    subprocess.run(["c++", *options, *sources, "-o", target], check=True)


class BareContext:
    """Sequences of random tokens. With no instruction set, llama.cpp's plain kernels run."""

    def __init__(
        self,
        path: Path,
        isa: str | None,
        threads: int,
        sequences: int = 1,
        adjust: Callable[[lib.llama_context_params], None] = lambda params: None,
        library: Path | None = None,
        budgets: packing.Budgets | None = None,
    ) -> None:
        self._stack = stack = contextlib.ExitStack()
        model_params, params = lib.llama_model_default_params(), lib.llama_context_default_params()
        model_params.n_gpu_layers, model_params.use_extra_bufts = 0, False
        params.n_ctx, params.n_ubatch, params.n_seq_max = 8192, WIDEST_STEP, sequences
        params.n_threads = params.n_threads_batch = threads
        params.kv_unified, params.flash_attn_type = True, lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
        if isa is not None:
            if not (loaded := binding.load(library)).llamakv_supports(isa.encode()):
                raise SystemExit(f"This CPU does not run {isa}.")
            kernels = stack.enter_context(contextlib.closing(Kernels(loaded, isa)))
            kernels.allow_packing(budgets or packing.choose(tensors(path)))
            kernels.configure_context(params)
        adjust(params)
        if not (model := lib.llama_model_load_from_file(bytes(path), model_params)):
            raise SystemExit(f"llama.cpp cannot load {path}.")
        stack.callback(lib.llama_model_free, model)
        if not (pointer := lib.llama_init_from_model(model, params)):
            raise SystemExit("llama.cpp cannot create a context.")
        stack.callback(lib.llama_free, pointer)
        if not (memory := lib.llama_get_memory(pointer)):
            raise SystemExit(f"{path} is not a model that generates.")
        self._pointer, self._memory = pointer, memory
        self._vocabulary: Any = lib.llama_model_get_vocab(model)
        self._vocabulary_size = lib.llama_vocab_n_tokens(self._vocabulary)
        self.trained_context: int = lib.llama_model_n_ctx_train(model)
        self._batch = lib.llama_batch_init(WIDEST_STEP, 0, 1)
        stack.callback(lib.llama_batch_free, self._batch)
        self._random = random.Random(0)

    @staticmethod
    def best() -> str:
        try:
            return binding.choose_isa(binding.load())
        except binding.Unavailable as reason:
            raise SystemExit(f"No kernels run: {reason}") from reason

    def restart(self, depth: int = 0, sequences: int = 1) -> float:
        """Have the sequences share `depth` new tokens, and return the seconds that they took."""
        lib.llama_memory_clear(self._memory, False)
        seconds = sum(self.step(min(WIDEST_STEP, left)) for left in range(depth, 0, -WIDEST_STEP))
        for sequence in range(1, sequences):
            lib.llama_memory_seq_cp(self._memory, 0, sequence, -1, -1)
        return seconds

    def step(self, tokens: int, sequences: int = 1) -> float:
        """Append tokens to each sequence, and return the seconds that it took."""
        choices = range(self._vocabulary_size)
        return self._decode([self._random.choices(choices, k=tokens) for _ in range(sequences)], 1)

    def tokenize(self, text: str) -> list[int]:
        raw = text.encode()
        tokens = (lib.llama_token * len(raw))()
        count = lib.llama_tokenize(self._vocabulary, raw, len(raw), tokens, len(raw), False, False)
        return list(tokens[:count])

    def logits(self, tokens: list[int]) -> Logits:
        """Append these tokens to the first sequence, and return a row for each."""
        self._decode([tokens], len(tokens))
        rows: Any = lib.llama_get_logits(self._pointer)
        return np.ctypeslib.as_array(rows, (len(tokens), self._vocabulary_size))

    def _decode(self, sequences: list[list[int]], outputs: int) -> float:
        if not 0 < (count := sum(map(len, sequences))) <= WIDEST_STEP:
            raise SystemExit(f"A step takes 1 to {WIDEST_STEP} tokens in all, not {count}.")
        batch, i = self._batch, 0
        for sequence, tokens in enumerate(sequences):
            start = lib.llama_memory_seq_pos_max(self._memory, sequence) + 1
            for offset, token in enumerate(tokens):
                batch.token[i], batch.pos[i] = token, start + offset
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
                batch.logits[i] = offset >= len(tokens) - outputs
                i += 1
        batch.n_tokens = i
        started = time.perf_counter()
        if lib.llama_decode(self._pointer, batch):
            raise SystemExit("llama_decode failed.")
        return time.perf_counter() - started

    def close(self) -> None:
        self._stack.close()
